"""Replacing a folder's files so that a reader gets the old save, the new one or an error.

Every save is written to a hidden folder inside its target, and then committed. A rename replaces
only one file at a time, so several are switched together through links:

1. `old/` gets a hard link to each file that will go, and the link `current` points to `old/`.
2. Each name in the target becomes a link through `current`. Readers still get the old save.
3. `current` is turned to `new/`, in one rename. Readers get the new save.
4. Each link is replaced by the file that it leads to.

A disk without links, such as a bucket mount, gets the file `committed` instead. Then all the old
files are removed before the first new one is moved in, so a reader in between finds a file missing.
No folder is ever renamed. The next save finishes or undoes whatever a killed one left.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist

from ...distributed.ranks import Ranks
from ...errors import FsdpFixError
from . import folders

_HIDDEN = ".fsdpfix-partial-"
# A reader fails without these, whereas it may silently use a default if another file is absent. So
# they are removed first and moved in last.
_ESSENTIAL = re.compile(
    r"adapter_config\.json|\.metadata|pytorch_model_fsdp\.bin"
    r"|(diffusion_pytorch_)?model\.safetensors(\.index\.json)?"
)


@dataclass
class Staging:
    """One save, until it is committed."""

    path: Path  # where to write the files, laid out as the target will have them
    stale: list[Path] = field(
        default_factory=list
    )  # the old save's files, to remove from the target
    is_mine: bool = False  # whether this rank made it, and so commits it


@contextmanager
def saving(
    folder: Path, kind: str, ranks: Ranks, action: str, *, writes: bool | None = None
) -> Iterator[Staging]:
    """Yield a hidden folder to write to, and commit it unless the body raises.

    Every rank must call this. By default only the first rank touches the disk. Otherwise all pass
    `writes`, and for each distinct folder, one of the ranks that pass True commits. The body must
    then end with a barrier. Saves of another `kind`, or by another group of ranks, may go on at the
    same time.
    """
    token = f"{dist.get_rank() if dist.is_initialized() else 0}-{os.urandom(4).hex()}"
    root = folder / f"{_HIDDEN}{kind}-{token if writes is None else ranks.gather(token)[0]}"
    staging = Staging(root / "new")
    turns = [ranks.is_first] if writes is None else [writes and ranks.is_first, writes]
    try:
        for is_turn in turns:
            with ranks.raise_on_all_ranks(action):
                if is_turn and not staging.is_mine and _claim(root):
                    staging.is_mine = True
                    _settle_killed_saves(root, kind)
        yield staging
        with ranks.raise_on_all_ranks(action):
            if staging.is_mine:
                _commit(root, {file.relative_to(folder) for file in staging.stale})
                _settle(root)
    finally:
        with suppress(OSError):  # the error that is already being raised says more
            if staging.is_mine and root.exists():
                _settle(root)


def _settle_killed_saves(root: Path, kind: str) -> None:
    """Finish the saves that were killed after they committed, and clear this group's others."""
    folder = root.parent
    # A save to the parent or to a subfolder may still have files to move into this folder, since
    # PEFT puts all adapters but "default" in subfolders.
    nearby = [*folder.glob(f"[!.]*/{_HIDDEN}{kind}*"), *_roots(folder.parent, kind)]
    committed = [each for each in (*nearby, *_roots(folder, kind)) if (each / "committed").exists()]
    of_this_group = folder.glob(f"{root.name.rpartition('-')[0]}-*")
    for killed in {*committed, *of_this_group} - {root}:
        _settle(killed)


def is_unfinished(folder: Path, kind: str) -> bool:
    """Whether a save to `folder` is running, or was killed."""
    return bool(_roots(folder, kind))


def is_staging(path: Path, kind: str) -> bool:
    """Whether `path` is the hidden folder of a save that is running, or was killed."""
    return path.name.startswith(f"{_HIDDEN}{kind}")


def unmoved(folder: Path, kind: str, name: Path) -> Path | None:
    """Where the file `name` of a committed save is, if it is yet to be moved into `folder`."""
    staged = (root / "new" / name for root in _roots(folder, kind) if (root / "committed").exists())
    return next(filter(Path.is_file, staged), None)


def _roots(folder: Path, kind: str) -> list[Path]:
    """The hidden folders of the saves to `folder`."""
    return list(folder.glob(f"{_HIDDEN}{kind}*"))


def _claim(root: Path) -> bool:
    """Make the hidden folder. Return False if another rank made it first."""
    folders.require_no_file(root.parent)
    folders.make(root / "new")
    try:
        (root / "claimed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _files(folder: Path) -> list[Path]:
    return _in_order(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())


def _in_order(names: Iterable[Path]) -> list[Path]:
    """`names` in the order in which they are moved in: the essential ones last."""
    return sorted(names, key=lambda name: (bool(_ESSENTIAL.fullmatch(name.name)), name))


def _commit(root: Path, stale: set[Path]) -> None:
    """Make the new save the one that counts, in one of the two ways described at the top."""
    folder, new = root.parent, root / "new"
    names = _files(new)
    if not (root / "claimed").exists():
        raise FsdpFixError("Another job is saving to this folder. Give each job its own.")
    _move_out_neighbours(root)
    stale = {name for name in stale.difference(names) if os.path.lexists(folder / name)}
    old = _in_order([*stale, *(name for name in names if (folder / name).exists())])
    same = [n for n in old if n.suffix == ".json" and n in names and _is_same(folder / n, new / n)]
    # If only one file changes, such as an adapter's weights, a single rename replaces it.
    if len(names) - len(same) == 1 and not stale:
        for name in same:
            (new / name).unlink()
        names, old = _files(new), []
    for name in names:
        folders.flush(new / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if old and _link_old_files(root, names, old):
        for name in {*names, *old}:
            _point(folder / name, root / "current" / name, root)
        _flush_parents(folder, names)
        _point(root / "current", new, root)
        folders.flush(root)
        return
    if stale:
        (root / "stale").write_text("\n".join(map(str, stale)))
    (root / "committed").touch()
    for name in reversed(old):
        (folder / name).unlink()


def _move_out_neighbours(root: Path) -> None:
    """Move what was written beside the staging folder to the same place beside the target.

    accelerate gives the staging folder to the user's save hooks as `output_dir`, and a hook may
    write to `output_dir + "_ema"`. That would otherwise be deleted with the hidden folder.
    """
    folder = root.parent.absolute()
    for written in set(root.iterdir()) - {root / "new", root / "claimed"}:
        target = folder.parent / re.sub("^new(?![a-z])", lambda _: folder.name, written.name)
        for name in _files(written) if written.is_dir() else [Path()]:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(written / name, target / name, shutil.copyfile)


def _is_same(old: Path, new: Path) -> bool:
    return not old.is_symlink() and filecmp.cmp(old, new, shallow=False)


def _link_old_files(root: Path, names: list[Path], old: list[Path]) -> bool:
    """Fill `old/` and point `current` to it. Return False if the disk has no such links."""
    if any((root.parent / name).parent.stat().st_dev != root.stat().st_dev for name in names):
        return False
    try:
        for name in old:
            (root / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((root.parent / name).resolve(), root / "old" / name)
        (root / "current").symlink_to("old")
    except OSError:
        return False
    return True


def _point(link: Path, target: Path, root: Path) -> None:
    """Make `link` a link to `target`, in one rename. It is relative, so it survives a copy."""
    target = root.resolve() / target.relative_to(root)
    (root / "link").symlink_to(os.path.relpath(target, link.parent.resolve()))
    os.replace(root / "link", link)


def _settle(root: Path) -> None:
    """Leave plain files of whichever save counts, and remove the hidden folder."""
    folder, names = root.parent, _files(root / "new")
    if (root / "current").is_symlink():
        for name in {*names, *_files(root / "old")}:
            link, file = folder / name, root / "current" / name
            if link.is_symlink() and root.name in os.readlink(link):
                os.replace(file, link) if file.exists() else link.unlink()
    elif (root / "committed").exists():
        for stale in (root / "stale").read_text().splitlines() if (root / "stale").exists() else ():
            (folder / stale).unlink(missing_ok=True)
        for name in names:  # `move` copies on a disk that cannot rename
            shutil.move(root / "new" / name, folder / name, shutil.copyfile)
    _flush_parents(folder, names)
    shutil.rmtree(root, ignore_errors=True)


def _flush_parents(folder: Path, names: list[Path]) -> None:
    for parent in {(folder / name).parent for name in names}:
        folders.flush(parent)

"""Writing and reading a checkpoint's folder.

Each save is a subfolder `fsdpfix-checkpoint-N` in `torch.distributed.checkpoint`'s format. It
counts once it has its index, `.metadata`, and the saves before it are then removed. Its entries:

    model/NAME           a weight
    optimizer/NAME/KEY   state that is shaped like a weight; then `optimizer1/` and so on
    tensor/N             a DTensor inside a buffer, an extra state or `extra`
    rank/N               what differs on rank N from the first rank, as the bytes of `torch.save`
    notes                all the rest, likewise
"""

import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...compat import dcp, unpickling
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ..formats import commit, folders
from . import dcp_shards

FORMAT = 2
_KIND, _CHECKSUMS = "checkpoint", "checksums.json"
_NAME = re.compile(r"fsdpfix-checkpoint-(\d+)")
# Files that a job may write before its first save. Any other file may be someone's saved work.
_LOG_OR_NOTE = re.compile(
    r".*\.(log|out|err|txt|md|ya?ml)|events\.out\.tfevents\..*|\.(gitignore|gitkeep|DS_Store)"
)


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    entries: dcp_shards.Contents
    notes: dict[str, Any]
    checksum: int  # of the index and the notes, so that ranks can tell whether they see one save

    def entries_under(self, prefix: str) -> dict[str, str]:
        """The keys of the entries that begin with `prefix`, by what follows it."""
        return {key.removeprefix(prefix): key for key in self.entries if key.startswith(prefix)}

    def shards(self, wanted: Mapping[str, LocalShard]) -> dict[str, LocalShard]:
        return dcp_shards.read(self.folder, self.entries, wanted)

    def value(self, key: str) -> Any:
        """An entry that `as_bytes` made."""
        return from_bytes(_read_bytes(self.folder, self.entries, key))


def as_bytes(value: Any) -> Tensor:
    """`torch.save` into a tensor, so that the format stores it without unpickling it on load."""
    torch.save(value, raw := io.BytesIO())
    return torch.frombuffer(bytearray(raw.getvalue()), dtype=torch.uint8)


def from_bytes(raw: Tensor) -> Any:
    return unpickling.load(raw.numpy().tobytes())


def _read_bytes(save: Path, entries: dcp_shards.Contents, key: str) -> Tensor:
    dcp.load({key: (raw := torch.empty(entries[key][0], dtype=torch.uint8))}, save)
    return raw


def _require_writable(folder: Path, adapter: str | None) -> None:
    real = folder.resolve()
    if _NAME.fullmatch(real.name) and (real / ".metadata").exists():
        raise FsdpFixError(
            f"{folder} is one save of {real.parent}, whose next save removes it. Pass that "
            "folder, or another."
        )
    held = adapter
    with suppress(Exception):  # a damaged save may be replaced
        if adapter is not None and (save := _newest(folder)):
            held = from_bytes(_read_bytes(save, dcp_shards.contents(save), "notes")).get("adapter")
    if held != adapter:
        what = "every adapter" if held is None else f"the adapter {held!r}"
        raise FsdpFixError(
            f"It would replace a checkpoint of {what} with one of {adapter!r} alone. Give each "
            "adapter a folder of its own."
        )


def write(
    shards: Mapping[str, LocalShard],
    values: Mapping[str, Any],
    notes: dict[str, Any],
    folder: Path,
    ranks: Ranks,
) -> None:
    """Save to `folder`, and then remove its earlier saves. Every rank must call this.

    Each rank writes its `shards` and its own `values`. Only the first rank's `notes` are written.
    """
    action, state = f"save the checkpoint to {folder}", dcp_shards.to_write(shards, ranks)
    with ranks.raise_on_all_ranks(action):
        state |= {key: as_bytes(value) for key, value in values.items()}
        if ranks.is_first:
            _require_writable(folder, notes.get("adapter"))
            notes = notes | {"format": FORMAT, "id": os.urandom(8).hex(), "has_checksums": True}
            state["notes"] = as_bytes(notes)
    with commit.saving(folder, _KIND, ranks, action, writes=True) as staging:
        with ranks.raise_on_all_ranks(action):
            if staging.is_mine != ranks.is_first:
                raise FsdpFixError(
                    f"This rank does not see what rank 0 wrote in {folder}. Pass the same folder "
                    "on every rank, on a file system that they share."
                )
            previous = _saves_by_number(folder) if ranks.is_first else {}
        number = ranks.maximum([max(previous, default=0)])[0] + 1
        new = staging.path / f"fsdpfix-checkpoint-{number}"
        with ranks.raise_on_all_ranks(action):
            folders.make(new)
        with ranks.raise_on_all_ranks(action):
            mine = {f.name: dcp_shards.checksum(f) for f in dcp_shards.save(state, new, ranks)}
        checksums = {name: each for theirs in ranks.gather(mine) for name, each in theirs.items()}
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                if lost := shards.keys() - dcp_shards.contents(new).keys():
                    raise FsdpFixError(f"torch did not write {min(lost)}. Upgrade torch.")
                (new / _CHECKSUMS).write_text(json.dumps(checksums, indent=2))
    with ranks.raise_on_all_ranks(action):
        for old in previous.values():
            _remove(old)


def _saves_by_number(folder: Path) -> dict[int, Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match and not path.is_file()}


def _remove(save: Path) -> None:
    """Delete a save's own files, and leave any that the user has put beside them."""
    if save.is_symlink():  # what it points to is another run's
        return save.unlink()
    for file in (save / ".metadata", save / _CHECKSUMS, *save.glob("__*.distcp")):
        file.unlink(missing_ok=True)
    if not any(save.iterdir()):
        save.rmdir()


def _newest(folder: Path) -> Path | None:
    """The save to load: the subfolder with the highest number, or else `folder` if it is a save."""
    saves = _saves_by_number(folder) if folders.exists(folder) else {}
    # A save that failed as it was committed leaves an empty folder.
    saves = {n: each for n, each in saves.items() if not each.is_dir() or any(each.iterdir())}
    if commit.is_unfinished(folder, _KIND):  # a killed save may have moved in some of its files
        saves = {number: each for number, each in saves.items() if (each / ".metadata").exists()}
    if saves:
        return saves[max(saves)]
    return folder if (folder / ".metadata").exists() else None


def _require_no_saved_work(folder: Path) -> None:
    """Refuse a `folder` without a complete save, unless it looks as if none was ever made there."""
    if not folder.is_dir():
        for path in (folder, *folder.parents):
            if path.is_symlink() and not path.exists():
                raise FsdpFixError(f"{path} is a broken link. Mount or restore what it points to.")
        if _NAME.fullmatch(folder.name):
            raise FsdpFixError(
                f"{folder} does not exist: each save removes the one before. Pass {folder.parent}."
            )
    try:
        work = next(_possible_work(folder), None)
    except FileNotFoundError:
        if folder.is_dir():
            raise
        return
    if work is None:
        return
    if _NAME.fullmatch(work.name) and work.parent != folder:
        cause = f"itself, but {work.parent} does. Pass the folder that save_checkpoint was given"
    elif _NAME.fullmatch(work.name) or work.name == _CHECKSUMS or work.suffix == ".distcp":
        save = work if _NAME.fullmatch(work.name) else work.parent
        cause = f"that is complete: {save / '.metadata'} is missing. Restore it, or remove {save}"
    elif work.name.startswith(("adapter_config.", "adapter_model.")):
        cause = (
            f"but an adapter, {work}. Load that with load_adapter, and give checkpoints a folder "
            "of their own"
        )
    else:
        cause = (
            f"from save_checkpoint, but it holds {work}, which may be saved work. Load that with "
            "the tool that wrote it, or give checkpoints a folder of their own"
        )
    raise FsdpFixError(f"{folder} holds no checkpoint {cause}.")


def _possible_work(folder: Path) -> Iterator[Path]:
    """The files and saves below `folder`, except for logs and what a killed save has left."""
    for path in sorted(folder.iterdir()):
        if _NAME.fullmatch(path.name):
            if not _is_from_killed_save(path):
                yield path
        elif commit.is_staging(path, _KIND) or path.name == "lost+found":
            continue
        elif path.is_dir() and not path.is_symlink():
            yield from _possible_work(path)
        elif path.is_dir() or not _LOG_OR_NOTE.fullmatch(path.name):
            yield path


def _is_from_killed_save(save: Path) -> bool:
    """Whether a save was killed before it had moved the index, its last file, into `save`."""
    if commit.unmoved(save.parent, _KIND, Path(save.name, ".metadata")):
        return True
    return commit.is_unfinished(save.parent, _KIND) and not any(save.iterdir())


def _require_intact(save: Path, ranks: Ranks) -> None:
    """Verify the files' checksums. Each rank checks some of them, so that each is read once."""
    with folders.reading(save / _CHECKSUMS):
        checksums = sorted(json.loads((save / _CHECKSUMS).read_bytes()).items())
    for name, wanted in checksums[ranks.position :: ranks.size]:
        with folders.reading(save / name):
            if dcp_shards.checksum(save / name) != wanted:
                raise ValueError("it does not have the checksum that was saved with it")


def open_newest(folder: Path, ranks: Ranks, *, missing_ok: bool = False) -> SavedCheckpoint | None:
    """Open and verify the newest save. With `missing_ok`, return None if none was ever made."""
    if (save := _newest(folder)) is None:
        _require_no_saved_work(folder)
        if missing_ok:
            return None
        raise FsdpFixError(
            f"{folder} holds no checkpoint. Pass the folder that save_checkpoint was given; every "
            "rank must be able to read it. To start afresh in this case, pass missing_ok=True."
        )
    entries = dcp_shards.contents(save)
    if "notes" not in entries:
        raise FsdpFixError(f"save_checkpoint did not write {save}. Load it with the tool that did.")
    if is_checked := (save / _CHECKSUMS).exists():
        _require_intact(save, ranks)
    notes = from_bytes(raw := _read_bytes(save, entries, "notes"))
    if notes["format"] > FORMAT:
        raise FsdpFixError(f"A later fsdpfix wrote {save}. Upgrade fsdpfix.")
    if notes.get("has_checksums") and not is_checked:
        raise FsdpFixError(f"{save / _CHECKSUMS} is missing. Restore it.")
    checksum = zlib.crc32(raw.numpy().data, dcp_shards.checksum(save / ".metadata"))
    return SavedCheckpoint(save, entries, notes, checksum)

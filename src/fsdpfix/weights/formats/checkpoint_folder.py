"""Writing and reading a checkpoint's folder.

It is a subfolder `fsdpfix-checkpoint-N` in `torch.distributed.checkpoint`'s format, and gets that
name by one rename, once it is complete. `docs/weights.md` lists its entries.
"""

import io
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.local_shards import LocalShard
from ...compat import dcp
from ...distributed.ranks import Ranks
from ...errors import FsdpFixError
from . import dcp_shards, folders

FORMAT = 2
_NAME = re.compile(r"fsdpfix-checkpoint-(\d+)")


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    entries: dcp_shards.Contents
    notes: dict[str, Any]
    checksum: int  # tells one save from another

    def shards(self, wanted: Mapping[str, LocalShard]) -> dict[str, LocalShard]:
        return dcp_shards.read(self.folder, self.entries, wanted)

    def value(self, key: str) -> Any:
        """An entry that `as_bytes` made."""
        return from_bytes(_read_bytes(self.folder, self.entries, key))


def as_bytes(value: Any) -> Tensor:
    torch.save(value, raw := io.BytesIO())
    return torch.frombuffer(bytearray(raw.getvalue()), dtype=torch.uint8)


def from_bytes(raw: Tensor) -> Any:
    return torch.load(io.BytesIO(raw.numpy().tobytes()), "cpu", weights_only=False)


def _read_bytes(save: Path, entries: dcp_shards.Contents, key: str) -> Tensor:
    dcp.load({key: (raw := torch.empty(entries[key][0], dtype=torch.uint8))}, save)
    return raw


def require_writable(folder: Path) -> None:
    real = folder.resolve()
    if _NAME.fullmatch(real.name) and (real / ".metadata").exists():
        raise FsdpFixError(
            f"{folder} is one save of {real.parent}, whose next save removes it. Pass that "
            "folder, or another."
        )


def write(
    shards: Mapping[str, LocalShard],
    values: Mapping[str, Any],
    notes: dict[str, Any],
    folder: Path,
    ranks: Ranks,
) -> None:
    """Each rank writes its own `values`, and the first its `notes`."""
    action, state = f"save the checkpoint to {folder}", dcp_shards.to_write(shards, ranks)
    with folders.temporary_staging(folder, "checkpoint", ranks.is_first) as staging:
        new = staging / ranks.gather(os.urandom(8).hex())[0]
        with ranks.raise_on_all_ranks(action):
            state |= {key: as_bytes(value) for key, value in values.items()}
            if ranks.is_first:
                state["notes"] = as_bytes(notes | {"format": FORMAT, "id": new.name})
                folders.make_empty(staging)
                new.mkdir()
        with ranks.raise_on_all_ranks(action):
            if new.name not in (os.listdir(staging) if staging.is_dir() else ()):
                raise FsdpFixError(
                    f"This rank does not see what rank 0 wrote in {folder}. Pass the same folder "
                    "on every rank, on a file system that they share."
                )
        with ranks.raise_on_all_ranks(action):
            dcp_shards.save(state, new, ranks)
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                if lost := shards.keys() - dcp_shards.contents(new).keys():
                    raise FsdpFixError(f"torch did not write {min(lost)}. Upgrade torch.")
                previous = _saves(folder)
                folders.flush(new / ".metadata")
                folders.publish(new, folder / f"fsdpfix-checkpoint-{max(previous, default=0) + 1}")
                for old in previous.values():
                    _remove(old)


def _saves(folder: Path) -> dict[int, Path]:
    found = ((_NAME.fullmatch(each.name), each) for each in folder.iterdir())
    return {int(match[1]): each for match, each in found if match and not each.is_file()}


def _remove(save: Path) -> None:
    if save.is_symlink():  # what it points to is another run's
        return save.unlink()
    for file in (save / ".metadata", *save.glob("__*.distcp")):
        file.unlink(missing_ok=True)
    if not any(save.iterdir()):
        save.rmdir()


def _newest(folder: Path) -> Path:
    """A save in a subfolder is newer than the copy of one that `folder` itself may be."""
    if folder.is_dir() and (saves := _saves(folder)):
        return saves[max(saves)]
    if not (folder / ".metadata").exists():
        raise FsdpFixError(
            f"{folder} holds no checkpoint. Pass the folder that save_checkpoint was given; every "
            "rank must be able to read it."
        )
    return folder


def open_newest(folder: Path) -> SavedCheckpoint:
    save = _newest(folder)
    entries = dcp_shards.contents(save)
    if "notes" not in entries:
        raise FsdpFixError(f"save_checkpoint did not write {save}. Load it with the tool that did.")
    notes = from_bytes(raw := _read_bytes(save, entries, "notes"))
    if notes["format"] > FORMAT:
        raise FsdpFixError(f"A later fsdpfix wrote {save}. Upgrade fsdpfix.")
    checksum = zlib.crc32(raw.numpy().data, dcp_shards.checksum(save))
    return SavedCheckpoint(save, entries, notes, checksum)

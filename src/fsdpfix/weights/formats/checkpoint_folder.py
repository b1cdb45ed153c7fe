"""Writing and reading a checkpoint's folder.

It is a subfolder `fsdpfix-checkpoint-N` in `torch.distributed.checkpoint`'s format, and gets that
name by one rename, once it is complete. Its entries are `model/NAME`, `optimizer/NAME/KEY` for
state that is shaped like the parameter, and `notes` for the rest, as the bytes of `torch.save`.
"""

import dataclasses
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat import dcp, tensors
from ...distributed.ranks import Ranks
from ...errors import FsdpFixError
from ..access import transfer
from ..access.local_shards import LocalShard
from . import folders

Entry = tuple[str, str]  # a parameter's name, and the optimizer's key or "" for the weight itself
_NAME, _FORMAT = "fsdpfix-checkpoint-", 1
_BATCH = 2**28  # bytes that are unsharded at a time, under FSDP1


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    entries: dict[Entry, tuple[torch.Size, torch.dtype]]
    notes: dict[str, Any]


def _key(entry: Entry) -> str:
    return "optimizer/{}/{}".format(*entry) if entry[1] else f"model/{entry[0]}"


def _entry(key: str) -> Entry:
    kind, _, rest = key.partition("/")
    return (rest, "") if kind == "model" else rest.rpartition("/")[::2]


def write(
    entries: dict[Entry, LocalShard], notes: dict[str, Any], folder: Path, ranks: Ranks
) -> None:
    action = f"save the checkpoint to {folder}"
    state = _local_state({_key(entry): shard for entry, shard in entries.items()}, ranks)
    with folders.temporary_staging(folder, "checkpoint", ranks.is_first) as staging:
        new = staging / ranks.gather(os.urandom(8).hex())[0]
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                torch.save(notes | {"format": _FORMAT}, raw := io.BytesIO())
                state["notes"] = torch.frombuffer(bytearray(raw.getvalue()), dtype=torch.uint8)
                folders.make_empty(staging)
                new.mkdir()
        with ranks.raise_on_all_ranks(action):
            if new.name not in (os.listdir(staging) if staging.is_dir() else ()):
                raise FsdpFixError(
                    f"This rank does not see what rank 0 wrote in {folder}. Pass the same folder "
                    "on every rank, on a file system that they share."
                )
        with ranks.raise_on_all_ranks(action):
            group = ranks.groups[0] if len(ranks.groups) == 1 else dist.group.WORLD
            dcp.save(state, new, group if ranks.size > 1 else None)
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                if lost := entries.keys() - open_newest(new).entries.keys():
                    raise FsdpFixError(f"torch did not write {_key(min(lost))}. Upgrade torch.")
                previous = _saves(folder)
                folders.flush(new / ".metadata")
                folders.publish(new, folder / f"{_NAME}{max(previous, default=0) + 1}")
                for old in previous.values():
                    _remove(old)


def _local_state(entries: dict[str, LocalShard], ranks: Ranks) -> dict[str, Tensor]:
    """What this rank is to write."""
    state, flat = {}, {}
    for key, shard in entries.items():
        if tensors.is_dtensor(shard.owner):
            state[key] = shard.as_dtensor(shard.local)
        elif shard.group is not None:
            flat[key] = shard
        elif ranks.is_first:
            state[key] = shard.local.reshape(shard.shape).contiguous()
    # The format has no place for a slice of a flat parameter, so the ranks take full ones in turn.
    turns = {key: at % shard.group.size() for at, (key, shard) in enumerate(flat.items())}
    writes = all(group.rank() == 0 for group in ranks.groups[:-1])
    for batch in transfer.in_batches(flat, _BATCH):
        full = transfer.all_gather(batch.values(), ranks, transfer.CPU)
        state |= {k: full[s] for k, s in batch.items() if writes and turns[k] == s.group.rank()}
    return state


def _saves(folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(rf"{_NAME}(\d+)", each.name), each) for each in folder.iterdir())
    return {int(match[1]): each for match, each in found if match and each.is_dir()}


def _remove(save: Path) -> None:
    for file in (save / ".metadata", *save.glob("__*.distcp")):
        file.unlink(missing_ok=True)
    if not any(save.iterdir()):
        save.rmdir()


def _newest(folder: Path) -> Path:
    if (folder / ".metadata").exists():
        return folder
    if not folder.is_dir() or not (saves := _saves(folder)):
        raise FsdpFixError(
            f"{folder} holds no checkpoint. Pass the folder that save_checkpoint was given; every "
            "rank must be able to read it."
        )
    return saves[max(saves)]


def open_newest(folder: Path) -> SavedCheckpoint:
    save = _newest(folder)
    with folders.reading(save / ".metadata"):
        stored, sizes = dcp.contents(save)
    for file, size in sizes.items():
        if not (save / file).is_file() or (save / file).stat().st_size < size:
            raise FsdpFixError(f"{save / file} is missing or cut off. Restore it.")
    if "notes" not in stored:
        raise FsdpFixError(f"save_checkpoint did not write {save}. Load it with the tool that did.")
    raw = torch.empty(stored.pop("notes")[0], dtype=torch.uint8)
    dcp.load({"notes": raw}, save)
    notes = torch.load(io.BytesIO(raw.numpy().tobytes()), "cpu", weights_only=False)
    if notes["format"] > _FORMAT:
        raise FsdpFixError(f"A later fsdpfix wrote {save}. Upgrade fsdpfix.")
    return SavedCheckpoint(save, {_entry(key): value for key, value in stored.items()}, notes)


def read(saved: SavedCheckpoint, wanted: Mapping[Entry, LocalShard]) -> dict[Entry, LocalShard]:
    """This rank's shard of each entry, on CPU."""
    shards = {}
    for entry, shard in wanted.items():
        local = torch.empty(shard.local.shape, dtype=saved.entries[entry][1])
        shards[_key(entry)] = dataclasses.replace(shard, local=local)
    direct = {k: s.as_dtensor(s.local) for k, s in shards.items() if tensors.is_dtensor(s.owner)}
    if direct:
        dcp.load(direct, saved.folder)
    rest = {key: s for key, s in shards.items() if key not in direct and s.local.numel()}
    for batch in transfer.in_batches(rest, _BATCH):
        full = {key: torch.empty(s.shape, dtype=s.local.dtype) for key, s in batch.items()}
        dcp.load(full, saved.folder)
        for key, shard in batch.items():
            shard.local.copy_(shard.cut(full[key]))
    return {entry: shards[_key(entry)] for entry in wanted}

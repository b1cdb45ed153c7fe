"""A checkpoint on disk.

It is a subfolder `fsdpfix-checkpoint-N` in `torch.distributed.checkpoint`'s format, and gets that
name by one rename, once it is whole. Its entries are `model/NAME`, `optimizer/NAME/KEY` for state
that is shaped like the parameter, and `notes` for the rest, as the bytes of `torch.save`.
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
_BATCH = 2**28  # bytes that are whole at a time, under FSDP1


@dataclass(frozen=True)
class Saved:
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
    shares = _shares({_key(entry): part for entry, part in entries.items()}, ranks)
    stage = folders.stage_of(folder, "checkpoint")
    mark = stage / ranks.gather(os.urandom(8).hex())[0]
    with folders.discarding(stage, ranks.is_first):
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                torch.save(notes | {"format": _FORMAT}, raw := io.BytesIO())
                shares["notes"] = torch.frombuffer(bytearray(raw.getvalue()), dtype=torch.uint8)
                folders.begin(stage)
                mark.mkdir()
        with ranks.raise_on_all_ranks(action):
            if mark.name not in (os.listdir(stage) if stage.is_dir() else ()):
                raise FsdpFixError(
                    f"This rank does not see what rank 0 wrote in {folder}. Pass the same folder "
                    "on every rank, on a file system that they share."
                )
        with ranks.raise_on_all_ranks(action):
            group = ranks.groups[0] if len(ranks.groups) == 1 else dist.group.WORLD
            dcp.save(shares, mark, group if ranks.size > 1 else None)
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                if lost := entries.keys() - open_newest(mark).entries.keys():
                    raise FsdpFixError(f"torch did not write {_key(min(lost))}. Upgrade torch.")
                previous = _saves(folder)
                folders.flush(mark / ".metadata")
                folders.publish(mark, folder / f"{_NAME}{max(previous, default=0) + 1}")
                for old in previous.values():
                    _remove(old)


def _shares(entries: dict[str, LocalShard], ranks: Ranks) -> dict[str, Tensor]:
    """What this rank is to write."""
    shares, flat = {}, {}
    for key, part in entries.items():
        if tensors.is_dtensor(part.owner):
            shares[key] = part.as_dtensor(part.local)
        elif part.group is not None:
            flat[key] = part
        elif ranks.is_first:
            shares[key] = part.local.reshape(part.shape).contiguous()
    # The format has no place for a slice of a flat parameter, so the ranks take whole ones in turn.
    turns = {key: at % part.group.size() for at, (key, part) in enumerate(flat.items())}
    writes = all(group.rank() == 0 for group in ranks.groups[:-1])
    for batch in transfer.in_batches(flat, _BATCH):
        wholes = transfer.gather(batch.values(), ranks, torch.device("cpu"))
        shares |= {k: wholes[p] for k, p in batch.items() if writes and turns[k] == p.group.rank()}
    return shares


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


def open_newest(folder: Path) -> Saved:
    save = _newest(folder)
    try:
        stored, sizes = dcp.contents(save)
    except Exception as error:
        raise FsdpFixError(
            f"{save / '.metadata'} is missing, cut off or damaged ({error}). Restore it."
        ) from error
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
    return Saved(save, {_entry(key): value for key, value in stored.items()}, notes)


def read(saved: Saved, wanted: Mapping[Entry, LocalShard]) -> dict[Entry, LocalShard]:
    """This rank's piece of each entry, on CPU."""
    pieces = {}
    for entry, part in wanted.items():
        local = torch.empty(part.local.shape, dtype=saved.entries[entry][1])
        pieces[_key(entry)] = dataclasses.replace(part, local=local)
    direct = {k: p.as_dtensor(p.local) for k, p in pieces.items() if tensors.is_dtensor(p.owner)}
    if direct:
        dcp.load(direct, saved.folder)
    rest = {key: p for key, p in pieces.items() if key not in direct and p.local.numel()}
    for batch in transfer.in_batches(rest, _BATCH):
        wholes = {key: torch.empty(p.shape, dtype=p.local.dtype) for key, p in batch.items()}
        dcp.load(wholes, saved.folder)
        for key, piece in batch.items():
            piece.local.copy_(piece.cut(wholes[key]))
    return {entry: pieces[_key(entry)] for entry in wanted}

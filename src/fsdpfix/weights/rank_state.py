"""What each rank holds beside its weights: buffers, modules' extra state and the user's `extra`.

Each is a *part*. The first rank's parts are saved, and another rank's only where they differ. A
DTensor inside a part is saved once, by all ranks together.
"""

import dataclasses
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..common.local_shards import LocalShard
from ..compat import dtensor, tensors, watching
from ..distributed import consistency
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError, listed
from . import module_state
from .access import pickling
from .access.view import View
from .formats import checkpoint_folder
from .formats.checkpoint_folder import SavedCheckpoint
from .module_state import Key

Part = tuple[bytes, list[Any]]  # as `pickling.split` gives it
EXTRA: Key = "extra", ""


@dataclass(frozen=True)
class Saved:
    shards: dict[str, LocalShard]  # of the DTensors that are laid out like a parameter
    values: dict[str, Any]  # this rank's own entries
    notes: dict[str, Any]


def collect(view: View, ranks: Ranks, extra: Any, action: str) -> Saved:
    """Every rank must call this."""

    def read() -> dict[Key, Part]:
        parts = {key: pickling.split(value) for key, value in module_state.read(view).items()}
        with suppress(*([] if ranks.is_first else [Exception])):  # the first rank's will do
            parts[EXTRA] = pickling.split(extra)
        return parts

    def sharded(parts: dict[Key, Part]) -> list[str]:
        return [
            f"a DTensor {tuple(each.shape)} {each.dtype} {each.placements} in {_label(key)}"
            for key, (_, inside) in parts.items()
            for each in filter(_is_sharded, inside)
        ]

    parts = consistency.agreed(ranks, action, read, sharded)
    sums = {key: [_checksum(each) for each in inside] for key, (_, inside) in parts.items()}
    # In `extra`, only tensors make a rank's own count.
    marks = {key: (key == EXTRA or zlib.crc32(parts[key][0]), own) for key, own in sums.items()}
    first = ranks.gather(marks if ranks.is_first else None)[0]
    own = [key for key in parts if marks[key] != first.get(key) and (key != EXTRA or sums[key])]
    has_shards = None
    if EXTRA in own:
        found = zip(parts[EXTRA][1], sums[EXTRA], strict=True)
        has_shards = _has_a_shards_shape(
            [t for t, mark in found if mark not in first[EXTRA][1]], view
        )
    every_own, votes, layouts = zip(*ranks.gather((own, has_shards, view.layout())), strict=True)
    shards: dict[str, LocalShard] = {}
    stored = {
        key: (rest, [_stored(each, view, shards) for each in inside])
        for key, (rest, inside) in parts.items()
    }
    notes: dict[str, Any] = {
        "own": every_own,
        "layouts": layouts if set(votes) - {None} == {True} else None,
    }
    with ranks.raise_on_all_ranks(action):
        if ranks.is_first:  # as bytes, so that a rank unpickles only what it needs
            notes["first"] = {key: checkpoint_folder.as_bytes(part) for key, part in stored.items()}
    values = {f"rank/{ranks.position}": {key: stored[key] for key in own}} if own else {}
    return Saved(shards, values, notes)


def _is_sharded(tensor: Any) -> bool:
    """Or partial. Either way, it takes every rank to read it."""
    return tensors.is_dtensor(tensor) and not all(at.is_replicate() for at in tensor.placements)


def _label(key: Key) -> str:
    return {"buffer": key[1], "state": f"{key[1]}get_extra_state()", "extra": "extra"}[key[0]]


def _checksum(tensor: Tensor) -> int | None:
    if tensors.is_dtensor(tensor):
        return None
    if not watching.is_readable(tensor):
        return zlib.crc32(checkpoint_folder.as_bytes(tensor).numpy().data)
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(raw.numpy().data, zlib.crc32(repr(tensor.shape).encode()))


def _has_a_shards_shape(found: list[Tensor], view: View) -> bool:
    """A copy of an FSDP1 parameter, or of a DTensor's local part, is a plain tensor."""
    owners = (shard.owner for shard in view.parts.values() if shard.group is not None)
    shapes = (tensors.local(param).shape for param in owners if param.requires_grad)
    return not {each.shape for each in found}.isdisjoint(shapes)


def _stored(tensor: Any, view: View, shards: dict[str, LocalShard]) -> dict[str, Any]:
    about = {"on_device": tensor.device.type != "cpu"}
    if not tensors.is_dtensor(tensor):
        return about | {"value": tensor}
    about |= {"parameter": isinstance(tensor, torch.nn.Parameter), "grad": tensor.requires_grad}
    layout = tensor.shape, tensor.placements, tensor.device_mesh
    alike = [
        (name, shard)
        for name, shard in view.parts.items()
        if shard.shape == tensor.shape
        and tensors.is_dtensor(owner := shard.owner)
        and (owner.shape, owner.placements, owner.device_mesh) == layout
    ]
    if not alike or not _is_sharded(tensor):
        return about | {"value": tensors.whole(tensor).cpu(), "cuts": dtensor.cuts(tensor)}
    name, shard = max(alike, key=lambda each: each[1].owner.requires_grad)
    entry = f"tensor/{len(shards)}"
    shards[entry] = dataclasses.replace(shard, local=tensors.local(tensor).detach())
    return about | {"like": name, "entry": entry}


def read(saved: SavedCheckpoint, view: View, ranks: Ranks, resumes: bool) -> dict[Key, Any]:
    """The parts for this rank. No collective."""
    if saved.notes["format"] == 1:
        found: dict[Key, Any] = {
            ("buffer", k): (v, False) for k, v in saved.notes["buffers"].items()
        }
        return found | {EXTRA: saved.notes["extra"]}
    notes = saved.notes["ranks"]
    same_ranks, layouts = len(notes["own"]) == ranks.size, notes["layouts"]
    stored, entry = {}, f"rank/{ranks.position}"
    if same_ranks and notes["own"][ranks.position]:
        stored = saved.value(entry)
    if layouts and not (same_ranks and view.has_layout(layouts[ranks.position])):
        cause = f"Its extra holds the shards of {len(layouts)} ranks as plain tensors"
        if resumes:
            raise FsdpFixError(
                f"{cause}, which do not say how to divide them anew. Resume with the ranks and "
                "the sharding of the save, or pass optimizer=None to load the weights alone."
            )
        warnings.warn(f"{cause}, so None is returned in its place.", stacklevel=3)
        stored[EXTRA] = pickling.split(None)
    if not same_ranks and (own := {k for keys in notes["own"] for k in keys} - stored.keys()):
        warnings.warn(
            f"{listed(map(_label, own))} differed among the {len(notes['own'])} ranks that saved. "
            f"All {ranks.size} now get rank 0's.",
            stacklevel=3,
        )
    for key in notes["first"].keys() - stored.keys():
        stored[key] = checkpoint_folder.from_bytes(notes["first"][key])
    inside = [each for _, found in stored.values() for each in found]
    shards = saved.shards({e["entry"]: _like(e, saved, view) for e in inside if "like" in e})
    device = _home(view, ranks)
    return {
        key: pickling.join(rest, [_restored(e, shards, view, device, key) for e in found])
        for key, (rest, found) in stored.items()
    }


def _like(stored: dict[str, Any], saved: SavedCheckpoint, view: View) -> LocalShard:
    """The parameter whose layout a DTensor had. Without one, the tensor comes back whole."""
    shape, shard = saved.entries[stored["entry"]][0], view.parts.get(stored["like"])
    if shard is not None and shard.shape == shape and tensors.is_dtensor(shard.owner):
        return shard
    return LocalShard.whole(shape)


def _home(view: View, ranks: Ranks) -> torch.device:
    first = next(iter(view.parts.values()), None)
    return ranks.device if view.sharded or first is None else first.local.device


def _restored(
    stored: dict[str, Any], shards: dict[str, LocalShard], view: View, home: Any, key: Key
) -> Tensor:
    device = home if stored["on_device"] else torch.device("cpu")
    if "like" in stored:
        value = (shard := shards[stored["entry"]]).local.to(device)
        value = shard.as_dtensor(value) if tensors.is_dtensor(shard.owner) else value
    elif "cuts" in stored:
        like = next((s.owner for s in view.parts.values() if tensors.is_dtensor(s.owner)), None)
        value = dtensor.cut(stored["value"], stored["cuts"], like).to(device)
    else:
        return stored["value"] if key == EXTRA else stored["value"].to(device)
    if stored["parameter"]:
        return torch.nn.Parameter(value, stored["grad"])
    return value

"""What each rank holds beside its shards: buffers, extra state, ignored parameters and `extra`.

Each is a *part*. The first rank's parts are saved, and another rank's only where they differ. A
DTensor inside a part is saved once, by all ranks together.
"""

import dataclasses
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compat import dtensor, meshes, tensors, watching
from ...distributed import consistency
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError, listed, warn
from ..shards import pickling
from ..shards.view import View
from . import module_state, rank_local_state, storage
from .module_state import Key
from .storage import SavedCheckpoint

Part = tuple[bytes, list[Any]]  # as `pickling.split` gives it
EXTRA: Key = "extra", ""


@dataclass(frozen=True)
class Saved:
    shards: dict[str, LocalShard]  # of the DTensors that are laid out like a parameter
    values: dict[str, Any]  # this rank's own entries
    notes: dict[str, Any]


def collect(view: View, ranks: Ranks, extra: Any, ignored: dict[Key, Any], action: str) -> Saved:
    """Every rank must call this."""

    def read() -> dict[Key, Part]:
        found = module_state.read(view) | ignored
        parts = {key: pickling.split(value) for key, value in found.items()}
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
    lacks = [key for key in first if key[0] in rank_local_state.KINDS and key not in parts]
    reports = ranks.gather((own, lacks, has_shards, view.layout(), view.batch_peers()))
    every_own, every_lacks, votes, layouts, peers = zip(*reports, strict=True)
    shards, turns = dict[str, LocalShard](), Counter[str]()
    stored = {
        key: (rest, [_stored(each, view, shards, turns) for each in inside])
        for key, (rest, inside) in parts.items()
    }
    notes: dict[str, Any] = {
        "own": every_own,
        "lacks": every_lacks,  # those of the first rank's ignored parts that a rank has not
        "peers": peers,
        "layouts": layouts if set(votes) - {None} == {True} else None,
    }
    with ranks.raise_on_all_ranks(action):
        if ranks.is_first:  # as bytes, so that a rank unpickles only what it needs
            notes["first"] = {key: storage.as_bytes(part) for key, part in stored.items()}
    values = {f"rank/{ranks.position}": {key: stored[key] for key in own}} if own else {}
    return Saved(shards, values, notes)


def _is_sharded(tensor: Any) -> bool:
    """Or partial. Either way, it takes every rank to read it."""
    return tensors.is_dtensor(tensor) and not all(at.is_replicate() for at in tensor.placements)


def _label(key: Key) -> str:
    special = {"state": f"{key[1]}get_extra_state()", "extra": "extra"}
    return special.get(key[0], key[1])


def _checksum(tensor: Tensor) -> int | None:
    if tensors.is_dtensor(tensor):
        return None
    if not watching.is_readable(tensor):
        return zlib.crc32(storage.as_bytes(tensor).numpy().data)
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(raw.numpy().data, zlib.crc32(repr(tensor.shape).encode()))


def _has_a_shards_shape(found: list[Tensor], view: View) -> bool:
    """A copy of an FSDP1 parameter, or of a DTensor's local part, is a plain tensor."""
    owners = (shard.owner for shard in view.shards.values() if shard.group is not None)
    shapes = (tensors.local(param).shape for param in owners if param.requires_grad)
    return not {each.shape for each in found}.isdisjoint(shapes)


def _stored(
    tensor: Any, view: View, shards: dict[str, LocalShard], turns: Counter[str]
) -> dict[str, Any]:
    about = {"on_device": tensor.device.type != "cpu"}
    if not tensors.is_dtensor(tensor):
        return about | {"value": tensor}
    about |= {"parameter": isinstance(tensor, torch.nn.Parameter), "grad": tensor.requires_grad}
    layout = tensor.shape, tensor.placements, tensor.device_mesh
    alike = [
        (name, shard)
        for name, shard in view.shards.items()
        if shard.shape == tensor.shape
        and tensors.is_dtensor(owner := shard.owner)
        and (owner.shape, owner.placements, owner.device_mesh) == layout
    ]
    if not alike or not _is_sharded(tensor):
        about |= {"cuts": dtensor.cuts(tensor), "axes": meshes.names(tensor.device_mesh)}
        return about | {"value": tensors.full_tensor(tensor).cpu()}
    # On another mesh these may be cut differently. Copies usually come in the parameters' order.
    alike = [each for each in alike if each[1].owner.requires_grad] or alike
    name, shard = alike[turns[first := alike[0][0]] % len(alike)]
    turns[first] += 1
    entry = f"tensor/{len(shards)}"
    shards[entry] = dataclasses.replace(shard, local=tensors.local(tensor).detach())
    return about | {"like": name, "entry": entry}


def has_same_batches(saved: SavedCheckpoint, view: View, ranks: Ranks) -> bool:
    """Whether as many ranks saved, and the same of them shared a batch.

    Ranks that share one must not be given different buffers or random numbers.
    """
    count = len(saved.notes["random"])
    peers = saved.notes.get("ranks", {}).get("peers") or [()] * count  # an older save has none
    return count == ranks.size and peers[ranks.position] == view.batch_peers()


def ignored_names(saved: SavedCheckpoint) -> set[str]:
    """The weights that were in `ignored_params` on any rank."""
    notes = saved.notes.get("ranks", {})
    every = (notes.get("first", ()), *notes.get("own", ()))
    return {name for keys in every for kind, name in keys if kind == rank_local_state.WEIGHT}


def _own_ignored(notes: dict[str, Any], view: View, ranks: Ranks, resumes: bool) -> list[Key]:
    """The parts of ignored parameters in which this rank differed from the first."""
    kinds = rank_local_state.KINDS if resumes else (rank_local_state.WEIGHT,)
    lacks = notes.get("lacks") or [()] * len(notes["own"])
    pairs = zip(notes["own"], lacks, strict=True)
    by_rank = [[key for key in (*own, *lacked) if key[0] in kinds] for own, lacked in pairs]
    if not (differing := {key for keys in by_rank for key in keys}):
        return []
    names = {name for kind, name in differing if kind == rank_local_state.WEIGHT}
    is_shared = any(not view.shards[name].is_rank_local for name in names & view.shards.keys())
    if is_shared or len(by_rank) != ranks.size:
        raise FsdpFixError(
            f"{listed(names) if names else 'The optimizer state'} of ignored_params differed "
            f"among the {len(by_rank)} ranks that saved, and nothing says how to divide that "
            f"anew. Resume on {len(by_rank)} ranks, with the same ignored_params."
        )
    return by_rank[ranks.position]


def read(saved: SavedCheckpoint, view: View, ranks: Ranks, resumes: bool) -> dict[Key, Any]:
    """The parts for this rank. No collective."""
    if saved.notes["format"] == 1:
        found: dict[Key, Any] = {
            ("buffer", k): (v, False) for k, v in saved.notes["buffers"].items()
        }
        return found | {EXTRA: saved.notes["extra"]}
    notes = saved.notes["ranks"]
    same_ranks, layouts = has_same_batches(saved, view, ranks), notes["layouts"]
    stored, ignored = {}, _own_ignored(notes, view, ranks, resumes)
    if (same_ranks or ignored) and notes["own"][ranks.position]:
        stored = saved.value(f"rank/{ranks.position}")
        stored = {key: part for key, part in stored.items() if same_ranks or key in ignored}
    if layouts and not (same_ranks and view.has_layout(layouts[ranks.position])):
        cause = f"Its extra holds the shards of {len(layouts)} ranks as plain tensors"
        if resumes:
            raise FsdpFixError(
                f"{cause}, which do not say how to divide them anew. Resume with the ranks and "
                "the sharding of the save, or pass optimizer=None to load the weights alone."
            )
        warn(f"{cause}, so None is returned in its place.")
        stored[EXTRA] = pickling.split(None)
    own = {key for keys in notes["own"] for key in keys if key[0] not in rank_local_state.KINDS}
    if not same_ranks and (own := own - stored.keys()):
        warn(
            f"{listed(map(_label, own))} differed among the {len(notes['own'])} ranks that saved. "
            f"All {ranks.size} now get rank 0's."
        )
    for key in notes["first"].keys() - stored.keys() - set(ignored):
        stored[key] = storage.from_bytes(notes["first"][key])
    inside = [each for _, found in stored.values() for each in found]
    shards = saved.shards({e["entry"]: _like(e, saved, view) for e in inside if "like" in e})
    device = _home(view, ranks)
    return {
        key: pickling.join(
            rest, [_restored(e, shards, view, device, key) for e in found], from_disk=True
        )
        for key, (rest, found) in stored.items()
    }


def _like(stored: dict[str, Any], saved: SavedCheckpoint, view: View) -> LocalShard:
    """The parameter whose layout a DTensor had. Without one, the tensor comes back whole."""
    shape, shard = saved.entries[stored["entry"]][0], view.shards.get(stored["like"])
    if shard is not None and shard.shape == shape and tensors.is_dtensor(shard.owner):
        return shard
    return LocalShard.whole(shape)


def _home(view: View, ranks: Ranks) -> torch.device:
    first = next(iter(view.shards.values()), None)
    return ranks.device if view.sharded or first is None else first.local.device


def _restored(
    stored: dict[str, Any], shards: dict[str, LocalShard], view: View, home: Any, key: Key
) -> Tensor:
    device = home if stored["on_device"] else torch.device("cpu")
    if "like" in stored:
        value = (shard := shards[stored["entry"]]).local.to(device)
        value = shard.as_dtensor(value) if tensors.is_dtensor(shard.owner) else value
    elif "cuts" in stored:
        axes = stored.get("axes", ())  # an older save has none
        value = dtensor.cut(stored["value"], stored["cuts"], axes, view.meshes).to(device)
    else:
        return stored["value"] if key == EXTRA else stored["value"].to(device)
    if stored["parameter"]:
        return torch.nn.Parameter(value, stored["grad"])
    return value

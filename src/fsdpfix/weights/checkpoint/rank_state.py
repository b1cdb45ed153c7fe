"""What may differ between the ranks: buffers, extra state, rank-local parameters and `extra`.

Each such value is an *item*, under a key that is its kind and its name. All of the first rank's
items are saved, and another rank's only where they differ. A DTensor inside an item is saved once,
by all ranks together.
"""

import dataclasses
import zlib
from collections import Counter
from collections.abc import Callable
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
from . import rank_local_state, storage
from .module_state import Key
from .storage import SavedCheckpoint

Item = tuple[bytes, list[Any]]  # a pickle without its tensors, and those: see `pickling.split`
EXTRA: Key = "extra", ""


@dataclass(frozen=True)
class Collected:
    shards: dict[str, LocalShard]  # of the DTensors in the items that are sharded like a parameter
    values: dict[str, Any]  # the entry `rank/N`, if this rank differs from the first
    notes: dict[str, Any]  # the first rank's items, and which of them differ on each other rank


def collect(
    view: View, ranks: Ranks, extra: Any, read: Callable[[], dict[Key, Any]], action: str
) -> Collected:
    """What this rank is to write of `extra` and of the items from `read`. All ranks call this."""

    def split_items() -> dict[Key, Item]:
        items = {key: pickling.split(value) for key, value in read().items()}
        # If another rank's `extra` cannot be pickled, the first rank's stands in for it.
        with suppress(*([] if ranks.is_first else [Exception])):
            items[EXTRA] = pickling.split(extra)
        return items

    def describe_dtensors(items: dict[Key, Item]) -> list[str]:
        return [
            f"a DTensor {tuple(tensor.shape)} {tensor.dtype} {tensor.placements} in {_label(key)}"
            for key, (_, inside) in items.items()
            for tensor in filter(_is_sharded, inside)
        ]

    items = consistency.agreed(ranks, action, split_items, describe_dtensors)
    checksums = {key: [*map(_checksum, inside)] for key, (_, inside) in items.items()}
    # A rank saves its own copy of each item whose checksums differ from the first rank's. For
    # `extra`, only the tensors are compared.
    marks = {key: (key == EXTRA or zlib.crc32(items[key][0]), checksums[key]) for key in items}
    first = ranks.gather(marks if ranks.is_first else None)[0]
    own = [key for key in items if marks[key] != first.get(key) and (key != EXTRA or marks[key][1])]
    # If each differing `extra` has a tensor shaped like a local shard, it only fits this sharding.
    has_shards = None
    if EXTRA in own:
        pairs = zip(items[EXTRA][1], checksums[EXTRA], strict=True)
        differing = [tensor for tensor, checksum in pairs if checksum not in first[EXTRA][1]]
        has_shards = _any_shaped_like_a_shard(differing, view)
    lacks = [key for key in first if key[0] in rank_local_state.KINDS and key not in items]
    reports = ranks.gather((own, lacks, has_shards, view.layout(), view.batch_peers()))
    own_by_rank, lacks_by_rank, votes, layouts, peers = zip(*reports, strict=True)
    shards, turns = dict[str, LocalShard](), Counter[str]()
    stored = {
        key: (rest, [_encode(tensor, view, shards, turns) for tensor in inside])
        for key, (rest, inside) in items.items()
    }
    notes: dict[str, Any] = {
        "own": own_by_rank,  # for each rank, the keys in its entry `rank/N`
        "lacks": lacks_by_rank,  # for each rank, the first rank's rank-local items that it lacks
        "peers": peers,
        "layouts": layouts if set(votes) - {None} == {True} else None,
    }
    with ranks.raise_on_all_ranks(action):
        if ranks.is_first:  # as bytes, so that a rank unpickles only what it needs
            notes["first"] = {key: storage.as_bytes(item) for key, item in stored.items()}
    values = {f"rank/{ranks.position}": {key: stored[key] for key in own}} if own else {}
    return Collected(shards, values, notes)


def _is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor that is sharded or partial, so that reading it takes a collective."""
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


def _any_shaped_like_a_shard(candidates: list[Tensor], view: View) -> bool:
    """Whether any of these plain tensors has the shape of a trainable parameter's local shard.

    That is the only sign of a copy of an FSDP1 parameter, or of a DTensor's local tensor.
    """
    owners = (shard.owner for shard in view.shards.values() if shard.group is not None)
    shapes = (tensors.local(param).shape for param in owners if param.requires_grad)
    return not {tensor.shape for tensor in candidates}.isdisjoint(shapes)


def _encode(
    tensor: Any, view: View, shards: dict[str, LocalShard], turns: Counter[str]
) -> dict[str, Any]:
    """What stands for `tensor` in a saved item. It has one of three forms.

    - A plain tensor is its "value".
    - A DTensor that is sharded "like" a parameter is added to `shards`, as an "entry" of its own.
    - Any other DTensor is all-gathered into a "value", and "cuts" says how it was sharded.
    """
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
        about |= {"cuts": dtensor.dims_by_axis(tensor), "axes": meshes.names(tensor.device_mesh)}
        return about | {"value": tensors.full_tensor(tensor).cpu()}
    # Parameters that are sharded alike here may not be on another mesh, so it matters which one is
    # named. Copies of them, such as an EMA, usually come in the parameters' order: take turns.
    alike = [each for each in alike if each[1].owner.requires_grad] or alike
    name, shard = alike[turns[first := alike[0][0]] % len(alike)]
    turns[first] += 1
    entry = f"tensor/{len(shards)}"
    shards[entry] = dataclasses.replace(shard, local=tensors.local(tensor).detach())
    return about | {"like": name, "entry": entry}


def has_same_batches(saved: SavedCheckpoint, view: View, ranks: Ranks) -> bool:
    """Whether as many ranks saved, and this one had the same tensor-parallel peers.

    Only then may each rank take its own saved state: ranks that share a batch must not be given
    different buffers or random numbers.
    """
    count = len(saved.notes["random"])
    peers = saved.notes.get("ranks", {}).get("peers") or [()] * count  # an older save has none
    return count == ranks.size and peers[ranks.position] == view.batch_peers()


def rank_local_names(saved: SavedCheckpoint) -> set[str]:
    """The weights that were in `ignored_params` on any rank."""
    notes = saved.notes.get("ranks", {})
    keys_by_rank = (notes.get("first", ()), *notes.get("own", ()))
    return {name for keys in keys_by_rank for kind, name in keys if kind == rank_local_state.WEIGHT}


def _differing_rank_local(
    notes: dict[str, Any], view: View, ranks: Ranks, resumes: bool
) -> list[Key]:
    """The keys of the rank-local items in which this rank differed from the first at the save."""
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
            f"among the {len(by_rank)} ranks that saved, and that cannot be resharded. "
            f"Resume on {len(by_rank)} ranks, with the same ignored_params."
        )
    return by_rank[ranks.position]


def load(saved: SavedCheckpoint, view: View, ranks: Ranks, resumes: bool) -> dict[Key, Any]:
    """Read the items for this rank, without changing the model. It runs no collective.

    `resumes` is False if only the weights are loaded, and no optimizer.
    """
    if saved.notes["format"] == 1:
        buffers = {("buffer", k): (value, False) for k, value in saved.notes["buffers"].items()}
        return {**buffers, EXTRA: saved.notes["extra"]}
    notes = saved.notes["ranks"]
    same_ranks, layouts = has_same_batches(saved, view, ranks), notes["layouts"]
    stored, rank_local = {}, _differing_rank_local(notes, view, ranks, resumes)
    if (same_ranks or rank_local) and notes["own"][ranks.position]:
        stored = saved.value(f"rank/{ranks.position}")
        stored = {key: item for key, item in stored.items() if same_ranks or key in rank_local}
    if layouts and not (same_ranks and view.has_layout(layouts[ranks.position])):
        cause = f"Its extra holds the shards of {len(layouts)} ranks as plain tensors"
        if resumes:
            raise FsdpFixError(
                f"{cause}, which cannot be resharded. Resume with the ranks and "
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
    for key in notes["first"].keys() - stored.keys() - set(rank_local):
        stored[key] = storage.from_bytes(notes["first"][key])
    like = [each for _, encoded in stored.values() for each in encoded if "like" in each]
    shards = saved.shards({each["entry"]: _parameter_layout(each, saved, view) for each in like})
    device = _device_of_model(view, ranks)
    return {
        key: pickling.join(
            rest, [_decode(each, shards, view, device, key) for each in encoded], from_disk=True
        )
        for key, (rest, encoded) in stored.items()
    }


def _parameter_layout(stored: dict[str, Any], saved: SavedCheckpoint, view: View) -> LocalShard:
    """How to shard a saved DTensor: like its parameter, or not at all if that is no DTensor now."""
    shape, shard = saved.entries[stored["entry"]][0], view.shards.get(stored["like"])
    if shard is not None and shard.shape == shape and tensors.is_dtensor(shard.owner):
        return shard
    return LocalShard.unsharded(shape)


def _device_of_model(view: View, ranks: Ranks) -> torch.device:
    first = next(iter(view.shards.values()), None)
    return ranks.device if view.sharded or first is None else first.local.device


def _decode(
    stored: dict[str, Any], shards: dict[str, LocalShard], view: View, model_device: Any, key: Key
) -> Tensor:
    """The inverse of `_encode`, for the present sharding. Plain tensors in `extra` stay on CPU."""
    device = model_device if stored["on_device"] else torch.device("cpu")
    if "like" in stored:
        value = (shard := shards[stored["entry"]]).local.to(device)
        value = shard.as_dtensor(value) if tensors.is_dtensor(shard.owner) else value
    elif "cuts" in stored:
        axes = stored.get("axes", ())  # an older save has none
        value = dtensor.distribute(stored["value"], stored["cuts"], axes, view.meshes).to(device)
    else:
        return stored["value"] if key == EXTRA else stored["value"].to(device)
    if stored["parameter"]:
        return torch.nn.Parameter(value, stored["grad"])
    return value

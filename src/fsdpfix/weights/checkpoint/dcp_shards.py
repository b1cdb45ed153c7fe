"""Local shards in and out of `torch.distributed.checkpoint`'s format, whatever sharded them."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat import dcp, tensors
from ...distributed import cpu_group
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ..formats import folders
from ..shards import transfer

_K = TypeVar("_K")
Contents = dict[str, tuple[torch.Size, torch.dtype]]  # each stored tensor's full shape and dtype


def to_write(entries: Mapping[_K, LocalShard], ranks: Ranks) -> dict[_K, Tensor]:
    """What this rank is to write. Every rank must call this, with the same keys."""
    state, irregular = {}, {}
    for key, shard in entries.items():
        if _is_even_block(shard):
            state[key] = shard.as_dtensor(shard.local)
        elif shard.group is not None:
            irregular[key] = shard
        elif ranks.is_first:
            state[key] = shard.local.reshape(shard.shape).contiguous()
    # The format stores only rectangular blocks. Other shards, such as FSDP1's flat ones, are
    # all-gathered, and the ranks take turns at writing the full tensors.
    mine = {
        key for turn, (key, shard) in enumerate(irregular.items()) if _writes(shard, turn, ranks)
    }
    for batch in transfer.in_batches(irregular, transfer.BATCH):
        full = transfer.all_gather(batch.values(), ranks, transfer.CPU)
        state |= {key: full[shard] for key, shard in batch.items() if key in mine}
    return state


def _is_even_block(shard: LocalShard) -> bool:
    """Whether it is an even, unstrided block of a DTensor, whose offsets torch gets right."""
    counts = [1] * len(shard.shape)
    for group, dim, pieces in shard.divisions:
        counts[dim] *= group.size()
        if pieces > 1 or shard.shape[dim] % counts[dim]:
            return False
    return tensors.is_dtensor(shard.owner)


def _writes(shard: LocalShard, turn: int, ranks: Ranks) -> bool:
    """Whether this rank writes the all-gathered tensor number `turn`. One rank in all does."""
    if shard.divisions:
        return turn % ranks.size == ranks.position
    size = shard.group.size()
    in_first_replica = size == ranks.size or dist.get_global_rank(shard.group, 0) == 0
    return in_first_replica and turn % size == shard.group.rank()


def save(state: dict[str, Any], folder: Path, ranks: Ranks) -> list[Path]:
    """Write what the ranks' states hold between them. Return the files that this rank wrote."""
    group = None
    if ranks.size > 1:
        group = ranks.groups[0] if len(ranks.groups) == 1 else dist.group.WORLD
        group = cpu_group.for_objects(group, ranks.device)
    dcp.save(state, folder, group)
    rank = 0 if group is None else group.rank()
    return [*folder.glob(f"__{rank}_*.distcp"), *[folder / ".metadata"] * (rank == 0)]


def contents(folder: Path) -> Contents:
    """The tensors in `folder`. Refuse it if a file is missing or shorter than the index says."""
    with folders.reading(folder / ".metadata"):
        stored, sizes = dcp.contents(folder)
    for file, size in sizes.items():
        if not (folder / file).is_file() or (folder / file).stat().st_size < size:
            raise FsdpFixError(f"{folder / file} is missing or cut off. Restore it.")
    return stored


def checksum(file: Path) -> int:
    total = 0
    with open(file, "rb") as source:
        while piece := source.read(2**18):
            total = zlib.crc32(piece, total)
    return total


def read(folder: Path, stored: Contents, wanted: Mapping[str, LocalShard]) -> dict[str, LocalShard]:
    """Read on CPU the slice of each entry that its `wanted` shard covers. It runs no collective."""
    shards = {
        key: dataclasses.replace(shard, local=torch.empty(shard.local.shape, dtype=stored[key][1]))
        for key, shard in wanted.items()
    }
    direct = {k: s.as_dtensor(s.local) for k, s in shards.items() if _is_even_block(s)}
    if direct:
        dcp.load(direct, folder)
    rest = {key: s for key, s in shards.items() if key not in direct and s.local.numel()}
    for batch in transfer.in_batches(rest, transfer.BATCH):
        full = {key: torch.empty(s.shape, dtype=s.local.dtype) for key, s in batch.items()}
        dcp.load(full, folder)
        for key, shard in batch.items():
            shard.local.copy_(shard.local_slice(full[key]))
    return shards

"""All-gathering local shards into full tensors, many in one collective."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat import subclasses, tensors
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard

CPU = torch.device("cpu")
BATCH = 2**28  # bytes that a save unshards at a time
_K = TypeVar("_K")


def all_gather(
    shards: Iterable[LocalShard], ranks: Ranks, device: torch.device | None = None
) -> dict[LocalShard, Tensor]:
    """A new, unsharded copy of each of `shards`, on `device` or else where the ranks compute."""
    batches: dict[Any, list[LocalShard]] = defaultdict(list)
    full: dict[LocalShard, Tensor] = {}
    divided: list[LocalShard] = []
    with tensors.outside_inference_mode():
        # Wide dtypes go first, so that every tensor in a buffer of bytes is aligned.
        for shard in sorted(dict.fromkeys(shards), key=lambda shard: -shard.local.element_size()):
            if not subclasses.is_wrapper(shard.local):
                (divided if shard.divisions else batches[shard.group]).append(shard)
            elif shard.group is None:
                default = ranks.device if ranks.size > 1 else shard.local.device
                full[shard] = subclasses.moved(shard.local, device or default, copy=True)
            else:  # only the tensor subclass knows how it is sharded
                full[shard] = tensors.full_tensor(shard.owner, device or ranks.device)
        for group, batch in batches.items():
            if group is not None:
                values = _from_shards(batch, group, ranks.device, device or ranks.device)
            elif ranks.size > 1:  # not sharded, as an adapter that was added later: take rank 0's
                values = _from_first_rank(batch, ranks, device or ranks.device)
            else:
                values = [s.local.to(device or s.local.device, copy=True) for s in batch]
            for shard, value in zip(batch, values, strict=True):
                full[shard] = value.reshape(shard.shape).contiguous()
        if divided:
            full |= _gather_divided(divided, ranks, device)
    return full


def _gather_divided(
    shards: Sequence[LocalShard], ranks: Ranks, device: torch.device | None
) -> dict[LocalShard, Tensor]:
    """All-gather tensors that are strided, or sharded along several axes of a mesh.

    Each round undoes the last division of every tensor, with one collective for each process group.
    """
    last = {shard: shard.last_division() for shard in shards}
    joined = all_gather(last.values(), ranks, device)
    full, rest = {}, {}
    for shard, step in last.items():
        *earlier, (_, dim, _) = shard.divisions
        full[shard] = local = joined.pop(step).flatten(dim, dim + 1)
        if earlier:
            rest[shard] = replace(shard, local=local, divisions=tuple(earlier))
    gathered = all_gather(rest.values(), ranks, device)
    return full | {shard: gathered[step] for shard, step in rest.items()}


def in_batches(items: Mapping[_K, LocalShard], limit: int) -> Iterator[dict[_K, LocalShard]]:
    """Split `items` into batches of at most `limit` unsharded bytes. A larger one comes alone."""
    batch: dict[_K, LocalShard] = {}
    used = 0
    for key, shard in items.items():
        if batch and used + shard.nbytes > limit:
            yield batch
            batch, used = {}, 0
        batch[key] = shard
        used += shard.nbytes
    if batch:
        yield batch


def _pack(batch: Sequence[LocalShard], size: int, device: torch.device) -> Tensor:
    """The bytes of the local shards, one after another, padded with zeros to `size`."""
    chunks = [shard.local.reshape(-1).view(torch.uint8) for shard in batch if shard.local.numel()]
    if len({chunk.device for chunk in chunks}) > 1:
        chunks = [chunk.to(device) for chunk in chunks]
    source = chunks[0].device if chunks else device
    padding = torch.zeros(size - sum(map(Tensor.numel, chunks)), dtype=torch.uint8, device=source)
    return torch.cat([*chunks, padding]).to(device)


def _from_first_rank(
    batch: Sequence[LocalShard], ranks: Ranks, device: torch.device
) -> list[Tensor]:
    """The first rank's values of unsharded parameters, in one broadcast."""
    sizes = [shard.nbytes for shard in batch]
    chunks = ranks.broadcast(_pack(batch, sum(sizes), ranks.device)).to(device).split(sizes)
    return [raw.view(shard.local.dtype).clone() for shard, raw in zip(batch, chunks, strict=True)]


def _from_shards(
    batch: Sequence[LocalShard], group: Any, comm_device: torch.device, device: torch.device
) -> list[Tensor]:
    """The full values of parameters that are sharded over `group`, in one all-gather of bytes."""
    strides = [shard.nbytes // max(shard.bounds[-1][1], 1) for shard in batch]  # per row
    sizes = [
        [stride * (stop - start) for stride, (start, stop) in zip(strides, bounds, strict=True)]
        for bounds in zip(*(shard.bounds for shard in batch), strict=True)
    ]
    width = max(map(sum, sizes)) // 16 * 16 + 16
    received = torch.empty(len(sizes), width, dtype=torch.uint8, device=comm_device)
    dist.all_gather(list(received), _pack(batch, width, comm_device), group)
    rows = [
        row[: sum(lengths)].split(lengths)
        for row, lengths in zip(received.to(device), sizes, strict=True)
    ]
    full = []
    for shard, chunks in zip(batch, zip(*rows, strict=True), strict=True):
        if shard.dim and shard.nbytes:
            outer = shard.shape[: shard.dim].numel()
            raw = torch.cat([chunk.view(outer, -1) for chunk in chunks if chunk.numel()], 1)
        else:
            raw = torch.cat(chunks)
        full.append(raw.view(shard.local.dtype) if shard.nbytes else shard.local.to(device))
    return full

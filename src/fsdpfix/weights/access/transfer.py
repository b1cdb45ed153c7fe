"""Whole tensors from their parts, many in one collective."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat import tensors
from ...distributed.ranks import Ranks
from .local_shards import LocalShard

_K = TypeVar("_K")


def gather(
    parts: Iterable[LocalShard], ranks: Ranks, device: torch.device | None = None
) -> dict[LocalShard, Tensor]:
    """A fresh, whole copy of each of `parts`, on `device` or else where the ranks compute."""
    batches: dict[Any, list[LocalShard]] = defaultdict(list)
    # Wide dtypes go first, so that every tensor in a buffer of bytes is aligned.
    for part in sorted(dict.fromkeys(parts), key=lambda part: -part.local.element_size()):
        batches[part.group].append(part)
    wholes: dict[LocalShard, Tensor] = {}
    with tensors.lasting_tensors():
        for group, batch in batches.items():
            if group is not None:
                values = _from_shards(batch, group, ranks.device, device or ranks.device)
            elif ranks.size > 1:  # an adapter added after sharding counts as rank 0 has it
                values = _from_first_rank(batch, ranks, device or ranks.device)
            else:
                values = [part.local.to(device or part.local.device, copy=True) for part in batch]
            for part, value in zip(batch, values, strict=True):
                wholes[part] = value.reshape(part.shape).contiguous()
    return wholes


def in_batches(items: Mapping[_K, LocalShard], limit: int) -> Iterator[dict[_K, LocalShard]]:
    """Runs of at most `limit` bytes when whole. A larger parameter comes alone."""
    batch: dict[_K, LocalShard] = {}
    used = 0
    for key, part in items.items():
        if batch and used + part.nbytes > limit:
            yield batch
            batch, used = {}, 0
        batch[key] = part
        used += part.nbytes
    if batch:
        yield batch


def _pack(batch: Sequence[LocalShard], size: int, device: torch.device) -> Tensor:
    pieces = [part.local.reshape(-1).view(torch.uint8) for part in batch if part.local.numel()]
    if len({piece.device for piece in pieces}) > 1:
        pieces = [piece.to(device) for piece in pieces]
    home = pieces[0].device if pieces else device
    padding = torch.zeros(size - sum(map(Tensor.numel, pieces)), dtype=torch.uint8, device=home)
    return torch.cat([*pieces, padding]).to(device)


def _from_first_rank(
    batch: Sequence[LocalShard], ranks: Ranks, device: torch.device
) -> list[Tensor]:
    sizes = [part.nbytes for part in batch]
    pieces = ranks.broadcast(_pack(batch, sum(sizes), ranks.device)).to(device).split(sizes)
    return [raw.view(part.local.dtype).clone() for part, raw in zip(batch, pieces, strict=True)]


def _from_shards(
    batch: Sequence[LocalShard], group: Any, wire: torch.device, device: torch.device
) -> list[Tensor]:
    steps = [part.nbytes // max(part.bounds[-1][1], 1) for part in batch]  # bytes a row
    sizes = [
        [step * (stop - start) for step, (start, stop) in zip(steps, bounds, strict=True)]
        for bounds in zip(*(part.bounds for part in batch), strict=True)
    ]
    width = max(map(sum, sizes)) // 16 * 16 + 16
    received = torch.empty(len(sizes), width, dtype=torch.uint8, device=wire)
    dist.all_gather(list(received), _pack(batch, width, wire), group)
    rows = [row[: sum(own)].split(own) for row, own in zip(received.to(device), sizes, strict=True)]
    wholes = []
    for part, pieces in zip(batch, zip(*rows, strict=True), strict=True):
        if part.dim:  # `fully_shard` cuts other dimensions evenly
            outer = part.shape[: part.dim].numel()
            raw = torch.cat([piece.view(outer, -1) for piece in pieces if piece.numel()], 1)
        else:
            raw = torch.cat(pieces)
        wholes.append(raw.view(part.local.dtype))
    return wholes

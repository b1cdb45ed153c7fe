"""Checking that a checkpoint belongs to this quantised base, without dequantising a weight."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...compat import subclasses, tensors
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ...quantization import packing
from .. import fingerprint
from ..shards import base
from ..shards.view import View

# A weight's scheme, the sum of its bytes modulo 256, and the mean of the scales that are kept apart
# from it. None depends on the sharding. The last two are None where they cannot be compared.
Entry = tuple[str, int | None, float | None]


def compute(view: View) -> dict[str, Entry]:
    """For each quantised weight, under the base's own name. Every rank must call this."""
    merged, device = base.adapted_shards(view, merged=True), view.holders().device
    shards = {
        layer.prefix + key: shard
        for layer in base.layers_of(view)
        for key, shard in view.own_shards[base.original(layer.module)].items()
        if not (tensors.holds_values(shard.owner) or shard.is_rank_local)
    }
    comparable = {k: s for k, s in shards.items() if s not in merged and _is_comparable(s)}
    rows = torch.zeros(len(comparable), dtype=torch.int64, device=device)
    means = torch.zeros(len(comparable), device=device)
    for at, shard in enumerate(comparable.values()):
        for leaf in subclasses.leaves(shard.local):
            rows[at] += subclasses.flat_bytes(leaf).sum(dtype=torch.uint8).to(device)
        if (scales := _scales(shard)) is not None:
            means[at] = scales.float().mean()
    sums = {name: total % 256 for name, total in fingerprint.summed(rows, comparable).items()}
    mean_of = dict(zip(comparable, means.tolist(), strict=True))
    return {k: (_scheme(s), sums.get(k), mean_of.get(k) or None) for k, s in shards.items()}


def _is_comparable(shard: LocalShard) -> bool:
    """Whether the sum of its bytes is the same however it is sharded, and before and after a pass.

    A tensor subclass that shards itself repeats some bytes on each rank, and bitsandbytes repacks a
    weight on CPU when it first runs.
    """
    repeats = subclasses.is_wrapper(shard.local) and shard.group is not None
    repacked = getattr(getattr(shard.owner, "quant_state", None), "packing_format_for_cpu", False)
    return not (repeats or repacked or shard.local.is_meta)


def _scales(shard: LocalShard) -> Tensor | None:
    """bitsandbytes' scales for the weight, which are not sharded. None under other schemes."""
    if (state := getattr(shard.owner, "quant_state", None)) is None:
        return getattr(shard.owner, "SCB", None)
    return state.offset if state.nested else state.absmax


def _scheme(shard: LocalShard) -> str:
    """How the weight is quantised, in words."""
    if (state := getattr(shard.owner, "quant_state", None)) is not None:
        nested = " with double quantisation" * bool(state.nested)
        return f"{state.quant_type} in blocks of {state.blocksize}{nested}"
    layout = getattr(packing.of(shard.owner), "layout", None)
    tensor = layout.like if layout else shard.local
    return type(tensor).__name__ if subclasses.is_wrapper(tensor) else str(tensor.dtype)


def require_same(view: View, saved: Mapping[str, Any], saved_name: str | None) -> None:
    """Refuse a base whose quantised weights differ from those that `compute` saw at the save."""
    now, plain = compute(view), ("unquantised", None, None)
    for name in sorted(saved.keys() | now.keys()):
        (was, *before), (scheme, *here) = saved.get(name, plain), now.get(name, plain)
        if was != scheme:
            raise FsdpFixError(
                f"It was trained on a base whose {name} was {was}, and here that is {scheme}. "
                "Quantise the base as for the save, or pass check_base=False to use it anyway."
            )
        for saved_value, value in zip(before, here, strict=True):
            if (
                saved_value is not None
                and value is not None
                and not math.isclose(saved_value, value, rel_tol=1e-4)
            ):
                evidence = (
                    f"the quantised {name} has other values here (merging and unmerging an adapter "
                    "also changes them)"
                )
                raise fingerprint.another_base(evidence, saved_name)

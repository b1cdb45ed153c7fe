"""Checking that a save belongs to this model: the same base, names and shapes.

A save leaves out the frozen base, and records two things about it. A *sample* of a few values tells
another model from this one, and still matches after a cast to 16 bits. A *sum* of each weight's
bits shows an edit to any element, but only in the same dtype. Neither depends on the sharding.
"""

import math
import os
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..compat import tensors
from ..engine.local_shards import LocalShard
from ..errors import FsdpFixError, listed
from .adapters import settings
from .shards import base
from .shards.view import View

Fingerprint = dict[str, list[float]]  # a few values of some of the base's frozen weights
Sum = tuple[str, list[int], int]  # a weight's dtype and shape, and the sum of its elements' bits
Sums = dict[str, Sum]
_TENSORS, _VALUES = 48, 8  # a sample has about this many weights at most, and values of each
BUILD_AS_SAVED = "Build the model and its adapters as they were for the save."


def _frozen_weights(view: View, skip: Container[LocalShard] = ()) -> dict[str, LocalShard]:
    """The base's frozen, unquantised weights, under the names that they have without PEFT.

    Those with an adapter merged in are left out, and so are rank-local ones, which differ by rank.
    """
    frozen, merged = {}, base.adapted_shards(view, merged=True)
    for layer in base.layers_of(view):
        for key, shard in view.own_shards[base.original(layer.module)].items():
            if shard.owner.requires_grad or shard in skip or shard in merged or shard.is_rank_local:
                continue
            if shard.nbytes and tensors.holds_values(shard.owner):
                frozen[layer.prefix + key] = shard
    return frozen


def compute(view: View, skip: Container[LocalShard]) -> Fingerprint:
    """A sample of the frozen weights other than `skip`. Every rank must call this."""
    return _sample(view, _spread(_frozen_weights(view, skip)))


def sums_of_adapted(view: View) -> Sums:
    """Sums of some weights that have an adapter, which tell the base's files from merged ones.

    There are none if an adapter's initialisation has changed those weights. Every rank must call
    this.
    """
    if any(map(settings.rewrites_base, view.peft_configs().values())):
        return {}
    adapted = base.adapted_shards(view)
    return _sums(view, _spread({k: s for k, s in _frozen_weights(view).items() if s in adapted}))


def _spread(shards: dict[str, LocalShard]) -> dict[str, LocalShard]:
    """Every nth of `shards`. n is odd, so as not to pick the same few weights of every block."""
    return dict(list(shards.items())[:: max(1, math.ceil(len(shards) / _TENSORS)) | 1])


def _sample(view: View, shards: dict[str, LocalShard]) -> Fingerprint:
    values = torch.zeros(len(shards), _VALUES, device=view.holders().device)
    for row, shard in zip(values, shards.values(), strict=True):
        if shard.local.is_meta:
            continue
        for column in range(_VALUES):
            # Fixed indices near the start, so that a resized embedding still matches.
            if (at := shard.locate((column * 4099 + 1031) % shard.shape.numel())) is not None:
                row[column] = shard.local.reshape(-1)[at]
    return summed(values.nan_to_num(), shards)


def summed(rows: torch.Tensor, shards: Mapping[str, LocalShard]) -> dict[str, Any]:
    """For each of `shards`, its row of `rows`, summed over the ranks that hold the weight."""
    totals = {}
    for groups in dict.fromkeys(shard.groups for shard in shards.values()):
        total = rows.clone()
        for group in groups:
            dist.all_reduce(total, group=group)
        totals[groups] = total.tolist()
    return {name: totals[shard.groups][at] for at, (name, shard) in enumerate(shards.items())}


def sums(view: View, skip: Iterable[LocalShard] = ()) -> Sums:
    """Sums of the frozen weights other than `skip`. Every rank must call this.

    Weights that have an adapter are left out, since merging and unmerging rounds them.
    """
    return _sums(view, _frozen_weights(view, {*skip, *base.adapted_shards(view)}))


def _sums(view: View, shards: dict[str, LocalShard]) -> Sums:
    shards = {name: shard for name, shard in shards.items() if type(shard.local) is torch.Tensor}
    rows = torch.zeros(len(shards), dtype=torch.int64, device=view.holders().device)
    for at, shard in enumerate(shards.values()):
        if shard.local.numel() and not shard.local.is_meta:
            rows[at] = _sum_of_bits(shard.local)
    totals = summed(rows, shards)
    return {name: _as_sum(s.local.dtype, s.shape, totals[name]) for name, s in shards.items()}


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    bits = getattr(torch, f"int{8 * tensor.element_size()}")
    return tensor.view(bits).sum(dtype=bits)  # a wider sum would first copy the weight on a GPU


def _as_sum(dtype: torch.dtype, shape: torch.Size, total: int) -> Sum:
    return str(dtype).removeprefix("torch."), list(shape), total % 2 ** torch.finfo(dtype).bits


def has_sum(tensor: torch.Tensor, wanted: Sum) -> bool:
    """Whether `tensor` has the `wanted` sum, once it is cast to the dtype of that sum."""
    tensor = tensor.to(getattr(torch, wanted[0]))
    return _as_sum(tensor.dtype, tensor.shape, int(_sum_of_bits(tensor))) == wanted


def _changed_bits(view: View, saved: Sums) -> list[str]:
    """The weights whose sums differ from `saved`.

    If half the bytes or more differ, none is returned: the entire base was probably cast and cast
    back, or is another model, and the sample tells which.
    """
    frozen = _frozen_weights(view)
    both = {k: now for k, now in sums(view).items() if k in saved and now[:2] == saved[k][:2]}
    changed = [name for name, now in both.items() if now != saved[name]]
    size = sum(frozen[name].nbytes for name in changed)
    return changed if 2 * size < sum(frozen[name].nbytes for name in both) else []


def require_same_base(
    view: View, saved: Fingerprint, saved_name: str | None, saved_sums: Sums | None = None
) -> None:
    """Refuse a frozen weight that is further from `saved` than a cast to 16 bits explains."""
    frozen, differing = _frozen_weights(view), []
    changed = _changed_bits(view, saved_sums) if saved_sums else []
    for name, now in _sample(view, {key: frozen[key] for key in saved if key in frozen}).items():
        limit = max(map(abs, now)) * 2**-7 + 1e-7
        if any(abs(a - b) > limit for a, b in zip(now, saved[name], strict=True)):
            differing.append(name)
    if changed and not differing:
        raise FsdpFixError(
            f"{listed(changed)}: frozen, and so not saved, but with other values here than at the "
            "save. Give them those values, or pass check_base=False to go on with these."
        )
    if not differing:
        return
    adapted = {f"{layer.prefix}weight" for layer in base.layers_of(view) if layer.adapted}
    inits = [init for config in view.peft_configs().values() if (init := _random_init(config))]
    if inits and adapted.issuperset(differing):
        raise FsdpFixError(
            f"{inits[0]} subtracts the adapter's initial weights from the base's, and draws them "
            "from random numbers or from data. This model was initialised differently "
            f"({differing[0]} differs), so the saved weights would compute something else. Add the "
            "adapter with the seed and the data of the run that saved it, or call save_merged in "
            "that run."
        )
    first = next((name for name in differing if name not in adapted), differing[0])
    raise another_base(f"{first} has other values here", saved_name)


def _random_init(config: Any) -> str | None:
    """The config's `init_lora_weights`, if it changes the base using random numbers or data."""
    init = settings.rewrites_base(config) or ""
    drawn = init.startswith(("pissa_niter", "corda", "lora_ga", "astra"))
    return f"init_lora_weights={init!r}" if drawn else None


def base_name(view: View) -> str:
    return str(getattr(base.transformers_model(view), "name_or_path", None) or "")


def require_same_base_name(view: View, saved: str | None) -> None:
    """Compare only the base's name, for a save that has no sample.

    Two hub names or folders count as one model if their last component is the same, since a
    download keeps that component.
    """

    def last(name: str) -> str:
        name = re.sub(r"/snapshots/\w+$", "", name.replace("\\", "/").rstrip("/"))
        return re.split("/|--", name)[-1].casefold()

    ours = base_name(view)
    differ = saved and ours and last(saved) != last(ours)
    if differ and os.path.realpath(str(saved)) != os.path.realpath(ours):
        raise another_base(f"this one is {ours}", saved)


def another_base(evidence: str, saved_name: str | None) -> FsdpFixError:
    return FsdpFixError(
        f"It was trained on another base model{f' ({saved_name})' if saved_name else ''}: "
        f"{evidence}. Load that model, or pass check_base=False to use this one anyway."
    )


def require_same_shapes(
    saved: Mapping[str, torch.Size], needed: Iterable[str], ours: Mapping[str, Any], remedy: str
) -> None:
    """Refuse unless `saved` has all that is `needed`, and each entry is shaped as in `ours`."""
    if missing := set(needed) - saved.keys():
        raise FsdpFixError(f"It lacks {listed(missing)}. {remedy}")
    if extra := saved.keys() - ours.keys():
        raise FsdpFixError(f"It has {listed(extra)}, for which the model has no place. {remedy}")
    for key, shape in saved.items():
        if shape != ours[key].shape:
            raise FsdpFixError(
                f"{key} has the shape {tuple(shape)}, where the model has "
                f"{tuple(ours[key].shape)}. {remedy}"
            )

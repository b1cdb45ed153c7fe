"""Replicated parameters: those in no unit, which every rank holds in full, as under DDP."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import subclasses, tensors
from ..errors import FsdpFixError
from ..planning.sizes import buckets
from ..quantization import bnb
from . import consistency
from .ranks import Ranks


def sync_replicated(
    model: nn.Module,
    params: Sequence[nn.Parameter],
    ranks: Ranks,
    place: Callable[[Sequence[nn.Parameter]], None] | None = None,
) -> None:
    """Give newly found parameters the first rank's values. They are first moved to the ranks'
    device, or handed to `place` if that is given."""
    new = set(map(id, params))
    named = [(name, param) for name, param in model.named_parameters() if id(param) in new]
    consistency.require_same([f"{name} {tuple(param.shape)}" for name, param in named], ranks)
    for name, param in named:
        if tensors.is_dtensor(param):
            raise FsdpFixError(
                f"{name} is a copy of a sharded parameter, and no FSDP unit owns it. Replace it "
                "with nn.Parameter(it.full_tensor()), or add it before sharding."
            )
    place(params) if place else move(params, ranks.device)
    consistency.start_from_first_rank(params, ranks)


def move(params: Sequence[nn.Parameter], device: torch.device) -> None:
    """Move `params` in place, keeping tied views tied."""
    moved: dict[tuple[int, Any, int], Tensor] = {}
    away = [param for param in params if param.device != device and not param.is_meta]
    places = [(tensors.storage_key(param), param.storage_offset(), param.numel()) for param in away]
    for param, place in zip(away, places, strict=True):
        if subclasses.is_wrapper(param):  # assigning to `data` would not move its inner tensors
            on_device = nn.Parameter(subclasses.moved(param, device), param.requires_grad)
            torch.utils.swap_tensors(param, on_device)
        elif place in moved:
            param.data = moved[place].as_strided(param.shape, param.stride())
        else:
            param.data = moved[place] = param.data.to(device)
        bnb.move_scales(param, device)


def average(
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    ranks: Ranks,
    *,
    dtype: torch.dtype | None = None,
    factor: float | None = None,
    hook: Callable[[Tensor], None] | None = None,
) -> list[Tensor]:
    """The mean over the ranks of each gradient, with its parameter's dtype, device and strides.

    A gradient of None counts as zeros. They are summed in `dtype`, or else in at least float32.
    `factor` and `hook` are as for `FSDPModule`'s `set_gradient_divide_factor` and
    `set_all_reduce_hook`.
    """
    batches: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for at, param in enumerate(params):
        batches[param.dtype, param.device].append(at)
    means: dict[int, Tensor] = {}
    for (param_dtype, device), batch in batches.items():
        wide = dtype or torch.promote_types(param_dtype, torch.float32)
        width = torch.empty(0, dtype=wide, device="cpu").element_size()
        for bucket in buckets([params[at].numel() * width for at in batch]):
            like = [params[at] for at in batch[bucket]]
            flat = _flat(like, [grads[at] for at in batch[bucket]], ranks.device)
            flat = flat.to(wide, copy=len(like) == 1).div_(factor or ranks.size)
            with tensors.profiled("FSDP::all_reduce (replicated)"):
                ranks.all_reduce(flat)
            if hook is not None:
                hook(flat)
            flat = flat.to(device, param_dtype)
            means.update(zip(batch[bucket], _split(flat, like), strict=True))
    return [means[at] for at in range(len(params))]


@torch.no_grad()
def _flat(params: list[Tensor], grads: list[Tensor | None], device: torch.device) -> Tensor:
    """Concatenate the gradients on `device`. With only one, the result may be a view of it."""
    dense = [
        torch.zeros(param.shape, dtype=param.dtype, device=device)
        if grad is None
        else grad
        if grad.layout is torch.strided and grad.device == device
        else grad.to_dense().to(device)
        for param, grad in zip(params, grads, strict=True)
    ]
    return tensors.flatten(dense).detach()


def _split(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    grads, start = [], flat.storage_offset()
    for param in params:
        if param.is_contiguous():  # with `.data`, the views do not share one version counter
            grads.append(flat.as_strided(param.shape, param.stride(), start).data)
        else:  # a fused optimizer needs the strides of the parameter
            values = flat.as_strided([param.numel()], [1], start)
            grads.append(torch.empty_like(param).copy_(values.view(param.shape)))
        start += param.numel()
    return grads


def average_grads(params: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """Average `.grad` in place. What an earlier backward pass averaged is the same on every rank,
    so averaging it again changes nothing."""
    for param, mean in zip(params, average(params, [p.grad for p in params], ranks), strict=True):
        param.grad = mean if param.grad is None else param.grad.copy_(mean)

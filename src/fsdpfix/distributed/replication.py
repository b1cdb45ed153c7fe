"""Parameters outside every unit: replicated adapters, scalars and tied views."""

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
    """Make newly found parameters the same on every rank. Unless `place` does, move them."""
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
        if subclasses.is_wrapper(param):  # assigning to `data` would leave its leaves behind
            there = nn.Parameter(subclasses.moved(param, device), param.requires_grad)
            torch.utils.swap_tensors(param, there)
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
    """The mean over the ranks of each whole gradient, like its parameter. None stands for zeros.

    They are summed in `dtype`, or at least float32. `factor` and `hook` are as for `FSDPModule`'s
    `set_gradient_divide_factor` and `set_all_reduce_hook`.
    """
    batches: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for at, param in enumerate(params):
        batches[param.dtype, param.device].append(at)
    means: dict[int, Tensor] = {}
    for (own, home), batch in batches.items():
        wide = torch.empty(0, dtype=dtype or torch.promote_types(own, torch.float32), device="cpu")
        for bucket in buckets([params[at].numel() * wide.element_size() for at in batch]):
            like = [params[at] for at in batch[bucket]]
            flat = _flat(like, [grads[at] for at in batch[bucket]], ranks.device)
            flat = flat.to(wide.dtype, copy=len(like) == 1).div_(factor or ranks.size)
            with tensors.profiled("FSDP::all_reduce (replicated)"):
                ranks.all_reduce(flat)
            if hook is not None:
                hook(flat)
            means.update(zip(batch[bucket], _split(flat.to(home, own), like), strict=True))
    return [means[at] for at in range(len(params))]


@torch.no_grad()
def _flat(params: list[Tensor], grads: list[Tensor | None], device: torch.device) -> Tensor:
    """It may be a view of the only gradient."""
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
        if param.is_contiguous():  # `.data` has a version counter of its own
            grads.append(flat.as_strided(param.shape, param.stride(), start).data)
        else:  # a fused optimizer needs the strides of the parameter
            part = flat.as_strided([param.numel()], [1], start)
            grads.append(torch.empty_like(param).copy_(part.view(param.shape)))
        start += param.numel()
    return grads


def average_grads(params: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """Average `.grad` in place. A part that an earlier backward averaged stays as it is."""
    for param, mean in zip(params, average(params, [p.grad for p in params], ranks), strict=True):
        param.grad = mean if param.grad is None else param.grad.copy_(mean)

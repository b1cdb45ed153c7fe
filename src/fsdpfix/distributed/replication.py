"""Parameters outside every unit: scalars, tied views, and adapters added after sharding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tensors
from ..errors import FsdpFixError
from . import consistency
from .ranks import Ranks


def sync_replicated(model: nn.Module, params: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """Make newly found parameters the same on every rank."""
    new = set(map(id, params))
    named = [(name, param) for name, param in model.named_parameters() if id(param) in new]
    consistency.require_same([f"{name} {tuple(param.shape)}" for name, param in named], ranks)
    for name, param in named:
        if tensors.is_dtensor(param):
            raise FsdpFixError(
                f"{name} is a copy of a sharded parameter, and no FSDP unit owns it. Replace it "
                "with nn.Parameter(it.full_tensor()), or add it before sharding."
            )
    move(params, ranks.device)
    consistency.start_from_first_rank(params, ranks)


def move(params: Sequence[nn.Parameter], device: torch.device) -> None:
    """Move `params` in place, keeping tied views tied."""
    moved: dict[tuple[int, Any, int], Tensor] = {}
    away = [param for param in params if param.device != device and not param.is_meta]
    places = [(tensors.storage_key(param), param.storage_offset(), param.numel()) for param in away]
    for param, place in zip(away, places, strict=True):
        if place in moved:
            param.data = moved[place].as_strided(param.shape, param.stride())
        else:
            param.data = moved[place] = param.data.to(device)
        tensors.move_scales(param, device)


def average_grads(params: Sequence[nn.Parameter], ranks: Ranks) -> None:
    """One all-reduce for each dtype. A part that an earlier backward averaged stays as it is."""
    batches: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for param in params:
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        batches[param.grad.dtype].append(param.grad)
    for dtype, grads in batches.items():
        flat = torch.cat([grad.reshape(-1) for grad in grads])
        flat = flat.to(ranks.device, torch.promote_types(dtype, torch.float32))
        ranks.all_reduce(flat)
        parts = flat.div_(ranks.size).split([grad.numel() for grad in grads])
        for grad, part in zip(grads, parts, strict=True):
            grad.copy_(part.view(grad.shape))

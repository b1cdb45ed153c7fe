"""Giving memory to the part of a model that has none."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def allocate(model: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Like `to_empty`, but what is not on meta keeps its values."""
    model._apply(lambda t: torch.empty_like(t, device=device_of(t)) if t.is_meta else t)

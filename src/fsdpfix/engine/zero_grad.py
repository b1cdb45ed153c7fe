"""Noticing `zero_grad()` on a parameter that does not hold the real gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..errors import FsdpFixError


class Watch:
    """For a parameter whose gradient is accumulating without sync. It is given zeros to clear.

    The methods take the parameter, since a load may replace it.
    """

    def __init__(self) -> None:
        self._grad: Any = None
        self._traces: tuple[Any, ...] = ()
        self._marked = self._edited = False

    def _touched(self, param: Tensor) -> bool:
        if param.grad is not self._grad or _traces(self._grad) != self._traces:
            return True
        return self._marked and not watching.is_marked(tensors.local(self._grad))

    def start(self, param: Tensor) -> None:
        """Take `.grad` as it is now. Call it again after each backward pass."""
        if param.grad is None:
            param.grad = torch.zeros_like(param)
            tensors.local(param.grad).neg_()  # clipping leaves a negative zero; clearing does not
        if self._touched(param):
            local = tensors.local(param.grad)
            if local.is_cpu and local.numel() and (first := _first(local)) == 0:
                first.fill_(-0.0)
            self._grad, self._traces = param.grad, _traces(param.grad)
            self._marked = bool(local.numel()) and watching.mark(local)

    def was_cleared(self, param: Tensor, before_step: bool) -> bool:
        """`before_step` refuses any other edit, such as clipping."""
        if param.grad is None:
            return True
        if self._touched(param):
            local = tensors.local(param.grad)
            if param.grad is self._grad and not watching.differ(local, torch.zeros_like(local)):
                return True
            self._edited = True
        if self._edited and before_step:
            raise FsdpFixError(
                "A gradient was clipped or scaled while gradient sync was off, when `.grad` does "
                "not yet hold it. Call zero_grad(), and turn sync on for the last backward pass of "
                "a step, or clip with fsdpfix.clip_grad_norm_."
            )
        return False


def _traces(grad: Any) -> tuple[Any, ...]:
    """`foreach` kernels leave a DTensor's own version as it is. Offloaded gradients are pinned,
    and so cannot be marked, but on the CPU a value can be read without waiting for a device."""
    local = tensors.local(grad)
    value = repr(_first(local).item()) if local.is_cpu and local.numel() else None  # -0.0 == 0.0
    return tensors.version(grad), watching.version(local), value


def _first(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((), ())


def mirror(shard: Tensor, unsharded: Tensor) -> Callable[[Tensor], None] | None:
    """For an unsharded parameter whose shard has a gradient. It is given NaN to clear.

    The result takes what the module then holds, and clears the shard's gradient in the same way.
    """
    if shard.grad is None:
        return None
    value = unsharded.new_full((), torch.nan, dtype=getattr(unsharded, "grad_dtype", None))
    unsharded.grad = value.expand(unsharded.shape)

    def pass_on(unsharded: Tensor) -> None:
        if unsharded.grad is None:
            shard.grad = None
        elif shard.grad is not None and value == 0:
            shard.grad.zero_()

    return pass_on

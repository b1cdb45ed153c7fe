"""Noticing `zero_grad()` on a parameter that does not hold the real gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..errors import FsdpFixError


def watch(param: Tensor) -> Callable[[Tensor, bool], bool]:
    """For a parameter whose gradient is accumulating without sync. It is given zeros to clear.

    The result takes the parameter, which a load may replace, and tells whether they were cleared.
    If it is also told that a step follows, it refuses any other edit, such as clipping.
    """
    if param.grad is None:
        param.grad = torch.zeros_like(param)
        tensors.local(param.grad).neg_()  # clipping leaves a negative zero, and clearing does not
    grad, version = param.grad, tensors.version(param.grad)
    # `foreach` kernels leave a DTensor's version as it is.
    marked = bool(tensors.local(grad).numel()) and watching.mark(tensors.local(grad))

    def was_cleared(param: Tensor, before_step: bool) -> bool:
        if param.grad is not grad:
            return param.grad is None
        local = tensors.local(grad)
        if tensors.version(grad) == version and (not marked or watching.is_marked(local)):
            return False
        if not watching.differ(local, torch.zeros_like(local)):
            return True
        if before_step:
            raise FsdpFixError(
                "A gradient was clipped or scaled while gradient sync was off, when `.grad` does "
                "not yet hold it. Call zero_grad(), and turn sync on for the last backward pass of "
                "a step, or clip with fsdpfix.clip_grad_norm_."
            )
        return False

    return was_cleared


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

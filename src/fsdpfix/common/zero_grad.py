"""Noticing `zero_grad()` on a parameter that does not hold the real gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..compat import tensors


def watch(param: Tensor) -> Callable[[Tensor], bool]:
    """For a shard whose gradient FSDP is accumulating without sync. It is given zeros to clear.

    The result takes the parameter, which a load may replace, and tells whether they were cleared.
    """
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    grad, version = param.grad, tensors.version(param.grad)

    def was_cleared(param: Tensor) -> bool:
        if param.grad is not grad:
            return param.grad is None
        return tensors.version(grad) != version and not tensors.local(grad).any()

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

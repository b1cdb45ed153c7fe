"""Noticing `zero_grad()` on a parameter that does not hold the real gradient.

See Note [The module and the optimizer hold different tensors] in copies.py.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..errors import FsdpFixError

# On a watched gradient whose shard is empty here. Only its version counter can show a write to it,
# so its `.data` must share that counter. `process_changes.py` sees to that for a DTensor.
IS_EMPTY = "_fsdpfix_empty"


class _EmptyGrad(Tensor):
    """The gradient of an empty slice of an FSDP1 shard, whose `.data` shares its counter."""

    data = property(Tensor.detach, cast(Any, Tensor.data).__set__)


class Watch:
    """Watches the `.grad` of a shard while its real gradient accumulates elsewhere, without sync.

    A shard that has no `.grad` is given zeros, so that `zero_grad()` has something to clear. The
    methods take the parameter each time, since loading a state dict may replace it.
    """

    def __init__(self) -> None:
        self._grad: Any = None
        self._traces: tuple[Any, ...] = ()
        self._marked = self._reads = self._edited = False

    def _touched(self, param: Tensor) -> bool:
        """Whether `.grad` was replaced, or may have been written to, since `start`."""
        if param.grad is not self._grad or _traces(self._grad, self._reads) != self._traces:
            return True
        return self._marked and not watching.is_marked(tensors.local(self._grad))

    def start(self, param: Tensor) -> None:
        """Start watching `.grad` as it is now. Call it again after each backward pass."""
        if param.grad is None:
            give_zeros([param])
        if self._touched(param):
            local = tensors.local(param.grad)
            if not local.numel() and type(param.grad) is Tensor:
                param.grad = param.grad.as_subclass(_EmptyGrad)
            elif not local.numel():
                vars(param.grad)[IS_EMPTY] = True
            self._marked = bool(local.numel()) and watching.mark(local)
            self._reads = local.is_cpu and bool(local.numel()) and not self._marked
            if self._reads and (first := _first(local)) == 0:
                first.fill_(-0.0)
            self._grad, self._traces = param.grad, _traces(param.grad, self._reads)

    def was_cleared(self, param: Tensor, before_step: bool) -> bool:
        """Whether `.grad` was set to None or zeroed since `start`.

        Any other edit, such as clipping, has missed the real gradient. With `before_step`, that
        raises.
        """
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


def give_zeros(params: Iterable[Tensor]) -> None:
    """Give a `.grad` to each that has none, in a few kernels for all of them. The zeros are
    negative: clipping keeps the sign, and `zero_()` clears it."""
    made = []
    for param in params:
        if param.grad is None:
            param.grad = torch.empty_like(param)
            made.append(tensors.local(param.grad))
    tensors.fill_negative_zeros(made)


def _traces(grad: Any, reads: bool) -> tuple[Any, ...]:
    """Values that a write to `grad` would change.

    `foreach` kernels move only the version of a DTensor's local tensor, so both versions are taken.
    With `reads`, the first element is too: offloaded gradients are pinned, and so cannot be marked
    copy-on-write, but reading them waits for no device.
    """
    local = tensors.local(grad)
    value = repr(_first(local).item()) if reads else None  # -0.0 == 0.0
    return tensors.version(grad), watching.version(local), value


def _first(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((), ())


def mirror(shard: Tensor, unsharded: Tensor) -> Callable[[Tensor], None] | None:
    """Let `zero_grad()` inside `gathered`, which sees `unsharded`, reach the gradient of `shard`.

    `unsharded` is given a gradient of NaN that takes one element of memory. Return a function to
    call afterwards with the parameter that the module then holds: if that gradient was zeroed or
    set to None, it does the same to the shard's. Return None if the shard has no gradient.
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

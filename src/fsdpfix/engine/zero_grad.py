"""Noticing `zero_grad()` on a parameter that does not hold the real gradient.

See Note [The module and the optimizer hold different tensors] in copies.py.
"""

from collections.abc import Callable, Sequence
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

    def _restart(self, param: Tensor) -> None:
        local = tensors.local(param.grad)
        if not local.numel() and type(param.grad) is Tensor:
            param.grad = param.grad.as_subclass(_EmptyGrad)
        elif not local.numel():
            vars(param.grad)[IS_EMPTY] = True
        self._marked = bool(local.numel()) and watching.mark(local)
        self._reads = local.is_cpu and bool(local.numel()) and not self._marked
        self._grad, self._traces = param.grad, _traces(param.grad, self._reads)

    @classmethod
    def start(cls, watched: Sequence[tuple["Watch", Tensor]]) -> None:
        """Start each watch on its parameter's `.grad` as it is now. Call it again after each
        backward pass, once no reduction is writing to those gradients.

        Every zero in them is made negative. Clipping and reading keep that sign, and only `zero_()`
        clears it. Gradients may share a storage, and so a mark, so all are written to first.
        """
        missing = [param for _, param in watched if param.grad is None]
        for param in missing:
            param.grad = torch.empty_like(param)
        tensors.zero_each([tensors.local(param.grad) for param in missing])
        touched = [(watch, param) for watch, param in watched if cls._touched(watch, param)]
        tensors.make_zeros_negative([tensors.local(param.grad).data for _, param in touched])
        for watch, param in touched:
            cls._restart(watch, param)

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

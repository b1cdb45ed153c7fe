"""One FSDP2 unit, taught to reduce gradients of mixed dtypes. `copies` has its gathering."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp2, tensors
from .param import Slot
from .param_group import Copies, setting


class Group(Copies):
    def __init__(self, module: nn.Module, inner: Any) -> None:
        super().__init__(module, inner)
        self.before_reduce: Callable[[], None] = lambda: None
        inner.post_backward = tensors.eager(self._post_backward)

    @property
    def syncs(self) -> bool:
        """False while the user accumulates gradients without communication."""
        return self.inner.reduce_grads and self.inner.all_reduce_grads

    @property
    def reduces(self) -> bool:
        """Whether the next `reduce` communicates. Hybrid sharding may do half of it."""
        return self.inner.reduce_grads

    @property
    def custom_divisor(self) -> bool:
        return getattr(self.inner, "gradient_divide_factor", None) is not None

    def reduce(self, *, whole: bool = False) -> None:
        """Finish this unit's backward. With `whole`, do all of the reduction or none."""
        batches: dict[Any, list[Slot]] = defaultdict(list)
        for slot in self.slots:
            if slot.has_grad():
                batches[slot.reduce_dtypes].append(slot)
        if not batches:
            self._torch.post_backward(self.inner)
        # torch keeps one buffer for a half-reduced gradient, and so assumes one layout.
        elif not self.reduces or ((whole or len(batches) > 1) and not self.syncs):
            with setting(self.inner, reduce_grads=False):
                self._hand_over()
        else:
            self._reduce_each(batches)

    def _reduce_each(self, batches: dict[Any, list[Slot]]) -> None:
        grads: dict[Slot, Any] = {s: s.take_grad() for batch in batches.values() for s in batch}
        for (stored, wire), batch in batches.items():
            widest = max({grads[slot].dtype for slot in batch}, key=lambda dtype: dtype.itemsize)
            for slot in batch:
                slot.put_grad(self.scale(grads.pop(slot).to(widest), wire or widest))
            vars(self.inner).update(_orig_dtype=stored, _reduce_dtype=wire)
            self._hand_over()

    def _hand_over(self) -> None:
        # torch 2.4 reads gradients only off parameters that it takes to be gathered.
        with ExitStack() as stack:
            for slot in () if self.on_show else self.slots:
                gathered = type(slot.inner.sharded_state).UNSHARDED
                stack.enter_context(setting(slot.inner, sharded_state=gathered))
            self._torch.post_backward(self.inner)

    def scale(self, grad: Tensor, wire: torch.dtype) -> Tensor:
        """Replaced where the backend sums gradients that it was asked to average."""
        return grad

    def _post_backward(self, *unused: Any) -> None:
        self.before_reduce()
        self.reduce()


def group_of(module: nn.Module) -> Group | None:
    """Take over the unit that `fully_shard` has just made of `module`, if it owns anything."""
    groups = fsdp2.groups_of(fsdp2.state_of(module))
    return Group(module, groups[0]) if groups else None

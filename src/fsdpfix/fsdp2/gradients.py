"""Reducing gradients when ranks have used different parameters.

FSDP2 reduces whichever gradients a rank has, laid end to end. If ranks skipped different experts,
one expert's gradient is averaged with another's. Zeros for every missing gradient would cure
that, but AdamW moves a parameter whose gradient is zero and leaves one that has none. So one
all-reduce a step tells which parameters some rank used, and only those end up with a gradient.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import tensors
from ..distributed import host_group, replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from .group import Group
from .param import Slot


class Gradients:
    """The gradient bookkeeping of one model."""

    def __init__(
        self, root: Group | None, others: Sequence[Group], ranks: Ranks, order: Order
    ) -> None:
        self._root, self._others, self._ranks, self._order = root, others, ranks, order
        self._groups = [*others, *([root] if root else [])]
        self._ran: set[Group] = set()  # took part in a pass since they last reduced
        self._used: dict[Slot, bool] = {}  # reduced ahead of the mask; did this rank have one?
        self._unsynced: dict[Slot, tuple[Tensor, int]] = {}
        for group in others:
            group.before_reduce = partial(self._fill, group)
        if _sums_when_asked_to_average(ranks):
            for group in self._groups:
                vars(group)["scale"] = self._predivide

    def ran(self, group: Group) -> None:
        self._ran.add(group)

    def _fill(self, group: Group) -> None:
        """Units other than the root reduce in mid-backward, so they send zeros to be safe."""
        if group not in self._ran or not group.reduces:
            return
        self._ran.remove(group)
        for index, slot in enumerate(group.slots):
            has_grad = slot.has_grad()
            if has_grad or slot.shard.requires_grad:
                self._order.note(index)
                earlier = self._used.get(slot, slot.shard.grad is not None)
                self._used[slot] = earlier or has_grad
                if not has_grad:
                    slot.put_grad(slot.zero_grad())

    def reduce(self, replicated: Sequence[nn.Parameter]) -> list[Slot]:
        """Reduce all that is left. Return the slots whose gradient is only made-up zeros."""
        for group in self._others:
            if group in self._ran and any(slot.shard.requires_grad for slot in group.slots):
                self._fill(group)
                group.reduce()
        root = self._root
        if not (root.syncs if root else all(group.syncs for group in self._others)):
            if root:
                root.reduce(whole=True)
            return []
        slots = root.slots if root else []
        early = [slot for group in self._others for slot in group.slots] if self._used else []
        flags = [slot.has_grad() for slot in slots]
        flags += [param.grad is not None for param in replicated]
        flags += [self._used.get(slot, False) for slot in early]
        used = iter(self._order.check_with(flags))
        for slot, wanted in zip(slots, used, strict=False):
            if wanted and not slot.has_grad():
                slot.put_grad(slot.zero_grad())
        if root:
            root.reduce()
        averaged = [param for param, wanted in zip(replicated, used, strict=False) if wanted]
        if averaged and any(group.custom_divisor for group in self._groups):
            raise FsdpFixError(
                "set_gradient_divide_factor does not reach replicated parameters, and this model "
                "trains some (see plan_sharding). Scale the loss instead."
            )
        replication.average_grads(averaged, self._ranks)
        unused = [
            s for s, wanted in zip(early, used, strict=True) if not wanted and s in self._used
        ]
        self._used.clear()
        self._unsynced.clear()
        return unused

    def mark_unsynced(self) -> None:
        """Leave a zero gradient on each shard whose real one is still unreduced.

        `zero_grad()` cannot see what FSDP2 is accumulating. It does clear this stand-in.
        """
        for group in self._groups:
            for slot in () if group.syncs else group.slots:
                if slot.has_grad():
                    if slot.shard.grad is None:
                        slot.shard.grad = torch.zeros_like(slot.shard)
                    self._unsynced[slot] = (slot.shard.grad, tensors.version(slot.shard.grad))

    def obey_zero_grad(self) -> None:
        for slot, (grad, version) in list(self._unsynced.items()):
            now = slot.shard.grad
            if now is None or (now is grad and tensors.version(now) != version and _is_zero(now)):
                slot.take_grad()
                del self._unsynced[slot]

    def discard(self) -> None:
        """Drop what a failed backward left unreduced."""
        for group in self._groups:
            for slot in group.slots:
                slot.take_grad()
        self._ran.clear()
        self._used.clear()
        self._unsynced.clear()

    def _predivide(self, grad: Tensor, wire: torch.dtype) -> Tensor:
        # In float16 FSDP2 sums and divides by itself.
        return grad if wire == torch.float16 else grad.to(wire) / self._ranks.shard_group.size()


def _is_zero(grad: Tensor) -> bool:
    return not tensors.local(grad).any()


def _sums_when_asked_to_average(ranks: Ranks) -> bool:
    """gloo's reduce-scatter does, with no error, on torch 2.4 to 2.8."""
    group, device = ranks.shard_group, ranks.device
    if group.size() == 1 or not host_group.is_gloo(group, device.type):
        return False
    result = torch.zeros(1, device=device)
    tensors.reduce_scatter(
        result, torch.ones(group.size(), device=device), dist.ReduceOp.AVG, group
    )
    return result.item() > 1.5

"""Reducing gradients when ranks have used different parameters.

FSDP2 reduces whichever gradients a rank has, laid end to end. If ranks skipped different experts,
one expert's gradient is averaged with another's. Zeros for every missing gradient would cure
that, but AdamW moves a parameter whose gradient is zero and leaves one that has none. So one
all-reduce a step, the used-parameter mask, tells which parameters some rank used, and only those
end up with a gradient.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..common import zero_grad
from ..compat import tensors
from ..distributed import host_group, replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from .param import Param
from .param_group import ParamGroup


class Gradients:
    """The gradient bookkeeping of one model."""

    def __init__(
        self, root: ParamGroup | None, groups: Sequence[ParamGroup], ranks: Ranks, order: Order
    ) -> None:
        self._root, self._groups, self._ranks, self._order = root, groups, ranks, order
        self._others = [group for group in groups if group is not root]
        self._ran: set[ParamGroup] = set()  # took part in a pass since they last reduced
        self._used: dict[Param, bool] = {}  # reduced ahead of the mask; did this rank have one?
        self._unsynced: dict[Param, Callable[[Tensor], bool]] = {}
        self._backend_sums = _sums_when_asked_to_average(ranks)

    def note_run(self, group: ParamGroup) -> None:
        self._ran.add(group)

    def fill_missing(self, group: ParamGroup) -> None:
        """Units other than the root reduce before the mask is known, so they send zeros."""
        if group is self._root or group not in self._ran or not group.reduces:
            return
        self._ran.remove(group)
        for index, param in enumerate(group.params):
            has_grad = param.has_grad()
            if has_grad or param.shard.requires_grad:
                self._order.note(index)
                earlier = self._used.get(param, param.shard.grad is not None)
                self._used[param] = earlier or has_grad
                if not has_grad:
                    param.put_zeros()

    def reduce(self, replicated: Sequence[nn.Parameter]) -> list[Param]:
        """Reduce all that is left. Return the parameters whose gradient is only made-up zeros."""
        for group in self._others:
            if group in self._ran and any(param.shard.requires_grad for param in group.params):
                self.fill_missing(group)
                group.reduce()
        root = self._root
        if not (root.syncs if root else all(group.syncs for group in self._others)):
            if root:
                root.reduce(all_or_nothing=True)
            return []
        in_root = root.params if root else []
        early = [param for group in self._others for param in group.params] if self._used else []
        mask = [param.has_grad() for param in in_root]
        mask += [param.grad is not None for param in replicated]
        mask += [self._used.get(param, False) for param in early]
        used = iter(self._order.check_with(mask))
        for param, wanted in zip(in_root, used, strict=False):
            if wanted and not param.has_grad():
                param.put_zeros()
        if root:
            root.reduce()
        averaged = [param for param, wanted in zip(replicated, used, strict=False) if wanted]
        if averaged and any(group.has_divide_factor for group in self._groups):
            raise FsdpFixError(
                "set_gradient_divide_factor does not reach replicated parameters, and this model "
                "trains some (see plan_sharding). Scale the loss instead."
            )
        replication.average_grads(averaged, self._ranks)
        unused = [p for p, on in zip(early, used, strict=True) if not on and p in self._used]
        self._used.clear()
        self._unsynced.clear()
        return unused

    def watch_zero_grad(self) -> None:
        for group in self._groups:
            for param in () if group.syncs else filter(Param.has_grad, group.params):
                self._unsynced[param] = zero_grad.watch(param.shard)

    def obey_zero_grad(self) -> None:
        for param, was_cleared in list(self._unsynced.items()):
            if was_cleared(param.shard):
                param.take_grad()
                del self._unsynced[param]

    def discard(self) -> None:
        """Drop what a failed backward left unreduced."""
        for group in self._groups:
            for param in group.params:
                param.take_grad()
        self._ran.clear()
        self._used.clear()
        self._unsynced.clear()

    def predivide(self, grad: Tensor, reduce_dtype: torch.dtype) -> Tensor:
        if not self._backend_sums or reduce_dtype == torch.float16:  # there FSDP2 divides itself
            return grad
        return grad.to(reduce_dtype) / self._ranks.shard_group.size()


def _sums_when_asked_to_average(ranks: Ranks) -> bool:
    """gloo's reduce-scatter does, with no error, on torch 2.4 to 2.8."""
    group, device = ranks.shard_group, ranks.device
    if group.size() == 1 or not host_group.is_gloo(group, device.type):
        return False
    result, ones = torch.zeros(1, device=device), torch.ones(group.size(), device=device)
    tensors.reduce_scatter(result, ones, dist.ReduceOp.AVG, group)
    return result.item() > 1.5

"""Giving the parameters that the user holds what autograd gives them in one process.

A shard is not in the graph, so its hooks would never run. A replicated parameter is, so its hooks
would see one rank's gradient. So for the length of a backward pass the hooks and the earlier
gradients are set aside, and afterwards the hooks run on the whole, averaged gradient.
"""

import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import autograd, tensors
from ..errors import STEPS_IN_BACKWARD, FsdpFixError


class SetAside:
    """Make one before a backward pass reaches the model. Call `put_back` however it ends."""

    def __init__(
        self, shards: Sequence[Tensor], replicated: Sequence[Tensor], device: torch.device
    ) -> None:
        self._device = device
        hooked = [(at, shard) for at, shard in enumerate(shards) if autograd.has_hooks(shard)]
        params = [*(shard for _, shard in hooked), *filter(autograd.has_hooks, replicated)]
        if any(map(autograd.steps_in_backward, params)):
            raise FsdpFixError(STEPS_IN_BACKWARD)
        self._hooks: dict[Tensor, list[Any]] = {}
        self._post_accumulate: dict[Tensor, list[Any]] = {}
        self._tables: list[tuple[autograd.Hooks, autograd.Hooks]] = []
        for param in params:
            self._hooks[param] = self._take(autograd.grad_hooks(param))
            self._post_accumulate[param] = self._take(autograd.post_accumulate_hooks(param))
        # A shard's hooks need an all-gather, so they run only if every rank has them.
        numbers = [at for at, shard in hooked if self._hooks[shard]]
        self.digest = zlib.crc32(repr(numbers).encode()) if numbers else 0
        self.agreed = True
        self._earlier = {p: p.grad for p in (*(shard for _, shard in hooked), *replicated)}
        for param, grad in self._earlier.items():
            if grad is not None:
                param.grad = None

    def _take(self, table: autograd.Hooks | None) -> list[Any]:
        if not table:
            return []
        taken = {
            k: table.pop(k) for k, hook in list(table.items()) if not autograd.needs_engine(hook)
        }
        self._tables.append((table, taken))
        return list(taken.values())

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def through_hooks(self, param: Tensor, whole: Tensor) -> Tensor:
        """They run on the device, beside the model's buffers, even under offload."""
        for hook in self._hooks.get(param, ()):
            if (result := hook(whole := whole.to(self._device))) is not None:
                whole = result
        return whole.to(param.device)

    def put_back(self, *, reduced: bool) -> None:
        """`reduced` says that each `.grad` is now this pass's average. Otherwise it is dropped."""
        for table, entries in self._tables:
            table.update(entries)
        if reduced and not self._hooks and all(grad is None for grad in self._earlier.values()):
            return  # each `.grad` is right as it is
        new = {p: p.grad for p in self._earlier if reduced and p.grad is not None}
        for param, grad in self._earlier.items():
            param.grad = grad
        for param, hooks in self._hooks.items():
            if hooks and param in new:
                with torch.set_grad_enabled(new[param].requires_grad):
                    new[param] = self._hooked(param, new[param])
        _accumulate(new)
        for param in filter(new.__contains__, self._post_accumulate):
            for hook in self._post_accumulate[param]:
                hook(param)

    def _hooked(self, param: Tensor, grad: Any) -> Tensor:
        if not tensors.is_dtensor(param):
            return self.through_hooks(param, grad)
        if not self.agreed:
            warnings.warn(
                "Only some ranks have hooks on the gradients of sharded parameters, so they are "
                "not run. Register them on every rank, or pass replicate_adapters=True.",
                stacklevel=1,
            )
            return grad
        return tensors.shard_like(self.through_hooks(param, tensors.whole(grad)), grad)


def _accumulate(new: dict[Tensor, Tensor]) -> None:
    targets, others = [], []
    for param, grad in new.items():
        if param.grad is None:
            param.grad = grad
        elif grad.requires_grad or param.grad.requires_grad:  # from `create_graph=True`
            param.grad = param.grad + grad
        elif tensors.is_dtensor(grad):
            param.grad.add_(grad)
        else:
            targets.append(param.grad)
            others.append(grad)
    tensors.add_each(targets, others)

"""Giving the parameters that the user holds what autograd gives them in one process.

A shard is not in the graph, so its hooks would never run. A replicated parameter is, so its hooks
would see one rank's gradient. So for the length of a backward pass the hooks and the earlier
gradients are set aside, and afterwards the hooks run on the full, averaged gradient.
"""

import zlib
from collections.abc import Sequence
from itertools import compress
from operator import and_, not_
from typing import Any

import torch
from torch import Tensor

from ..compat import autograd, tensors, watching
from ..distributed.ranks import Ranks
from ..errors import STEPS_IN_BACKWARD, FsdpFixError


class SetAside:
    """Make one before a backward pass reaches the model. Call `put_back` however it ends.

    `full` are the replicated parameters. A shard's earlier gradient is set aside only if it has a
    hook here, or if `hooks_differ`: then it may have one on another rank.
    """

    def __init__(
        self, shards: Sequence[Tensor], full: Sequence[Tensor], ranks: Ranks, hooks_differ: bool
    ) -> None:
        self._ranks = ranks
        hooked = {at: p for at, p in enumerate((*shards, *full)) if autograd.has_hooks(p)}
        params = list(hooked.values())
        if any(map(autograd.steps_in_backward, params)):
            raise FsdpFixError(STEPS_IN_BACKWARD)
        self._hooks: dict[Tensor, list[Any]] = {}
        self._post_accumulate: dict[Tensor, list[Any]] = {}
        self._tables: list[tuple[autograd.Hooks, autograd.Hooks]] = []
        for param in params:
            self._hooks[param] = self._take(autograd.grad_hooks(param))
            self._post_accumulate[param] = self._take(autograd.post_accumulate_hooks(param))
        numbers = [at for at, param in hooked.items() if self._hooks[param]]
        # Which parameters have hooks, for the ranks to compare.
        self.digest = zlib.crc32(repr(numbers).encode()) if numbers else 0
        self._uneven: list[Tensor] = []  # only some ranks have hooks on them
        self._earlier = {p: p.grad for p in (*(shards if hooks_differ else params), *full)}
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
        return bool(self._hooks or self._uneven)

    def has_hook_on(self, param: Tensor) -> bool:
        return bool(self._hooks.get(param))

    def compare_hooks(self, params: Sequence[Tensor]) -> None:
        """When the ranks' `digest` differs, find which of `params` have hooks on only some."""
        own = list(map(self.has_hook_on, params))
        found = self._ranks.maximum([*own, *map(not_, own)])
        self._uneven = list(compress(params, map(and_, found, found[len(own) :])))

    def through_hooks(self, param: Tensor, full: Tensor) -> Tensor:
        """Run the hooks of `param` on a full gradient. They run on the device even under offload,
        since they may use the model's buffers."""
        for hook in self._hooks.get(param, ()):
            if (result := hook(full := full.to(self._ranks.device))) is not None:
                full = result
        return full.to(param.device)

    def put_back(self, *, reduced: bool) -> None:
        """`reduced` says that each `.grad` is now this pass's average. Otherwise it is dropped."""
        for table, entries in self._tables:
            table.update(entries)
        if reduced and not self.has_hooks and all(grad is None for grad in self._earlier.values()):
            return  # each `.grad` is right as it is
        new = {p: p.grad for p in self._earlier if reduced and p.grad is not None}
        uneven = set(self._uneven)
        for param, grad in self._earlier.items():
            param.grad = grad
        for param, hooks in self._hooks.items():
            if hooks and param in new and param not in uneven:
                with torch.set_grad_enabled(new[param].requires_grad):
                    new[param] = self._hooked(param, new[param])
        _accumulate(new)
        if reduced and uneven:
            self._show_to_uneven_hooks(new)
        for param in filter(new.__contains__, self._post_accumulate):
            for hook in self._post_accumulate[param]:
                hook(param)

    def _hooked(self, param: Tensor, grad: Any) -> Tensor:
        if not tensors.is_dtensor(param):
            return self.through_hooks(param, grad)
        return tensors.shard_like(self.through_hooks(param, tensors.full_tensor(grad)), grad)

    @torch.no_grad()
    def _show_to_uneven_hooks(self, new: dict[Tensor, Tensor]) -> None:
        """A hook that only some ranks have may read a gradient, as `wandb.watch` does on the first
        rank, but must not change it."""
        changes = []
        for param in self._uneven:
            if param.grad is None:
                continue
            grad = new.get(param, param.grad)
            full = tensors.full_tensor(grad) if tensors.is_dtensor(grad) else grad
            if param in new and self._hooks.get(param):
                changes.append(watching.differ(self.through_hooks(param, full.clone()), full))
        if self._ranks.maximum([any(watching.read(changes))])[0]:
            raise FsdpFixError(
                "A hook that only some ranks have changes a parameter's gradient, so the ranks "
                "would train differently. Register it on every rank."
            )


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

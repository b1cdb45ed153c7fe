"""Reducing gradients when ranks have used different parameters.

FSDP2 reduces whichever gradients a rank has, laid end to end. If ranks skipped different experts,
one expert's gradient is averaged with another's. Zeros for every missing gradient would cure
that, but AdamW moves a parameter whose gradient is zero and leaves one that has none. So one
all-reduce a step, the used-parameter mask, tells which parameters some rank used, and only those
end up with a gradient.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import tensors
from ..distributed import cpu_group, drift, replication
from ..distributed.ranks import Ranks
from ..engine import zero_grad
from ..errors import FsdpFixError
from . import params as batched
from .held import SetAside
from .mask import FROZEN, UNUSED, USED, Mask
from .param import Param
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .runtime import Runtime


class Gradients:
    """The gradient bookkeeping of one model."""

    def __init__(self, step: "Runtime") -> None:
        self._step, self._root, self._groups = step, step.root, step.groups
        self._replicated, self._ranks, self._order = step.replicated, step.ranks, step.order
        self._others = [group for group in step.groups if group is not step.root]
        self._ran: set[ParamGroup] = set()  # took part in a pass since they last reduced
        self._halfway: set[ParamGroup] = set()  # reduce-scattered, and not yet all-reduced
        self._used: dict[Param, bool] = {}  # reduced ahead of the mask; did this rank have one?
        self._watched: dict[Any, zero_grad.Watch] = defaultdict(zero_grad.Watch)  # by parameter
        self.predivides = _sums_when_asked_to_average(step.ranks)
        self._mask = Mask(step.order, step.ranks)
        self._drift = drift.Drift() if step.replicated.has_adapters else None
        self.aside: SetAside | None = None  # between `begin` and `end`
        self._hooks_differ = False  # between the ranks, at the last reduction
        self.unsynced = False  # a backward pass has left gradients unreduced
        self.may_be_local = False  # the user may have put this rank's own in a replicated `.grad`

    # Around a backward pass

    def begin(self) -> bool:
        """Return False if that has been done, and not yet ended."""
        if self.aside is not None:
            return False
        self.obey_zero_grad()
        trained = batched.trained(chain.from_iterable(group.active for group in self._groups))
        replicated = [p for p in self._replicated.params if p.requires_grad or p.grad is not None]
        self.aside = SetAside(batched.shards(trained), replicated, self._ranks, self._hooks_differ)
        return True

    def end(self, *, reduced: bool = True) -> None:
        aside, self.aside = self.aside, None
        if aside is not None:
            aside.put_back(reduced=reduced)
            self._watch_zero_grad()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        began, reduced = self.begin(), False
        try:
            yield
            reduced = True
        finally:
            if began:
                self.end(reduced=reduced)

    # Reducing

    def note_run(self, group: ParamGroup) -> None:
        self._ran.add(group)

    def fill_missing(self, group: ParamGroup) -> None:
        """A unit that reduces before the mask is known sends zeros."""
        if group not in self._ran or not group.reduction.communicates:
            return
        self._ran.remove(group)
        if not (batched.trained(group.active) or batched.with_grads(group.active)):
            return
        for index, param in enumerate(group.params):
            has_grad = param.has_grad()
            if has_grad or param.shard.requires_grad:
                self._order.note(index)
                earlier = self._used.get(param, param.shard.grad is not None)
                self._used[param] = earlier or has_grad or group.reduction.zeros_for_unused
                if not has_grad:
                    param.put_zeros()
                if not group.reduction.syncs:
                    self._halfway.add(group)

    @property
    def syncs(self) -> bool:
        if self._step.controls.withholds_adapters:
            return False
        return (
            self._root.reduction.syncs
            if self._root
            else all(group.reduction.syncs for group in self._others)
        )

    def reduce(self) -> list[Param]:
        """Reduce all that is left. Return the parameters whose gradient is only made-up zeros."""
        root, syncs = self._root, self.syncs
        self._replicated.collect()
        self._ran |= {group for group in self._halfway if group.reduction.syncs}
        for group in self._others:
            if group in self._ran and batched.trained(group.active):
                self.fill_missing(group)
                group.reduction.run()
        self.unsynced = not (syncs and all(group.reduction.syncs for group in self._others))
        if root and (root in self._halfway or not root.reduction.syncs):
            self._ran.add(root)
            self.fill_missing(root)
        if not syncs:
            if root:
                root.reduction.run(withheld=root.reduction.syncs)
            return []
        return self._reduce_used()

    def _reduce_used(self) -> list[Param]:
        root, replicated, pending = self._root, self._replicated.params, self._replicated.pending
        in_root = root.params if root and root not in self._halfway else ()
        groups = [*self._others, *self._halfway.intersection([root])] if self._used else []
        early = [param for group in groups for param in group.params]
        every = self._if_trainable == USED
        digest = self.aside.digest if self.aside else 0
        head = [digest, -digest]
        head += self._drift.bounds(replicated, self._mask.trained_replicated) if self._drift else ()
        head += [self._used.get(param, False) for param in early]
        here = self._usage_in_root(root.active if root and in_root else [])
        usage = (lambda params: list(map(here.get, params, repeat(FROZEN)))), self._usage_replicated
        head, (sharded, whole) = self._mask.exchange(head, (in_root, replicated), usage)
        used = iter(head)
        self._hooks_differ = bool(next(used) + next(used))
        if self._hooks_differ and self.aside:
            shards = batched.shards(chain.from_iterable(group.params for group in self._groups))
            self.aside.compare_hooks([*shards, *replicated])
        if self._drift:
            drift.check(*islice(used, 4))
        if in_root:
            self._step.residency.update({*sharded[UNUSED], *sharded[USED]})
        for param in sharded[USED]:
            if param.resident and root:  # another rank has unfrozen it
                root.make_all_active()
            if here.get(param) != USED or (every and not param.has_grad()):
                param.put_zeros()
        if root:
            root.reduction.run()
        averaged = whole[USED]
        by_id = dict(zip(map(id, pending), pending.values(), strict=True))  # a tensor hashes slowly
        grads = list(map(by_id.get, map(id, averaged)))
        self._step.agreement.before_averaging(averaged, grads)
        for each, own, mean in zip(averaged, grads, self.average(averaged, grads), strict=True):
            each.grad = mean if own is None or own.grad_fn is None else _with_graph(mean, own)
        unused = [p for p, on in zip(early, used, strict=True) if not on and p in self._used]
        self._used.clear()
        self._halfway = {group for group in self._halfway if not group.reduction.syncs}
        self._watched.clear()
        pending.clear()
        self.may_be_local = False
        return unused

    @property
    def _if_trainable(self) -> int:
        return USED if any(group.reduction.zeros_for_unused for group in self._groups) else UNUSED

    def _usage_in_root(self, params: Sequence[Param]) -> dict[Param, int]:
        usage = dict.fromkeys(self._step.residency.cannot_idle(), UNUSED)
        usage |= dict.fromkeys(batched.trained(params), self._if_trainable)
        return usage | dict.fromkeys(batched.with_grads(params), USED)

    def _usage_replicated(self, params: Sequence[Tensor]) -> list[int]:
        used, trainable = set(map(id, self._replicated.pending)), self._if_trainable
        return [USED if id(p) in used else trainable if p.requires_grad else FROZEN for p in params]

    def average(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Whole gradients, averaged as the user has set each parameter's unit to."""
        batches: dict[Any, list[int]] = defaultdict(list)
        for at, key in enumerate(self._step.controls.factors_and_hooks(params)):
            batches[key].append(at)
        dtype = getattr(self._replicated.policy, "reduce_dtype", None)
        means: dict[int, Tensor] = {}
        for (factor, hook), batch in batches.items():
            own = [params[at] for at in batch], [grads[at] for at in batch]
            found = replication.average(*own, self._ranks, dtype=dtype, factor=factor, hook=hook)
            means.update(zip(batch, found, strict=True))
        return [means[at] for at in range(len(params))]

    # Gradients that are not yet in `.grad`

    def copy_unreduced(self) -> None:
        """They may be outputs of CUDA graphs, which the next pass overwrites."""
        params = batched.with_grads(chain.from_iterable(group.active for group in self._groups))
        pending = self._replicated.pending
        copies = iter(tensors.clone_each([*(p.take_grad() for p in params), *pending.values()]))
        for param in params:
            param.put_grad(next(copies))
        pending.update(zip(list(pending), copies, strict=True))

    def _watch_zero_grad(self) -> None:
        for group in self._groups if self.unsynced else ():
            for param in group.params:
                if param.has_grad() or (group in self._halfway and param in self._used):
                    self._watched[param].start(param.shard)
        for replicated in self._replicated.pending:
            self._watched[replicated].start(replicated)

    def obey_zero_grad(self, *, before_step: bool = False) -> None:
        if self.aside is not None:
            return  # it is we who have taken them
        held = {key: key.shard if isinstance(key, Param) else key for key in self._watched}
        cleared = {key for key in held if self._watched[key].was_cleared(held[key], before_step)}
        for group in list(self._halfway):
            if (watched := [p for p in group.params if p in held]) and cleared.issuperset(watched):
                self._forget_halfway(group)
            elif cleared.intersection(watched):
                raise FsdpFixError(
                    "zero_grad() cleared only some of the gradients that wait in one buffer under "
                    "set_requires_all_reduce(False). Clear them all, or use "
                    "set_requires_gradient_sync(False)."
                )
        for key in cleared:
            key.take_grad() if isinstance(key, Param) else self._replicated.pending.pop(key, None)
            del self._watched[key]

    def _forget_halfway(self, group: ParamGroup) -> None:
        self._halfway.remove(group)
        group.reduction.take_partial()
        for param in group.params:
            self._used.pop(param, None)

    @contextmanager
    def kept_through_reset(self) -> Iterator[None]:
        """After a failed backward pass, which then counts as one without sync. Inside, torch may
        drop what it holds."""
        params = batched.with_grads(chain.from_iterable(group.params for group in self._groups))
        grads: dict[Param, Any] = {param: param.take_grad() for param in params}
        partial = {group: group.reduction.take_partial() for group in self._halfway}
        if self.aside is not None:
            self._replicated.collect()
        yield
        for param, grad in grads.items():
            param.put_grad(grad)
        for group, grad in partial.items():
            group.reduction.put_partial(grad)
        waiting = set(chain.from_iterable(group.params for group in partial))
        self._used = {param: used for param, used in self._used.items() if param in waiting}
        self.unsynced = True
        self.end(reduced=not self._hooks_differ)  # hooks on a shard need all ranks

    def discard(self) -> None:
        """Drop all that is unreduced."""
        for group in self._groups:
            for param in group.params:
                param.take_grad()
        if self.aside is not None:
            self._replicated.collect()
        for each in self._ran, self._halfway, self._used, self._watched, self._replicated.pending:
            each.clear()
        self.unsynced = False
        self.end(reduced=False)


@torch.enable_grad()
def _with_graph(mean: Tensor, own: Tensor) -> Tensor:
    """After `backward(create_graph=True)`. A pass through it is averaged in its turn."""
    return mean + (own - own.detach()).to(mean)


def _sums_when_asked_to_average(ranks: Ranks) -> bool:
    """gloo's reduce-scatter does, with no error, on torch 2.4 to 2.8."""
    group, device = ranks.shard_group, ranks.device
    if group.size() == 1 or not cpu_group.is_gloo(group, device.type):
        return False
    result, ones = torch.zeros(1, device=device), torch.ones(group.size(), device=device)
    tensors.reduce_scatter(result, ones, dist.ReduceOp.AVG, group)
    return result.item() > 1.5

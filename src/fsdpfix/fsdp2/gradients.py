"""Reducing gradients when ranks have used different parameters.

FSDP2 reduces whichever gradients a rank has, laid end to end. If ranks skipped different experts,
one expert's gradient is averaged with another's. Zeros for every missing gradient would cure
that, but AdamW moves a parameter whose gradient is zero and leaves one that has none. So one
all-reduce a step, the used-parameter mask, tells which parameters some rank used, and only those
end up with a gradient.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import tensors
from ..distributed import cpu_group, replication
from ..distributed.ranks import Ranks
from ..engine import zero_grad
from ..errors import FsdpFixError
from . import batched, drift
from .group import ParamGroup
from .mask import FROZEN, UNUSED, USED, ByUsage, Mask
from .model_parallel.agreement import Agreement
from .model_parallel.mesh_info import MeshInfo
from .param import Param
from .reduction import Reduction, ReductionSettings
from .residency import Residency
from .set_aside import SetAside
from .units import Units


class Gradients:
    """The gradient bookkeeping of one model."""

    def __init__(
        self,
        units: Units,
        mesh_info: MeshInfo,
        settings: ReductionSettings,
        residency: Residency,
        agreement: Agreement,
    ) -> None:
        self._root, self._groups, self._blocks = units.root, units.groups, units.blocks
        self._others = [group for group in units.groups if group is not units.root]
        self._replicated, self._ranks, self._order = units.replicated, units.ranks, units.order
        self._settings, self._residency, self._agreement = settings, residency, agreement
        predivides = _sums_when_asked_to_average(units.ranks)
        self._reductions: dict[ParamGroup, Reduction] = {}
        for group in units.groups:
            scale = mesh_info.scale(mesh_info.split(group.params[0].shard))
            self._reductions[group] = Reduction(group, settings, scale, predivides)
        self._ran: set[ParamGroup] = set()  # took part in a pass since they last reduced
        self._halfway: set[ParamGroup] = set()  # reduce-scattered, and not yet all-reduced
        # For each parameter that was reduced before the mask was known: had this rank used it?
        self._used: dict[Param, bool] = {}
        self._watched: dict[Any, zero_grad.Watch] = defaultdict(zero_grad.Watch)  # by parameter
        self._mask = Mask(units.order, units.ranks)
        self._drift = drift.Drift() if units.replicated.has_adapters else None
        self.aside: SetAside | None = None  # between `begin` and `end`
        self._hooks_differ = False  # the ranks had different gradient hooks at the last reduction
        self.unsynced = False  # a backward pass has left gradients unreduced
        # `autograd.grad` has returned this rank's own gradients, which the user may put in `.grad`.
        self.may_be_local = False

    # Around a backward pass

    def begin(self) -> bool:
        """Set the user's gradients and hooks aside. Return False if they already are."""
        if self.aside is not None:
            return False
        self.obey_zero_grad()
        trained = batched.trained(chain.from_iterable(group.active for group in self._groups))
        replicated = [p for p in self._replicated.params if p.requires_grad or p.grad is not None]
        self.aside = SetAside(batched.shards(trained), replicated, self._ranks, self._hooks_differ)
        return True

    def end(self, *, reduced: bool = True) -> None:
        """Give them back, with the new gradients added if those were `reduced`."""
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

    def finish_unit(self, group: ParamGroup) -> None:
        """Backward has left `group`. Reduce its gradients, unless more may come."""
        # In a double backward, gradients also come from the nodes that the first pass made.
        later = group.holds.double_backward or group is self._root
        if not later:
            self._fill_missing(group)
        self._reductions[group].run(withheld=later)

    def _fill_missing(self, group: ParamGroup) -> None:
        """A unit that reduces before the mask is known sends zeros for each missing gradient."""
        if group not in self._ran or not self._reductions[group].communicates:
            return
        self._ran.remove(group)
        if not (batched.trained(group.active) or batched.with_grads(group.active)):
            return
        for index, param in enumerate(group.params):
            has_grad = param.has_grad()
            if has_grad or param.shard.requires_grad:
                self._order.note(index)
                earlier = self._used.get(param, param.shard.grad is not None)
                self._used[param] = earlier or has_grad or self._reductions[group].zeros_for_unused
                if not has_grad:
                    param.put_zeros()
                if not self._reductions[group].syncs:
                    self._halfway.add(group)

    @contextmanager
    def sync_set_to(self, syncs: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for reduction in self._reductions.values():
                stack.enter_context(reduction.sync_set_to(syncs))
            yield

    @property
    def syncs(self) -> bool:
        """Whether the root's gradients, and the replicated ones, are to be reduced now."""
        reductions, blocks = self._reductions, self._blocks
        # A user who turns sync off block by block means the blocks' adapters too.
        is_off = blocks and not any(reductions[block].communicates for block in blocks)
        if is_off and self._settings.trains_only_inside_blocks():
            return False
        return all(reductions[g].syncs for g in ([self._root] if self._root else self._others))

    def reduce(self) -> list[Param]:
        """Reduce all that is left. Return the parameters whose gradient is only made-up zeros."""
        root, syncs = self._root, self.syncs
        self._replicated.collect()
        self._ran |= {group for group in self._halfway if self._reductions[group].syncs}
        for group in self._others:
            if group in self._ran and batched.trained(group.active):
                self._fill_missing(group)
                self._reductions[group].run()
        self.unsynced = not (syncs and all(self._reductions[group].syncs for group in self._others))
        if root and (root in self._halfway or not self._reductions[root].syncs):
            self._ran.add(root)
            self._fill_missing(root)
        if not syncs:
            if root:
                self._reductions[root].run(withheld=self._reductions[root].syncs)
            return []
        return self._reduce_used()

    def _reduce_used(self) -> list[Param]:
        """Exchange the mask, and reduce the root's and the replicated gradients by it."""
        root = self._root
        groups = [*self._others, *self._halfway.intersection([root])] if self._used else []
        early = [param for group in groups for param in group.params]  # already reduced
        in_root = root.params if root and root not in self._halfway else ()
        here = self._usage_in_root(root.active if root and in_root else [])
        was_used, sharded, replicated = self._exchange_mask(early, in_root, here)
        if in_root:
            self._residency.update_idle(busy={*sharded[UNUSED], *sharded[USED]})
        zeros_for_all = self._if_trainable == USED
        for param in sharded[USED]:
            if param.resident and root:  # another rank has unfrozen it
                root.make_all_active()
            if here.get(param) != USED or (zeros_for_all and not param.has_grad()):
                param.put_zeros()
        if root:
            self._reductions[root].run()
        self._average_replicated(replicated[USED])
        unused = [p for p, on in zip(early, was_used, strict=True) if not on and p in self._used]
        self._used.clear()
        self._halfway = {group for group in self._halfway if not self._reductions[group].syncs}
        self._watched.clear()
        self.may_be_local = False
        return unused

    def _exchange_mask(
        self, early: Sequence[Param], in_root: Sequence[Param], here: dict[Param, int]
    ) -> tuple[Iterator[int], ByUsage, ByUsage]:
        """Return whether any rank used each of `early`; and `in_root` and the replicated parameters
        by usage. The same all-reduce compares the ranks' gradient hooks and replicated values."""
        replicated = self._replicated.params
        digest = self.aside.digest if self.aside else 0
        extra = [digest, -digest]  # the two maxima cancel only if all ranks have one digest
        extra += (
            self._drift.bounds(replicated, self._mask.trained_replicated) if self._drift else ()
        )
        extra += [self._used.get(param, False) for param in early]
        usage = (lambda params: list(map(here.get, params, repeat(FROZEN)))), self._usage_replicated
        extra, (sharded, unsharded) = self._mask.exchange(extra, (in_root, replicated), usage)
        maxima = iter(extra)
        self._hooks_differ = bool(next(maxima) + next(maxima))
        if self._hooks_differ and self.aside:
            shards = batched.shards(chain.from_iterable(group.params for group in self._groups))
            self.aside.compare_hooks([*shards, *replicated])
        if self._drift:
            drift.check(*islice(maxima, 4))
        return maxima, sharded, unsharded

    def _average_replicated(self, used: Sequence[Tensor]) -> None:
        pending = self._replicated.pending
        by_id = dict(zip(map(id, pending), pending.values(), strict=True))  # a tensor hashes slowly
        grads = list(map(by_id.get, map(id, used)))
        self._agreement.before_averaging(used, grads, self.aside)
        for param, own, mean in zip(used, grads, self.average(used, grads), strict=True):
            param.grad = mean if own is None or own.grad_fn is None else _with_graph(mean, own)
        pending.clear()

    @property
    def _if_trainable(self) -> int:
        """The usage of a trainable parameter that has no gradient."""
        return (
            USED
            if any(self._reductions[group].zeros_for_unused for group in self._groups)
            else UNUSED
        )

    def _usage_in_root(self, params: Sequence[Param]) -> dict[Param, int]:
        usage = dict.fromkeys(self._residency.cannot_idle(), UNUSED)
        usage |= dict.fromkeys(batched.trained(params), self._if_trainable)
        return usage | dict.fromkeys(batched.with_grads(params), USED)

    def _usage_replicated(self, params: Sequence[Tensor]) -> list[int]:
        used, trainable = set(map(id, self._replicated.pending)), self._if_trainable
        return [USED if id(p) in used else trainable if p.requires_grad else FROZEN for p in params]

    def average(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Average full gradients over the ranks, as the user has set each parameter's unit to."""
        batches: dict[Any, list[int]] = defaultdict(list)
        for at, key in enumerate(self._settings.factors_and_hooks(params)):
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
        """Unreduced gradients may be outputs of CUDA graphs, which the next pass overwrites."""
        params = batched.with_grads(chain.from_iterable(group.active for group in self._groups))
        pending = self._replicated.pending
        copies = iter(tensors.clone_each([*(p.take_grad() for p in params), *pending.values()]))
        for param in params:
            param.put_grad(next(copies))
        pending.update(zip(list(pending), copies, strict=True))

    def _watch_zero_grad(self) -> None:
        held: dict[Any, Tensor] = {param: param for param in self._replicated.pending}
        for group in self._groups if self.unsynced else ():
            for param in group.params:
                if param.has_grad() or (group in self._halfway and param in self._used):
                    held[param] = param.shard
                elif self._watched:  # a pass that then failed may have reduced this unit
                    self._watched.pop(param, None)
        zero_grad.Watch.start([(self._watched[key], tensor) for key, tensor in held.items()])

    def obey_zero_grad(self, *, before_step: bool = False) -> None:
        """Drop the unreduced gradient of each parameter whose `.grad` the user has cleared."""
        if self.aside is not None:
            return  # `begin` has cleared them, and not the user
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
        group.take_partial_grad()
        for param in group.params:
            self._used.pop(param, None)

    @contextmanager
    def kept_through_reset(self) -> Iterator[None]:
        """Hold the unreduced gradients while torch's state is reset after a failed backward pass.
        That pass then counts as one without sync."""
        params = batched.with_grads(chain.from_iterable(group.params for group in self._groups))
        grads: dict[Param, Any] = {param: param.take_grad() for param in params}
        partial = {group: group.take_partial_grad() for group in self._halfway}
        if self.aside is not None:
            self._replicated.collect()
        yield
        for param, grad in grads.items():
            param.put_grad(grad)
        for group, grad in partial.items():
            group.put_partial_grad(grad)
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
    """The mean, with the graph of this rank's gradient from `backward(create_graph=True)`."""
    return mean + (own - own.detach()).to(mean)


def _sums_when_asked_to_average(ranks: Ranks) -> bool:
    """Whether reduce-scatter ignores `AVG`, as gloo's does with no error on torch 2.4 to 2.8."""
    group, device = ranks.shard_group, ranks.device
    if group.size() == 1 or not cpu_group.is_gloo(group, device.type):
        return False
    result, ones = torch.zeros(1, device=device), torch.ones(group.size(), device=device)
    tensors.reduce_scatter(result, ones, dist.ReduceOp.AVG, group)
    return result.item() > 1.5

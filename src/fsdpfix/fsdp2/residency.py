"""Keeping frozen weights unsharded from step to step: the base within a budget, and idle adapters.

An adapter is idle once a step has ended in which no rank trained it or edited it. Every pass has
all the adapters unsharded anyway, so keeping those adds nothing to a step's peak.
"""

from collections.abc import Callable
from itertools import compress, filterfalse
from typing import TYPE_CHECKING

from ..compat import watching
from ..planning.sizes import RESIDENT_ORDER, within_budget
from . import params as batched
from .param import Param
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .runtime import Runtime


class Residency:
    """All-gathers the resident parameters, and a unit's again if any rank changed a shard."""

    def __init__(self, step: "Runtime", budget: float) -> None:
        self._root, self._blocks, self._budget = step.root, step.by_kind["block"], budget
        self._ranks, self._filled = step.ranks.shards(), not budget
        self._step, self._groups, self._order = step, step.groups, step.order
        by_kind = step.by_kind | {"root": [step.root] if step.root else []}
        self._frozen = {
            group: [p for p in group.params if not (p.shard.requires_grad or p.is_adapter)]
            for kind in (RESIDENT_ORDER if budget else ())
            for group in by_kind[kind]
        }
        self._base = False  # whether any of `_frozen` fits
        self._idle: list[Param] = []
        self._watches: dict[Param, Callable[[], watching.Answer]] = {}  # on other frozen adapters
        self._unedited: set[Param] = set()  # of those, from the pass before to this one

    def refresh(self, *, gathers_root: bool) -> None:
        """Call it after `reset_sharded_params`. The root's other parameters may end up cached."""
        if self._filled and not (self._base or self._idle):
            return
        resident = [param for group in self._groups for param in group.active if param.resident]
        edited = watching.read([not param.cached or param.edited() for param in resident])
        for param in compress(resident, edited):
            param.free()
        if not self._filled or self._any_rank(any(edited), gathers_root):
            self._order.require_same_model()
            self._fill()
            for param in self._root.not_resident() if self._root and gathers_root else ():
                param.cached = False  # what `_any_rank` all-gathered may hold a flag
        elif not resident:
            return
        # A reference pass freezes adapters for a moment, and backward may still reach them.
        for group in () if self._step.awaits_backward else self._groups:
            group.set_frozen_apart()

    def _fill(self) -> None:
        self._filled = True
        for group in self._groups:
            group.make_all_active()
        sizes = [sum(param.unsharded_bytes for param in each) for each in self._frozen.values()]
        chosen = within_budget(sizes, self._budget)
        for params, resident in zip(self._frozen.values(), chosen, strict=True):
            for param in params:
                if param.resident != resident:
                    param.resident = resident
                    param.free()
        self._base = any(compress(self._frozen.values(), chosen))
        stale = [any(p.resident and not p.cached for p in each) for each in self._frozen.values()]
        anywhere = self._ranks.maximum([*stale, *(not param.cached for param in self._idle)])
        for group, params in compress(self._frozen.items(), anywhere):
            group.cache(params)
        for param in (edited := list(compress(self._idle, anywhere[len(stale) :]))):
            self._watches[param] = lambda: True  # it may be an EMA, which every step edits
            param.cached = False
        self._wake(edited)

    def _any_rank(self, flag: bool, gathers_root: bool) -> bool:
        root, ranks = self._root, self._ranks
        on_host = ranks.size == 1 or ranks.cpu_groups or ranks.is_model_parallel
        others = root.not_resident() if root and gathers_root and not on_host else []
        if root is None or not any(param.can_carry_flag for param in others):
            return bool(self._ranks.maximum([flag])[0])
        self._order.before_all_gather(root)
        raised = root.cache_with_flag(others, flag)  # the step needs this all-gather anyway
        return flag if self._ranks.simulated else bool(raised)

    def forget(self, gone: set[Param]) -> None:
        for params in self._idle, *self._frozen.values():
            params[:] = filterfalse(gone.__contains__, params)

    def whole_blocks(self) -> set[ParamGroup]:
        """The blocks that leave FSDP2 nothing to all-gather or reduce."""
        blocks = self._blocks if self._base else ()
        return {g for g in blocks if not (g.not_resident() or batched.trained(g.active))}

    # Idle adapters

    def watch_frozen_adapters(self) -> None:
        """Call it when a pass that builds a graph has unsharded the root."""
        root, before = self._root, self._watches
        if root is None or (root.offloaded and not self._budget):
            return
        frozen = [param for param in batched.frozen(root.not_resident()) if param.is_adapter]
        edited = watching.read([param in before and before[param]() for param in frozen])
        # Without a mark, each step would read the shard, and so wait for the device.
        self._watches = {p: p.new_watch() for p in frozen if self._budget or p.mark_shard()}
        self._unedited = set(self._watches).difference(compress(frozen, edited))

    def cannot_idle(self) -> set[Param]:
        """The adapters that are not idle, and cannot be kept as they are now."""
        awake = {p for p in self._root.not_resident() if p.is_adapter} if self._root else set()
        found = list(awake & self._unedited) if self._root and self._root.is_unsharded else []
        edited = watching.read([self._watches[param]() for param in found])
        return awake.difference(found).union(compress(found, edited))

    def update(self, busy: set[Param]) -> None:
        """`busy` are those that some rank trains, or has named in `cannot_idle`."""
        self._wake([param for param in busy if param.resident and param.is_adapter])
        for param in self._root.not_resident() if self._root and self._unedited else ():
            if param.is_adapter and param not in busy:
                param.resident, param.edited = True, self._watches.pop(param)
                self._unedited.remove(param)
                self._idle.append(param)

    def _wake(self, params: list[Param]) -> None:
        for param in params:
            param.resident = False
        if params and self._root:
            self._root.make_all_active()
            self._idle = [param for param in self._idle if param.resident]

"""Keeping frozen weights unsharded from step to step: the base within a budget, and idle adapters.

An adapter is idle once a step has ended in which no rank trained it or edited it. Every pass has
all the adapters unsharded anyway, so keeping those adds nothing to a step's peak.

A resident parameter's shard is watched. If any rank has written to it, all ranks all-gather it
again. Finding that out costs one small all-reduce on the CPU for each forward pass.
"""

from collections.abc import Callable
from itertools import compress

from ..compat import watching
from ..planning.sizes import RESIDENT_ORDER, within_budget
from . import batched
from .param import Param
from .phases import PassState
from .units import Units


class Residency:
    """`budget` is how many bytes of the base each rank may keep unsharded."""

    def __init__(self, units: Units, state: PassState, budget: float) -> None:
        self._units, self._root, self._state = units, units.root, state
        self._ranks, self._budget = units.ranks.shards(), budget
        kinds = RESIDENT_ORDER if budget else ()
        self._in_budget_order = [group for kind in kinds for group in units.by_kind[kind]]
        for group in self._in_budget_order:
            for param in group.params:
                param.is_frozen_base = not (param.shard.requires_grad or param.is_adapter)
        self._is_filled = not budget  # whether the budget has been given out
        # For each frozen adapter that is not idle yet: was its shard edited since the last pass?
        self._watches: dict[Param, Callable[[], watching.Answer]] = {}
        self._unedited: set[Param] = set()  # those that were not, from the pass before to this one

    def refresh(self) -> None:
        """Before a pass, after `reset_sharded_params`: all-gather what is resident and stale."""
        groups = self._units.groups
        resident = [param for group in groups for param in group.active_resident()]
        if self._is_filled and not (resident or any(group.has_inactive for group in groups)):
            return
        edited = watching.read([not param.cached or param.edited() for param in resident])
        for param in compress(resident, edited):
            param.free()
        if not self._is_filled or self._ranks.maximum([any(edited)])[0]:
            self._units.order.require_same_model()
            self._fill()
        elif not resident:
            return
        # A reference pass freezes adapters for a moment, and backward may still reach them.
        for group in () if self._state.awaits_backward else groups:
            group.set_frozen_apart()

    def _fill(self) -> None:
        """Give out the budget, and all-gather each unit that is stale on any rank."""
        self._is_filled = True
        for group in self._units.groups:
            group.make_all_active()
        base = {g: [p for p in g.params if p.is_frozen_base] for g in self._in_budget_order}
        sizes = [sum(param.unsharded_bytes for param in params) for params in base.values()]
        for params, fits in zip(base.values(), within_budget(sizes, self._budget), strict=True):
            for param in params:
                if param.resident != fits:
                    param.resident = fits
                    param.free()
        idle = [p for p in self._root.params if p.resident and p.is_adapter] if self._root else []
        stale = [any(p.resident and not p.cached for p in params) for params in base.values()]
        on_any_rank = self._ranks.maximum([*stale, *(not param.cached for param in idle)])
        for group, params in compress(base.items(), on_any_rank):
            group.cache(params)
        for param in (edited := list(compress(idle, on_any_rank[len(stale) :]))):
            self._watches[param] = lambda: True  # it may be an EMA, which every step edits
            param.cached = False
        self._wake(edited)

    def hold_resident_blocks(self) -> None:
        """Mark the blocks that leave FSDP2 nothing to all-gather or reduce."""
        for block in self._units.blocks if self._budget else ():
            block.holds.resident = not (block.not_resident() or batched.trained(block.active))

    # Idle adapters

    def watch_frozen_adapters(self) -> None:
        """Call it when a pass that builds a graph has unsharded the root."""
        root, before = self._root, self._watches
        if root is None or (root.offloaded and not self._budget):
            return
        frozen = [param for param in batched.frozen(root.not_resident()) if param.is_adapter]
        edited = watching.read([param in before and before[param]() for param in frozen])
        # A shard that cannot be marked would be read at each step, which waits for the device.
        self._watches = {p: p.new_watch() for p in frozen if self._budget or p.mark_shard()}
        self._unedited = set(self._watches).difference(compress(frozen, edited))

    def cannot_idle(self) -> set[Param]:
        """The adapters that are not idle yet, and that this rank could not keep as they are."""
        if self._root is None:
            return set()
        awake = {param for param in self._root.not_resident() if param.is_adapter}
        candidates = list(awake & self._unedited) if self._root.is_unsharded else []
        edited = watching.read([self._watches[param]() for param in candidates])
        return awake.difference(candidates).union(compress(candidates, edited))

    def update_idle(self, busy: set[Param]) -> None:
        """`busy` are the parameters that some rank trains, or has named in `cannot_idle`."""
        self._wake([param for param in busy if param.resident and param.is_adapter])
        for param in self._root.not_resident() if self._root and self._unedited else ():
            if param.is_adapter and param not in busy:
                param.resident, param.edited = True, self._watches.pop(param)
                self._unedited.remove(param)

    def _wake(self, idle: list[Param]) -> None:
        for param in idle:
            param.resident = False
        if idle and self._root:
            self._root.make_all_active()

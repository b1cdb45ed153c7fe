"""Keeping frozen weights unsharded from step to step: the base within a budget, and idle adapters.

An adapter is idle once a step has ended in which no rank trained it or edited it. Every pass has
all the adapters unsharded anyway, so keeping those adds nothing to a step's peak.

A resident parameter's shard is watched. If any rank has written to it, all ranks all-gather it
again. Finding that out costs one small all-reduce on the CPU for each forward pass.
"""

from collections.abc import Callable
from itertools import compress

from ..compat import memory, watching
from ..planning.sizes import RESIDENT_ORDER, within_budget
from . import batched
from .param import Param
from .phases import PassState, Phase
from .spare_memory import NONE_ON_DEVICE, AutoBudget
from .spot_check import SpotCheck, missed_edit
from .units import Units

_MISSED = 2  # sent in place of 1, for an edit that a pass has already missed


class Residency:
    """`budget` is how many bytes of the base each rank may keep unsharded. If it is None, `auto`
    finds one for each pass. `has_pools` says that the model uses CUDA graphs."""

    def __init__(
        self, units: Units, state: PassState, budget: float | None, has_pools: bool
    ) -> None:
        self._units, self._root, self._state = units, units.root, state
        self._ranks, self._budget = units.ranks.shards(), budget or 0
        self.auto: AutoBudget | None = None
        if budget is None:
            self.auto = AutoBudget(units.ranks, self._kept, self._release, has_pools)
        # For each unit in the budget's order: the bytes of its frozen base weights; and one of
        # those weights, whose `cached` tells whether the unit is in memory. That is None for a unit
        # that is not resident.
        self._sizes: list[int] = []
        self._samples: list[Param | None] = []
        kinds = RESIDENT_ORDER if budget != 0 else ()
        self._in_budget_order = [group for kind in kinds for group in units.by_kind[kind]]
        for group in self._in_budget_order:
            for param in group.params:
                param.is_frozen_base = not (param.shard.requires_grad or param.is_adapter)
        self._is_filled = budget == 0  # whether the budget has been given out
        # For each frozen adapter that is not idle yet: was its shard edited since the last pass?
        self._watches: dict[Param, Callable[[], watching.Answer]] = {}
        self._unedited: set[Param] = set()  # those that were not, from the pass before to this one
        self._spot_check = SpotCheck(units.groups)

    def refresh(self, budget: int | None = None) -> None:
        """Before a pass, after `reset_sharded_params`: all-gather what is resident and stale.

        `budget` is this rank's new one, from `auto`. All ranks use the smallest of theirs.
        """
        groups = self._units.groups
        resident = [param for group in groups for param in group.active_resident()]
        has_any = resident or any(group.has_inactive for group in groups)
        if self._is_filled and not has_any and budget is None:
            return
        edited = watching.read([not param.cached or param.edited() for param in resident])
        for param in compress(resident, edited):
            param.free()
        is_stale = not self._ranks.simulated and self._spot_check.finds_stale()
        if self._agree_to_fill(_MISSED if is_stale else any(edited), budget):
            self._units.order.require_same_model()
            self._fill()
        elif not resident:
            return
        # A reference pass freezes adapters for a moment, and backward may still reach them.
        for group in () if self._state.awaits_backward else groups:
            group.set_frozen_apart()

    def _agree_to_fill(self, edited: int, budget: int | None) -> bool:
        """Whether `_fill` must run: for the first time, for an edit on any rank, or because the
        ranks' smallest budget chooses other units."""
        if not self._is_filled and budget is None:
            return True
        on_any_rank, *least = self._ranks.maximum([edited, *([] if budget is None else [-budget])])
        if on_any_rank == _MISSED:
            raise missed_edit()
        if self.auto and least == [-NONE_ON_DEVICE]:
            self.auto.release_others()
        if least and not any(group.holds.double_backward for group in self._units.groups):
            self._budget = max(0, -least[0])
            if within_budget(self._sizes, self._budget) != list(map(bool, self._samples)):
                # Otherwise the allocator may put a weight in memory that the logits need again.
                memory.empty_cache(self._ranks.device)
                return True
        return bool(on_any_rank) or not self._is_filled

    def _fill(self) -> None:
        """Give out the budget, and all-gather each unit that is stale on any rank."""
        self._is_filled = True
        for group in self._units.groups:
            group.make_all_active()
        base = {g: [p for p in g.params if p.is_frozen_base] for g in self._in_budget_order}
        sizes = [sum(param.unsharded_bytes for param in params) for params in base.values()]
        # Tensor parallelism may leave the ranks slices of different sizes.
        self._sizes = self._ranks.maximum(sizes) if self._ranks.is_model_parallel else sizes
        chosen = list(zip(base.values(), within_budget(self._sizes, self._budget), strict=True))
        self._samples = [params[0] if fits else None for params, fits in chosen]
        for params, fits in chosen:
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
        if self.auto:
            self.auto.note_change()

    def _kept(self) -> int:
        return sum(compress(self._sizes, (param and param.cached for param in self._samples)))

    def _release(self) -> None:
        """Give up the resident base for another model's sake, unless a module is using it. A
        pending backward pass all-gathers what it needs."""
        groups = self._units.groups
        is_held = any(g.holds.next_pass or g.holds.double_backward for g in groups)
        if self._state.phase is not Phase.IDLE or is_held or not any(self._samples):
            return
        self._budget, self._samples = 0, [None] * len(self._samples)
        for group in groups:
            group.make_all_active()
            for param in group.params:
                if param.resident and param.is_frozen_base:
                    param.resident = False
                    param.free()

    def hold_resident_blocks(self) -> None:
        """Mark the blocks that leave FSDP2 nothing to all-gather or reduce.

        Under `auto` they keep their hooks, since they may be given up before the backward pass.
        """
        for block in self._units.blocks if self._budget and not self.auto else ():
            block.holds.resident = not (block.not_resident() or batched.trained(block.active))

    # Idle adapters

    def watch_frozen_adapters(self) -> None:
        """Call it when a pass that builds a graph has unsharded the root."""
        root, before = self._root, self._watches
        has_budget = self._budget and not self.auto  # the user has asked to keep weights
        if root is None or (root.offloaded and not has_budget):
            return
        frozen = [param for param in batched.frozen(root.not_resident()) if param.is_adapter]
        edited = watching.read([param in before and before[param]() for param in frozen])
        # A shard that cannot be marked would be read at each step, which waits for the device.
        self._watches = {p: p.new_watch() for p in frozen if has_budget or p.mark_shard()}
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

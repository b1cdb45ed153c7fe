"""Keeping frozen weights unsharded from step to step, within a budget."""

from typing import TYPE_CHECKING

from ..compat import watching
from ..planning.sizes import RESIDENT_ORDER, within_budget
from .param import Param
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .step import Step


class Residency:
    """All-gathers the resident parameters, and a unit's again if any rank changed a shard."""

    def __init__(self, step: "Step", adapters: set[Param], budget: float) -> None:
        self._root, self._blocks, self._budget = step.root, step.by_kind["block"], budget
        self._ranks, self._filled = step.ranks.shards(), False
        self._order = step.order
        by_kind = step.by_kind | {"root": [step.root] if step.root else []}
        self._frozen = {
            group: [p for p in group.params if not (p.shard.requires_grad or p in adapters)]
            for kind in RESIDENT_ORDER
            for group in by_kind[kind]
        }

    def refresh(self) -> None:
        """Call it after `reset_sharded_params`. The root's other parameters may end up cached."""
        cached = [param for params in self._frozen.values() for param in params if param.cached]
        for param, edited in zip(cached, watching.read([p.edited() for p in cached]), strict=True):
            if edited:
                param.free()
        if self._filled and not self._any_rank(bool(self._stale())):
            return
        self._order.require_same_model()
        self._filled = True
        for group, params in self._frozen.items():
            params[:] = [param for param in params if param in group.params]
        sizes = [sum(param.unsharded_bytes for param in each) for each in self._frozen.values()]
        chosen = within_budget(sizes, self._budget)
        for params, resident in zip(self._frozen.values(), chosen, strict=True):
            for param in params:
                if param.resident != resident:
                    param.resident = resident
                    param.free()
        stale = self._stale()
        anywhere = self._ranks.maximum([group in stale for group in self._frozen])
        for (group, params), is_stale in zip(self._frozen.items(), anywhere, strict=True):
            if is_stale:
                group.cache(params)
        for param in self._root.params if self._root else ():
            param.cached = param.resident  # what `_any_rank` all-gathered may hold a flag

    def whole_blocks(self) -> set[ParamGroup]:
        """The blocks that leave FSDP2 nothing to all-gather or reduce."""
        return {
            group
            for group in self._blocks
            if all(param.resident and not param.shard.requires_grad for param in group.params)
        }

    def _stale(self) -> set[ParamGroup]:
        return {g for g in self._frozen if any(p.resident and not p.cached for p in g.params)}

    def _any_rank(self, flag: bool) -> bool:
        root = self._root
        others = [param for param in root.params if not param.resident] if root else []
        on_host = self._ranks.size == 1 or self._ranks.host_groups
        if root is None or on_host or not any(param.can_carry_flag for param in others):
            return bool(self._ranks.maximum([flag])[0])
        self._order.before_all_gather(root)
        raised = root.cache_with_flag(others, flag)  # the step needs this all-gather anyway
        return flag if self._ranks.simulated else bool(raised)

"""Keeping frozen weights gathered from step to step, within a budget."""

from collections.abc import Sequence

from ..compat import watching
from ..distributed.ranks import Ranks
from ..planning.sizes import within_budget
from .group import Group
from .param import Slot


class Residency:
    """Fills the kept copies, and gathers one again on all ranks if any rank changed its shard."""

    def __init__(
        self, frozen: dict[Group, list[Slot]], root: Group | None, budget: float, ranks: Ranks
    ) -> None:
        """`frozen` holds each unit's candidates, the units that save most traffic first."""
        self._frozen, self._root, self._budget, self._ranks = frozen, root, budget, ranks.shards()
        self._filled = False

    def refresh(self) -> None:
        """Call with every unit parked and followed. The root's other parameters end up held."""
        held = [slot for slots in self._frozen.values() for slot in slots if slot.held]
        for slot, edited in zip(held, watching.read([s.edited() for s in held]), strict=True):
            if edited:
                slot.free()
        if self._filled and not self._any_rank(bool(self._stale())):
            return
        self._filled = True
        for group, slots in self._frozen.items():
            slots[:] = [slot for slot in slots if slot in group.slots]
        sizes = [sum(slot.copy_bytes for slot in slots) for slots in self._frozen.values()]
        for slots, keep in zip(
            self._frozen.values(), within_budget(sizes, self._budget), strict=True
        ):
            for slot in slots:
                if slot.kept != keep:
                    slot.kept = keep
                    slot.free()
        stale = self._stale()
        agreed = self._ranks.maximum([group in stale for group in self._frozen])
        for (group, slots), gather in zip(self._frozen.items(), agreed, strict=True):
            if gather:
                group.fetch(slots)
        for slot in self._root.slots if self._root else ():
            slot.held = slot.kept  # what `_any_rank` gathered may hold a flag

    def complete(self, groups: Sequence[Group]) -> set[Group]:
        """Those of `groups` that leave FSDP2 nothing to gather or reduce."""
        return {
            group
            for group in groups
            if all(slot.kept and not slot.shard.requires_grad for slot in group.slots)
        }

    def _stale(self) -> set[Group]:
        return {
            group
            for group in self._frozen
            if any(slot.kept and not slot.held for slot in group.slots)
        }

    def _any_rank(self, flag: bool) -> bool:
        root = self._root
        live = [slot for slot in root.slots if not slot.kept] if root else []
        on_host = self._ranks.size == 1 or self._ranks.host_groups
        if root is None or on_host or not any(slot.can_carry_flag for slot in live):
            return bool(self._ranks.maximum([flag])[0])
        raised = root.fetch_with_flag(live, flag)  # the step needs this gather anyway
        return flag if self._ranks.simulated else bool(raised)

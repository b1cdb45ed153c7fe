"""Which unit's all-gather is started while another unit computes."""

from collections import defaultdict

from ..compat import fsdp2, tensors
from .group import ParamGroup
from .phases import PassState
from .units import Units


class Prefetcher:
    def __init__(self, units: Units, state: PassState) -> None:
        self._units, self._order, self._state = units, units.order, state
        self._torch_states = {group: fsdp2.state_of(group.module) for group in units.groups}
        self._last_gathered: int | None = None  # the number of a block, in this forward pass
        self._last_ended: ParamGroup | None = None  # in this forward pass
        self._reached: set[ParamGroup] = set()  # the units that this pass's backward will run
        # For each call of a unit: the unit that ended before it, which its backward prefetches.
        self._earlier: dict[ParamGroup, list[ParamGroup | None]] = defaultdict(list)
        for block in units.blocks:
            block.after_all_gather = self._prefetch_next_block

    def begin_forward(self, builds_graph: bool, first_trained_block: int) -> None:
        """Backward stops at the first trained block, and needs no embedding's weight."""
        units = self._units
        self._last_gathered = self._last_ended = None
        self._reached = (
            {*units.blocks[first_trained_block:], *units.heads} if builds_graph else set()
        )

    def end_backward(self) -> None:
        self._earlier.clear()

    def before_forward(self, group: ParamGroup) -> None:
        for following in self._chosen_by_user(group, "_states_to_forward_prefetch"):
            following.prefetch()

    def after_forward(self, group: ParamGroup) -> None:
        # While ranks join each other, they run units in orders that backward must not follow.
        if group in self._reached and group is not self._last_ended and not self._order.is_joining:
            self._earlier[group].append(self._last_ended)
            self._last_ended = group

    def before_backward(self, group: ParamGroup) -> None:
        earlier = self._earlier[group].pop() if self._earlier[group] else None
        chosen = self._chosen_by_user(group, "_states_to_backward_prefetch")
        for following in chosen or filter(None, [earlier]):
            following.prefetch(for_backward=True)

    def _chosen_by_user(self, group: ParamGroup, setting: str) -> list[ParamGroup]:
        """The units that `set_modules_to_*_prefetch` has named for this one."""
        states = self._torch_states
        wanted = getattr(states[group], setting, None) or ()
        root = self._units.root  # it is unsharded for the whole pass
        return [
            g for state in wanted for g, own in states.items() if own is state and g is not root
        ]

    def _prefetch_next_block(self, block: ParamGroup) -> None:
        """Prefetch the block that came next in the last step on which all ranks agreed.

        This goes by all-gathers and not by calls, since ranks need to agree only on those.
        `FSDPFIX_DEBUG` names the unit that a rank is about to run, and so prefetches nothing.
        """
        order, forward = self._order, self._state.forward
        if not forward or order.is_joining or order.debug or tensors.in_backward():
            return
        number = self._units.block_numbers[block.module]
        # A step back means a loop, as in `generate`. Its last turn would prefetch in vain.
        if self._last_gathered is not None and self._last_gathered < number:
            order.note_pair(self._last_gathered, number)
        self._last_gathered = number
        if (following := order.following(number, checked=forward.builds_graph)) is not None:
            self._units.blocks[following].prefetch()

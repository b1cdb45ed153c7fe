"""Letting the next block travel while this one computes, on CPU.

On a GPU FSDP2 does that with streams. On CPU it waits for each gather as soon as it starts it.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ..distributed.order import Order
from .group import Group


class Overlap:
    """Sends for the block that was gathered next in the last step that all ranks agreed on.

    It goes by gathers and not by calls, since ranks need to agree only on those.
    """

    def __init__(
        self, blocks: Sequence[Group], order: Order, in_forward: Callable[[], bool]
    ) -> None:
        self._blocks, self._order, self._in_forward = blocks, order, in_forward
        self._latest: int | None = None
        for index, group in enumerate(blocks):
            group.asynchronous = True  # which is all that FSDP2's backward prefetch needs
            group.after_gather = partial(self._arrived, index)

    def begin_pass(self) -> None:
        self._latest = None

    def _arrived(self, index: int) -> None:
        if not self._in_forward():
            return
        # A step back is a loop, as in `generate`, and each loop has a last turn.
        if self._latest is not None and self._latest < index:
            self._order.note_pair(self._latest, index)
        self._latest = index
        if (following := self._order.pairs.get(index)) is not None:
            self._blocks[following].send_for()

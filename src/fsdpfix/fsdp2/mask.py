"""The used-parameter mask: which parameters has some rank computed a gradient for?

Parameters that were frozen on every rank share one entry, however many they are. If a rank has
since trained one, a second all-reduce tells which.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, islice
from typing import Any

from ..distributed.order import Order
from ..distributed.ranks import Ranks

FROZEN, UNUSED, USED = range(3)  # the ranks take the maximum

Usage = Callable[[Sequence[Any]], list[int]]  # on this rank
ByUsage = tuple[list[Any], ...]  # on any rank; FROZEN lacks those that already were


class _Entries:
    """Those of one list of parameters."""

    def __init__(self) -> None:
        self.params: Sequence[Any] = ()
        self.listed: list[Any] = []
        self.frozen: list[Any] = []

    def update(self, params: Sequence[Any], frozen: Sequence[Any]) -> None:
        ids, self.params = set(map(id, frozen)), params
        self.listed = [param for param in params if id(param) not in ids]
        self.frozen = [param for param in params if id(param) in ids]

    def read(self, found: Iterator[int], thawed: Iterator[int] | None) -> ByUsage:
        params, usage = self.listed, list(islice(found, len(self.listed)))
        if thawed is not None:
            more = list(islice(thawed, len(self.frozen)))
            by_id = dict(zip(map(id, chain(params, self.frozen)), usage + more, strict=True))
            self.update(self.params, [param for param in self.frozen if not by_id[id(param)]])
            params, usage = self.listed, [by_id[id(param)] for param in self.listed]
        result = tuple(list(compress(params, map(kind.__eq__, usage))) for kind in range(3))
        if result[FROZEN]:
            self.update(self.params, self.frozen + result[FROZEN])
        return result


class Mask:
    def __init__(self, order: Order, ranks: Ranks) -> None:
        self._order, self._ranks, self._entries = order, ranks, (_Entries(), _Entries())

    @property
    def trained_replicated(self) -> list[Any]:
        """Those that some rank trained at the last exchange. It is the same on every rank."""
        return self._entries[1].listed

    def exchange(
        self, head: list[int], params: Sequence[Sequence[Any]], usage: Sequence[Usage]
    ) -> tuple[list[int], list[ByUsage]]:
        """Return the maxima of `head`, and each of the two lists `params` by usage.

        The order check travels with them. A list that has changed must be a new object.
        """
        listed, frozen = [], []
        for entries, own, usage_of in zip(self._entries, params, usage, strict=True):
            if own is not entries.params:
                entries.update(own, entries.frozen)
            listed += usage_of(entries.listed)
            frozen += usage_of(entries.frozen)
        found = iter(self._order.check_with([*head, any(frozen), *listed]))
        head = list(islice(found, len(head)))
        thawed = iter(self._ranks.maximum(frozen)) if next(found) else None
        return head, [entries.read(found, thawed) for entries in self._entries]

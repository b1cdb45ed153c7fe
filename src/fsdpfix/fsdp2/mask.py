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

Usage = Callable[[Sequence[Any]], list[int]]  # gives one of those for each parameter, on this rank
# Lists of parameters, indexed by their usage on any rank. FROZEN has only the newly frozen.
ByUsage = tuple[list[Any], ...]


class _Entries:
    """The mask's entries for one list of parameters: `listed` have one each, `frozen` share one."""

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
        """The replicated parameters that some rank trained at the last exchange."""
        return self._entries[1].listed

    def exchange(
        self, extra: list[int], params: Sequence[Sequence[Any]], usage: Sequence[Usage]
    ) -> tuple[list[int], list[ByUsage]]:
        """Return the maxima of `extra`, and each of the two lists `params` by usage.

        `params` are the root's parameters and the replicated ones. If either list has changed since
        the last call, it must be a new object. The order check travels in the same all-reduce.
        """
        listed, frozen = [], []
        for entries, own, usage_of in zip(self._entries, params, usage, strict=True):
            if own is not entries.params:
                entries.update(own, entries.frozen)
            listed += usage_of(entries.listed)
            frozen += usage_of(entries.frozen)
        found = iter(self._order.check_with([*extra, any(frozen), *listed]))
        extra = list(islice(found, len(extra)))
        thawed = iter(self._ranks.maximum(frozen)) if next(found) else None
        return extra, [entries.read(found, thawed) for entries in self._entries]

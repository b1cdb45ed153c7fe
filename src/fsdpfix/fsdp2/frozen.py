"""A unit's resident parameters that nobody trains, handled as a whole.

There may be tens of thousands: the base, and every idle adapter. Their tensors are held in
parallel lists, so that checking and swapping them runs no Python for each.
"""

from collections import deque
from collections.abc import Iterable
from operator import attrgetter, is_, setitem

from ..compat import tensors, watching
from ..engine import forward_writes
from . import batched
from .param import Param

_local = attrgetter("_local_tensor")


def eligible(params: Iterable[Param]) -> list[Param]:
    """Those that `Frozen` can take. Call it only once the resident ones are known as unedited."""
    found = batched.frozen(p for p in params if p.resident and p.cached and p.has_one_place)
    found = [p for p in found if not (p.extended or _local(p.shard).is_inference())]
    return [
        p for p in found if watching.is_marked(p.inner._sharded_param_data) and not p.has_grad()
    ]


class Frozen:
    """Its lists go stale if anything else changes one of `params`, so discard it before that."""

    def __init__(self, params: list[Param]) -> None:
        self._tables = [param.module._parameters for param in params]
        self._names = [param.name for param in params]
        self._shards = batched.shards(params)
        self._locals = list(map(_local, self._shards))
        self._versions = list(map(tensors.version, self._locals))
        self._flat = [param.inner._sharded_param_data for param in params]
        self._unsharded = [param.inner._unsharded_param.requires_grad_(False) for param in params]
        watched, leaves, memory = batched.watchable(params)
        self._writes = (
            watched,
            forward_writes.Writes(leaves, memory, any(p.is_model_parallel for p in params)),
        )

    def watch(self) -> tuple[list[Param], forward_writes.Writes]:
        """Watch the unsharded parameters for writes during one forward pass."""
        self._writes[1].resume()
        return self._writes

    @property
    def is_in_place(self) -> bool:
        """Whether the modules hold the same shards, and none was unfrozen."""
        same = all(map(is_, map(dict.get, self._tables, self._names), self._shards))
        return same and not any(map(tensors.requires_grad, self._shards))

    @property
    def is_unchanged(self) -> bool:
        """Whether `is_in_place` holds, and no shard was moved or written to."""
        return (
            self.is_in_place
            and all(map(is_, map(_local, self._shards), self._locals))
            and all(map(tensors.shares_storage, self._locals, self._flat))
            and list(map(tensors.version, self._locals)) == self._versions
            and watching.are_marked(self._flat)
        )

    def register(self, *, sharded: bool) -> None:
        values = self._shards if sharded else self._unsharded
        deque(map(setitem, self._tables, self._names, values), maxlen=0)

"""A unit of `apply_fsdp1`: weights that are unsharded and freed together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..compat import fsdp1
from ..engine.arguments import Arguments
from .flat_param import FlatParam


@dataclass(eq=False)
class FlatGroup:
    """A unit of the plan: one FSDP1 wrapper for each kind of weight in it, nested directly."""

    kind: str
    wrapper: Any  # the outermost
    flats: list[FlatParam]
    stays: bool  # unsharded from its forward pass to its backward pass
    may_train: bool  # whether backward can reach it on some rank, whatever comes before it
    schedule: Any = None
    cached: bool = False
    is_unsharded: bool = False
    inner: set["FlatGroup"] = field(default_factory=set)

    def run(self, function: Callable[..., Any], call: Arguments) -> Any:
        return self.schedule.run(self, function, call)

    def read(self, value: Any) -> bool:
        """Hear that `value` was taken from the wrapper. Return whether to take it again."""
        # Fused losses read the head's weight, and never call the head.
        needed = self.kind != "block" or fsdp1.is_flattened(value)
        return needed and self.schedule.keep_unsharded(self)

    def purge(self) -> None:
        self.schedule.purge(self)

    def all_flats(self) -> list[FlatParam]:
        return [flat for unit in self.inner for flat in unit.flats]

    def _all_gather(self) -> None:
        for flat in self.flats:
            if not flat.summoned:
                flat.all_gather()
        self.cached = True

    def join(self) -> None:
        cached = self.cached
        self._all_gather()
        for flat in self.flats:
            flat.wait() if cached else flat.free()
        self.cached = cached

    def prefetch(self) -> None:
        if not self.cached:
            self.schedule.order.before_all_gather(self)
            self._all_gather()

    def unshard(self) -> None:
        self.prefetch()
        for flat in () if self.is_unsharded else self.flats:
            if not flat.summoned:
                flat.unshard(watch=self.schedule.in_forward)
        self.is_unsharded = True

    def to_sharded(self) -> None:
        for flat in self.flats:
            for value in flat.to_sharded():
                self.schedule.order.note(value)  # each rank keeps its part, so all must write alike
        self.is_unsharded = False

    def free(self) -> None:
        self.to_sharded()
        for flat in self.flats:
            flat.free()
        self.cached = False

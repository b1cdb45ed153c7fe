"""A unit of `apply_fsdp1`: weights that are gathered and freed together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..compat import fsdp1
from .flat_param import FlatParam


@dataclass(eq=False)
class FlatParamGroup:
    """A unit of the plan: one FSDP1 wrapper for each kind of weight in it, nested directly."""

    kind: str
    wrapper: Any  # the outermost
    flats: list[FlatParam]
    stays: bool  # gathered from its forward pass to its backward pass
    may_train: bool  # whether backward can reach it on some rank, whatever comes before it
    schedule: Any = None
    before_gather: Any = None  # set by `Order`
    cached: bool = False
    is_unsharded: bool = False
    inner: set["FlatParamGroup"] = field(default_factory=set)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.schedule.run(self, function, args, kwargs)

    def read(self, value: Any) -> bool:
        """Hear that `value` was taken from the wrapper. Return whether to take it again."""
        # Fused losses read the head's weight, and never call the head.
        return (self.kind != "block" or fsdp1.is_flattened(value)) and self.schedule.keep_unsharded(
            self
        )

    def purge(self) -> None:
        self.schedule.purge(self)

    def all_flats(self) -> list[FlatParam]:
        return [flat for unit in self.inner for flat in unit.flats]

    def fetch(self) -> None:
        for flat in self.flats:
            if not flat.summoned:
                flat.gather()
        self.cached = True

    def join(self) -> None:
        cached = self.cached
        self.fetch()
        for flat in self.flats:
            flat.wait() if cached else flat.free()
        self.cached = cached

    def gather(self) -> None:
        if not self.cached:
            self.before_gather()
            self.fetch()

    def unshard(self) -> None:
        self.gather()
        for flat in () if self.is_unsharded else self.flats:
            if not flat.summoned:
                flat.unshard()
        self.is_unsharded = True

    def to_sharded(self) -> None:
        for flat in self.flats:
            flat.to_sharded()
        self.is_unsharded = False

    def free(self) -> None:
        self.to_sharded()
        for flat in self.flats:
            flat.free()
        self.cached = False

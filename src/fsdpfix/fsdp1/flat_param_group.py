"""A unit of `apply_fsdp1`: weights that are gathered and freed together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..compat import fsdp1
from .flat_param import Flat


@dataclass(eq=False)
class Unit:
    """A unit of the plan: one FSDP1 wrapper for each kind of weight in it, nested directly."""

    kind: str
    wrapper: Any  # the outermost
    flats: list[Flat]
    stays: bool  # gathered from its forward pass to its backward pass
    may_train: bool  # whether backward can reach it on some rank, whatever comes before it
    step: Any = None
    before_gather: Any = None  # set by `Order`
    held: bool = False
    shown: bool = False
    inner: set["Unit"] = field(default_factory=set)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.step.run(self, function, args, kwargs)

    def read(self, value: Any) -> bool:
        """Hear that `value` was taken from the wrapper. Return whether to take it again."""
        # Fused losses read the head's weight, and never call the head.
        return (self.kind != "block" or fsdp1.is_flattened(value)) and self.step.widen(self)

    def purge(self) -> None:
        self.step.purge(self)

    def all_flats(self) -> list[Flat]:
        return [flat for unit in self.inner for flat in unit.flats]

    def fetch(self) -> None:
        for flat in self.flats:
            if not flat.summoned:
                flat.gather()
        self.held = True

    def serve(self) -> None:
        held = self.held
        self.fetch()
        for flat in self.flats:
            flat.wait() if held else flat.free()
        self.held = held

    def gather(self) -> None:
        if not self.held:
            self.before_gather()
            self.fetch()

    def show(self) -> None:
        self.gather()
        for flat in () if self.shown else self.flats:
            if not flat.summoned:
                flat.show()
        self.shown = True

    def hide(self) -> None:
        for flat in self.flats:
            flat.hide()
        self.shown = False

    def free(self) -> None:
        self.hide()
        for flat in self.flats:
            flat.free()
        self.held = False

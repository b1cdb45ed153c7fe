"""How a host is described, and how one of its names is replaced and put back."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any


class Unrecognised(Exception):
    """The host's code does not look as expected."""


class NotNeeded(Exception):
    """The host does not have the fault."""


@dataclass(frozen=True)
class Edit:
    """The replacement of one function or method."""

    name: str  # within the module: "function" or "Class.method"
    parameters: str  # the original's, in order; a last "..." allows more
    function: Callable[..., Any]
    around: bool = False  # `function` takes the original as its first argument
    optional: bool = False  # only some versions have the name
    everywhere: bool = True  # also where other modules have imported it by name


@dataclass(frozen=True)
class Host:
    """A framework. Each of `modules` is edited once it is imported."""

    modules: Mapping[str, Callable[[Any], Sequence[Edit]]]
    runs_on: tuple[str, ...] = ()  # hosts that are patched along with it


@dataclass(frozen=True)
class Change:
    """An `Edit` that has been checked against the host's code."""

    edit: Edit
    owner: Any  # a module or a class
    attribute: str
    original: Any
    replacement: Any
    inherited: bool

    def make(self) -> None:
        setattr(self.owner, self.attribute, self.replacement)
        self._rebind(self.original, self.replacement)

    def undo(self) -> None:
        # A patch that someone else has made on top of ours is theirs to undo.
        if vars(self.owner).get(self.attribute) is self.replacement:
            if self.inherited:
                delattr(self.owner, self.attribute)
            else:
                setattr(self.owner, self.attribute, self.original)
        self._rebind(self.replacement, self.original)

    def _rebind(self, old: Any, new: Any) -> None:
        if not (self.edit.everywhere and isinstance(self.owner, ModuleType)):
            return
        for module in list(sys.modules.values()):
            # Going around `getattr` and `isinstance` leaves lazy modules asleep.
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")
                names.update({name: new for name, value in list(names.items()) if value is old})


def prepare(module: ModuleType, edits: Sequence[Edit]) -> list[Change]:
    """Check all of `edits` and change nothing."""
    changes = []
    for edit in edits:
        parent, _, attribute = edit.name.rpartition(".")
        owner = getattr(module, parent, None) if parent else module
        original = getattr(owner, attribute, None)
        if owner is None or not callable(original):
            if edit.optional:
                continue
            raise Unrecognised(f"{module.__name__} has no {edit.name}")
        _require_parameters(f"{module.__name__}.{edit.name}", original, edit.parameters.split())
        inherited = attribute not in vars(owner)
        replacement = _replacement(edit, original)
        changes.append(Change(edit, owner, attribute, original, replacement, inherited))
    return changes


def _require_parameters(name: str, function: Callable[..., Any], expected: list[str]) -> None:
    found = list(inspect.signature(function).parameters)
    if expected[-1:] == ["..."]:
        matches = found[: len(expected) - 1] == expected[:-1]
    else:
        matches = found == expected
    if not matches:
        raise Unrecognised(f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})")


def _replacement(edit: Edit, original: Callable[..., Any]) -> Callable[..., Any]:
    """A new object each time, so that undoing never rebinds a name imported from fsdpfix."""
    target = functools.partial(edit.function, original) if edit.around else edit.function

    @functools.wraps(original if edit.around else edit.function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return replacement


def require(module: ModuleType, names: str) -> None:
    """Check for names that a replacement calls."""
    for name in names.split():
        if not hasattr(module, name):
            raise Unrecognised(f"{module.__name__} has no {name}")

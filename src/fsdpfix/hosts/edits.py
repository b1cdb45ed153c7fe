"""How a host is described, and how one of its names is replaced and put back."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

Original = Callable[..., Any]  # the host's own function
_REPLACEMENTS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # each with its edit's function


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
    around: bool = True  # `function` takes the original as an extra first argument
    optional: bool = False  # only some versions have the name
    everywhere: bool = True  # also where other modules have imported it by name

    def apply(self, module: ModuleType, undo: ExitStack) -> bool:
        """Replace the name until `undo` is closed. Return whether this version has it."""
        owner, attribute = self._location(module)
        original = getattr(owner, attribute, None)
        if owner is None or not callable(original):
            if self.optional:
                return False
            raise Unrecognised(f"{module.__name__} has no {self.name}")
        if self._made(original):
            return True  # another host has the same function, and the same edit
        found = ", ".join(inspect.signature(original).parameters)
        expected = ", ".join(self.parameters.split())
        is_open = expected.endswith("...")
        if not (f"{found}, ".startswith(expected[:-3]) if is_open else found == expected):
            raise Unrecognised(f"{module.__name__}.{self.name} takes ({found}), not ({expected})")
        target = functools.partial(self.function, original) if self.around else self.function

        # A new object each time, so that undoing never rebinds a name imported from fsdpfix.
        @functools.wraps(original if self.around else self.function)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return target(*args, **kwargs)

        _REPLACEMENTS[replacement] = self.function
        undo.callback(_REPLACEMENTS.pop, replacement)
        undo.callback(_restore, owner, attribute, replacement, vars(owner).get(attribute))
        setattr(owner, attribute, replacement)
        if self.everywhere and owner is module:
            _rebind(original, replacement)
            undo.callback(_rebind, replacement, original)
        return True

    def overridden_by(self, module: ModuleType) -> str | None:
        """What has taken the name since `apply`, unless it refers to ours, as a wrapper does."""
        current: Any = getattr(*self._location(module), None)
        current = getattr(current, "func", current)  # through a `functools.partial`
        if self._made(current):
            return None
        if isinstance(current, FunctionType):  # `functools.wraps` may have given it other names
            return f"{current.__globals__.get('__name__')}.{current.__code__.co_name}"
        return f"{type(current).__module__}.{type(current).__name__}"

    def _location(self, module: ModuleType) -> tuple[Any, str]:
        """The module or class that holds the name, or None if it is missing, and the attribute."""
        parent, _, attribute = self.name.rpartition(".")
        return getattr(module, parent, None) if parent else module, attribute

    def _made(self, value: Any) -> bool:
        return type(value) is FunctionType and _REPLACEMENTS.get(value) is self.function


@dataclass(frozen=True)
class Host:
    """A framework. Each of `modules` is edited once it is imported."""

    modules: Mapping[str, Callable[[Any], Sequence[Edit]]]
    runs_on: tuple[str, ...] = ()  # hosts that are patched along with it


def _restore(owner: Any, attribute: str, replacement: Any, own: Any) -> None:
    if vars(owner).get(attribute) is not replacement:
        return  # a patch that someone else has made on top of ours is theirs to undo
    if own is None:  # it was inherited
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, own)


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        # `getattr` and `isinstance` would make a lazy module load.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})


def require(module: ModuleType, names: str) -> None:
    """Check for names that a replacement calls."""
    for name in names.split():
        if not hasattr(module, name):
            raise Unrecognised(f"{module.__name__} has no {name}")

"""Describing a host's patch as a list of edits, and applying and undoing each one."""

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
# Each replacement that is in place, and the `Edit.function` that it calls.
_REPLACEMENTS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Unrecognised(Exception):
    """The host's code lacks a name that the patch needs, or takes other parameters."""


class NotNeeded(Exception):
    """This version of the host does not have the fault that the patch fixes."""


@dataclass(frozen=True)
class Edit:
    """The replacement of one function or method."""

    name: str  # within the module: "function" or "Class.method"
    parameters: str  # the names that the original must take, in order; a final "..." allows more
    function: Callable[..., Any]
    around: bool = True  # `function` takes the original as an extra first argument
    optional: bool = False  # only some versions have the name
    everywhere: bool = True  # also replace it in the modules that have imported it by name

    def apply(self, module: ModuleType, undo: ExitStack) -> bool:
        """Replace the name until `undo` is closed. Return whether this version has it."""
        owner, attribute = self._location(module)
        original = getattr(owner, attribute, None)
        if owner is None or not callable(original):
            if self.optional:
                return False
            raise Unrecognised(f"{module.__name__} has no {self.name}")
        if self._made(original):
            return True  # two hosts share this function, and the other one has been patched
        actual = ", ".join(inspect.signature(original).parameters)
        expected = ", ".join(self.parameters.split())
        is_open = expected.endswith("...")
        if not (f"{actual}, ".startswith(expected[:-3]) if is_open else actual == expected):
            raise Unrecognised(f"{module.__name__}.{self.name} takes ({actual}), not ({expected})")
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
        """The name of the function that other code has put in the place of our replacement.

        None if the replacement is still there, or if that function is a wrapper that keeps it in a
        variable, as axolotl's `get_state_dict` does.
        """
        current: Any = getattr(*self._location(module), None)
        current = getattr(current, "func", current)  # through a `functools.partial`
        if any(map(self._made, [current, *_variables_of(current)])):
            return None
        if isinstance(current, FunctionType):  # `functools.wraps` may have given it other names
            return f"{current.__globals__.get('__name__')}.{current.__code__.co_name}"
        return f"{type(current).__module__}.{type(current).__name__}"

    def _location(self, module: ModuleType) -> tuple[Any, str]:
        """The module or class that holds the name, or None if it is missing, and the attribute."""
        parent, _, attribute = self.name.rpartition(".")
        return getattr(module, parent, None) if parent else module, attribute

    def _made(self, value: Any) -> bool:
        """Whether `value` is a replacement that `apply` made for this edit's function."""
        return type(value) is FunctionType and _REPLACEMENTS.get(value) is self.function


@dataclass(frozen=True)
class Host:
    """A framework that `patch` can edit."""

    # For each import path, a function that is given the imported module and returns its edits.
    modules: Mapping[str, Callable[[Any], Sequence[Edit]]]
    runs_on: tuple[str, ...] = ()  # hosts that are patched along with it


def _variables_of(function: Any) -> list[Any]:
    """The values of the closure variables and globals that `function` names."""
    try:
        variables = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # it is not a Python function, or a variable is not yet set
        return []
    return [*variables.nonlocals.values(), *variables.globals.values()]


def _restore(owner: Any, attribute: str, replacement: Any, previous: Any) -> None:
    """Undo one replacement. `previous` is what was in `owner`'s own dict before it, or None."""
    if vars(owner).get(attribute) is not replacement:
        return  # a patch that someone else has made on top of ours is theirs to undo
    if previous is None:  # the method was inherited
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, previous)


def _rebind(old: Any, new: Any) -> None:
    """Replace `old` with `new` in every loaded module, since some have imported it by name."""
    for module in list(sys.modules.values()):
        # `getattr` and `isinstance` would make a lazy module load.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})


def require(module: ModuleType, names: str) -> None:
    """Raise `Unrecognised` unless `module` has all `names`, which are separated by spaces."""
    for name in names.split():
        if not hasattr(module, name):
            raise Unrecognised(f"{module.__name__} has no {name}")

"""How a host is described, and how one of its names is replaced and put back."""

import functools
import gc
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
_MOST_REFERENCES = 2000  # that are followed from a wrapper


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

    def apply(self, module: ModuleType, undo: ExitStack) -> bool:
        """Replace the name until `undo` is closed. Return whether this version has it."""
        parent, _, attribute = self.name.rpartition(".")
        owner = getattr(module, parent, None) if parent else module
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
        if self.everywhere and not parent:
            _rebind(original, replacement)
            undo.callback(_rebind, replacement, original)
        return True

    def overridden_by(self, module: ModuleType) -> str | None:
        """What has taken the name since `apply`, unless it refers to ours, as a wrapper does."""
        parent, _, attribute = self.name.rpartition(".")
        owner = getattr(module, parent, None) if parent else module
        current: Any = getattr(owner, attribute, None)
        found, seen = [current], {id(current)}
        for each in found:
            if self._made(each):
                return None
            if len(found) < _MOST_REFERENCES:
                new = {id(x): x for x in _references(each, owner) if id(x) not in seen}
                found += new.values()
                seen.update(new)
        current = getattr(current, "func", current)
        if isinstance(current, FunctionType):  # `functools.wraps` may have given it other names
            return f"{current.__globals__.get('__name__')}.{current.__code__.co_name}"
        return f"{type(current).__module__}.{type(current).__name__}"

    def _made(self, value: Any) -> bool:
        return type(value) is FunctionType and _REPLACEMENTS.get(value) is self.function


@dataclass(frozen=True)
class Host:
    """A framework. Each of `modules` is edited once it is imported."""

    modules: Mapping[str, Callable[[Any], Sequence[Edit]]]
    runs_on: tuple[str, ...] = ()  # hosts that are patched along with it


def _references(value: Any, owner: Any) -> list[Any]:
    """What a call of `value` could reach. A wrapper may keep the old function on the `owner`."""
    if type(value) is not FunctionType:
        return [] if issubclass(type(value), type | ModuleType) else gc.get_referents(value)
    tables, named = [value.__globals__, getattr(owner, "__dict__", {})], []
    for name in value.__code__.co_names:  # in order of use, so a module comes before its names
        named += (found := [table[name] for table in tables if name in table])
        modules = (each for each in found if issubclass(type(each), ModuleType))
        tables += [object.__getattribute__(each, "__dict__") for each in modules]
    return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]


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

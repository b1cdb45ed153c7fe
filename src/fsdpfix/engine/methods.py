"""Wrapping a method of one module, and not of its class."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn

from .arguments import Arguments

Hook = Callable[[Any, Callable[..., Any], Arguments], Any]  # (module, method, call)


def wrap_once(module: nn.Module, name: str, hook: Hook, purpose: str) -> None:
    """`wrap`, unless that has been done for the same `purpose`."""
    mark = f"fsdpfix_{purpose}"
    if not hasattr(vars(module).get(name), mark) and wrap(module, name, hook):
        vars(vars(module)[name])[mark] = True


def wrap(module: nn.Module, name: str, hook: Hook) -> bool:
    """Make `module.name(...)` call `hook(module, method, arguments)`, where `method` is what it
    would have called. Return False, and do nothing, if there is no such method."""
    on_instance, function = vars(module).get(name), inspect.getattr_static(type(module), name, None)
    if not (
        inspect.isfunction(function)
        or inspect.isroutine(on_instance)
        or isinstance(on_instance, partial)
    ):
        return False

    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, so that a later patch of the class still counts.
        method = on_instance or partial(getattr(type(self), name), self)
        return hook(self, method, Arguments(args, kwargs))

    # Keep the signature, which Trainer and `generate` read. Bind the wrapper as a method where
    # possible, so that a deep copy of the module gets one that is bound to the copy.
    if on_instance is None or hasattr(on_instance, "__func__"):
        update_wrapper(wrapper, getattr(on_instance, "__func__", function))
        vars(module)[name] = MethodType(wrapper, module)
    else:
        vars(module)[name] = update_wrapper(partial(wrapper, module), on_instance)
    return True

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
    if not hasattr(vars(module).get(name), mark := f"fsdpfix_{purpose}") and wrap(
        module, name, hook
    ):
        vars(vars(module)[name])[mark] = True


def wrap(module: nn.Module, name: str, hook: Hook) -> bool:
    """Send calls of `module.name` to `hook`. Return whether there is such a method."""
    own, function = vars(module).get(name), inspect.getattr_static(type(module), name, None)
    if not (inspect.isfunction(function) or inspect.isroutine(own) or isinstance(own, partial)):
        return False

    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, so that a later patch of the class still counts.
        method = own or partial(getattr(type(self), name), self)
        return hook(self, method, Arguments(args, kwargs))

    # Trainer and generate read the signature. As a method, the wrapper follows a deep copy.
    if own is None or hasattr(own, "__func__"):
        update_wrapper(wrapper, getattr(own, "__func__", function))
        vars(module)[name] = MethodType(wrapper, module)
    else:
        vars(module)[name] = update_wrapper(partial(wrapper, module), own)
    return True

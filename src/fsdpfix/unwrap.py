"""Reaching through DDP, DataParallel, FSDP, compile, checkpoint, DeepSpeed and Fabric wrappers."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from torch import nn

from .compat import fsdp2, wrappers
from .errors import FsdpFixError

_MISSING: Any = object()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's model, under any nesting of wrappers. Nothing is changed or gathered.

    A `PeftModel` stays one, and a model's own child called `module` is not taken for a wrapper.
    """
    return wrappers.layers(model)[-1]


def get_attr(model: nn.Module, name: str, default: Any = _MISSING) -> Any:
    """Like `getattr`, but it asks the user's model first, then each wrapper from the inside out.

    None is a value like any other. `name` may be dotted, as in "config.vocab_size".
    """
    value: Any = model
    try:
        for key in name.split("."):
            value = _one_attr(value, key)
    except AttributeError:
        if default is _MISSING:
            raise
        return default
    return value


def _one_attr(owner: Any, name: str) -> Any:
    *outer, inner = wrappers.layers(owner)
    try:
        return getattr(inner, name)
    except AttributeError:
        for wrapper in reversed(outer):
            if (value := getattr(wrapper, name, _MISSING)) is not _MISSING:
                return value
        raise


def has_attr(model: nn.Module, name: str) -> bool:
    """Whether `get_attr` finds `name`."""
    absent = object()
    return get_attr(model, name, absent) is not absent


def call_method(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method of the user's model as the wrappers would run `forward`.

    FSDP gathers its weights and DDP averages the gradients, so every rank must make the call.
    The method itself is neither compiled nor checkpointed.
    """
    if not callable(method := get_attr(model, name)):
        raise FsdpFixError(f"{name} is a {type(method).__name__}, not a method. Use get_attr.")
    if name == "forward":
        return model(*args, **kwargs)
    # Call the outermost wrapper with `method` in the place of the model's `forward`. The chain
    # leaves out compile and checkpoint wrappers, which would record or replay the wrong function.
    *outer, inner = wrappers.layers(model)
    chain = [*(wrapper for wrapper in outer if not wrappers.replays_forward(wrapper)), inner]
    if not has_attr(inner, name) or (len(chain) == 1 and not fsdp2.is_unit(inner)):
        return method(*args, **kwargs)
    # Some wrappers fail on a call with no arguments, so they get a None that `run` takes off again.
    padding = () if args or kwargs else (None,)

    def run(*args: Any, **kwargs: Any) -> Any:
        detour.close()  # put everything back first, since the method may call the model itself
        return method(*args[len(padding) :], **kwargs)

    with wrappers.summoned_units_bypassed(model), ExitStack() as detour:
        if len(chain) > 1 and isinstance(chain[-2], nn.DataParallel):
            chain[-1] = _Replicable(inner, lambda replica: get_attr(replica, name), len(padding))
        else:
            detour.enter_context(wrappers.forward_replaced(inner, run))
        for wrapper, following in pairwise(chain):
            detour.enter_context(wrappers.holding(wrapper, following))
        return chain[0](*padding, *args, **kwargs)


class _Replicable(nn.Module):
    """DataParallel copies the model to each device, and each copy must run its own method."""

    def __init__(self, model: nn.Module, find: Callable[[nn.Module], Any], padding: int) -> None:
        super().__init__()
        self.model, self.find, self.padding = model, find, padding

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.find(self.model)(*args[self.padding :], **kwargs)

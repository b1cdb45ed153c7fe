"""The modules that wrap a whole model, and where each keeps it."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from . import fsdp1
from .modules import IN_CHECKPOINT, IN_COMPILE, IN_FSDP1

# By package and class name, so that nothing has to be imported to be recognised.
_CHILD_NAMES = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "FullyShardedDataParallel"): IN_FSDP1,
    ("torch", "OptimizedModule"): IN_COMPILE,
    ("torch", "ActivationWrapper"): IN_CHECKPOINT,
    ("deepspeed", "DeepSpeedEngine"): "module",
    ("deepspeed", "InferenceEngine"): "module",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
}


def _child_name(module: object) -> str | None:
    keys = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(module).__mro__)
    return next((_CHILD_NAMES[key] for key in keys if key in _CHILD_NAMES), None)


def layers(model: Any) -> list[Any]:
    """The wrappers around the user's model, the outermost first, and then that model."""
    found = [model]
    while name := _child_name(found[-1]):
        found.append(getattr(found[-1], name))
    return found


def replays_forward(wrapper: nn.Module) -> bool:
    """Compile and checkpoint wrappers run `forward` again later, whatever was run through them."""
    return _child_name(wrapper) in (IN_COMPILE, IN_CHECKPOINT)


def holding(wrapper: nn.Module, inner: nn.Module) -> AbstractContextManager[None]:
    """Inside, `wrapper` calls `inner` in the place of what it wraps."""
    return child_replaced(wrapper, str(_child_name(wrapper)), inner)


@contextmanager
def child_replaced(parent: nn.Module, name: str, child: nn.Module) -> Iterator[None]:
    # DeepSpeed's engine keeps its model in both tables.
    tables: list[Any] = [table for table in (parent._modules, vars(parent)) if name in table]
    before = tables[0][name]
    for table in tables:
        table[name] = child
    try:
        yield
    finally:
        for table in tables:
            table[name] = before


@contextmanager
def forward_replaced(module: nn.Module, function: Any) -> Iterator[None]:
    """Inside, calling `module` runs its hooks around `function`, uncompiled."""
    own = vars(module)
    keys: list[str] = ["forward", "_compiled_call_impl"]
    saved = {key: own.pop(key) for key in keys if key in own}
    own["forward"] = function
    try:
        yield
    finally:
        del own["forward"]
        own.update(saved)


@contextmanager
def summoned_units_bypassed(model: nn.Module) -> Iterator[None]:
    """Inside `summon_full_params`, FSDP1's forward pass would free the unsharded weights."""
    with ExitStack() as stack:
        for unit in filter(fsdp1.in_summon, fsdp1.units(model)):
            stack.enter_context(forward_replaced(unit, functools.partial(_call_inner, unit)))
        yield


def _call_inner(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(unit, IN_FSDP1)(*args, **kwargs)

"""The modules that wrap a user's model, such as DDP, and where each keeps the model."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from . import fsdp1
from .modules import IN_CHECKPOINT, IN_COMPILE, IN_FSDP1

# The attribute that holds the wrapped module. A wrapper is known by its package and class name, so
# that no package has to be imported.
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
    chain = [model]
    while name := _child_name(chain[-1]):
        chain.append(getattr(chain[-1], name))
    return chain


def replays_forward(wrapper: nn.Module) -> bool:
    """Whether it is a compile or checkpoint wrapper. Those run the inner `forward` again later,
    even if the first call was redirected to another method."""
    return _child_name(wrapper) in (IN_COMPILE, IN_CHECKPOINT)


def holding(wrapper: nn.Module, inner: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, `wrapper` calls `inner` in place of the module that it wraps."""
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
    """Inside the block, calling `module` runs `function` uncompiled, within the hooks of
    `module`."""
    attributes = vars(module)
    keys: list[str] = ["forward", "_compiled_call_impl"]
    saved = {key: attributes.pop(key) for key in keys if key in attributes}
    attributes["forward"] = function
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(saved)


@contextmanager
def summoned_units_bypassed(model: nn.Module) -> Iterator[None]:
    """Inside the block, an FSDP1 wrapper that is in `summon_full_params` calls its module directly.
    Its own forward pass would free the unsharded weights."""
    with ExitStack() as stack:
        for unit in filter(fsdp1.in_summon, fsdp1.units(model)):
            stack.enter_context(forward_replaced(unit, functools.partial(_call_inner, unit)))
        yield


def _call_inner(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(unit, IN_FSDP1)(*args, **kwargs)

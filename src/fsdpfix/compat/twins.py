"""Copies of modules as they were before any sharding or wrapping."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from . import fsdp2

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_BOOKKEEPING = {*vars(nn.Module()), "_flat_param", "_compiled_call_impl", "_hf_hook"} - {"training"}


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside an FSDP1, DDP, checkpoint or compile wrapper; None for any other."""
    inside = module._modules
    for name in _WRAPPED:
        if name in inside:
            return inside[name]
    return inside["module"] if isinstance(module, nn.parallel.DistributedDataParallel) else None


def plain_name(name: str) -> str:
    """A parameter's name without the steps that wrappers add."""
    *path, last = name.split(".")
    return ".".join([*(step for step in path if step not in _WRAPPED), last])


def own_class(module: nn.Module) -> Any:
    """The class that the module had before `fully_shard` replaced it."""
    return type(module).__bases__[-1] if fsdp2.is_unit(module) else type(module)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers. A value may be None."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. A value may be None."""
    return module._modules


def stored_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own buffers that belong in a state dict."""
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            yield key, buffer


def hollow(module: nn.Module, params: dict[str, nn.Parameter]) -> nn.Module:
    """A copy that holds `params`, shares buffers and attributes, and has no children or hooks."""
    cls = own_class(module)
    twin = object.__new__(cls)
    nn.Module.__init__(twin)
    vars(twin).update(
        (key, value)
        for key, value in vars(module).items()
        if key not in _BOOKKEEPING
        and key not in params  # FSDP1 leaves views there
        and not key.startswith("_fsdpfix")
        and not (callable(value) and callable(getattr(cls, key, None)))  # bound to the original
    )
    twin._parameters.update({key: None for key, p in module._parameters.items() if p is None})
    twin._parameters.update(params)
    twin._buffers.update(module._buffers)
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return twin

"""Copies of modules as they were before any sharding or wrapping."""

from typing import Any

from torch import nn

from . import fsdp2

_BOOKKEEPING = {*vars(nn.Module()), "_flat_param", "_compiled_call_impl", "_hf_hook"} - {"training"}


def own_class(module: nn.Module) -> Any:
    """The class that the module had before `fully_shard` replaced it."""
    return type(module).__bases__[-1] if fsdp2.is_unit(module) else type(module)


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

"""Inspecting the models and optimizers that a host passes to a patched function."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn

from ..compat import fsdp1, fsdp_version, modules, stock_units
from ..distributed import summary
from ..fsdp1 import summoning
from ..planning import tree
from ..unwrap import unwrap
from ..weights import host_saving
from ..weights.shards.view import View

# A module does not know the FSDP1 wrapper around it, and hosts often pass the module.
_WRAPPERS: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = (
    weakref.WeakKeyDictionary()
)
# The plain FSDP units for which `log_plain_fsdp` has been called.
ANNOUNCED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def remember(wrapper: nn.Module) -> None:
    """If `wrapper` is an FSDP1 wrapper, let `outermost` find it from any module inside it."""
    if fsdp_version(wrapper) == 1:
        for module in modules.walk(unwrap(wrapper)):
            _WRAPPERS[module] = weakref.ref(wrapper)


def outermost(model: nn.Module) -> nn.Module:
    """The FSDP1 wrapper around `model`, if one is known. Otherwise `model` itself."""
    if fsdp_version(model):
        return model
    if root := vars(model).get(summoning.ROOT):
        return root.wrapper
    wrapper = _WRAPPERS[model]() if model in _WRAPPERS else None
    return model if wrapper is None else wrapper


def has_adapters(model: nn.Module) -> bool:
    """Whether any module of `model` is one of PEFT's layers, tuners or models."""
    return any(map(tree.holds_adapters, modules.walk(model)))


def has_adapter_parameters(model: nn.Module) -> bool:
    """Stricter and slower than `has_adapters`: the planner finds adapter parameters in it."""
    return bool(tree.adapter_param_ids(model))


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrapper, or `optimizer` if `prepare` has not wrapped it."""
    return vars(optimizer).get("optimizer", optimizer)


def sharded_view(model: nn.Module) -> View | None:
    """A view of the model's local shards, or None if FSDP does not shard it."""
    return host_saving.sharded_view(outermost(model))


def adapted_view(model: nn.Module) -> View | None:
    """Like `sharded_view`, but also None for a model without adapters."""
    return sharded_view(model) if has_adapters(model) else None


def log_plain_fsdp(model: nn.Module, how: str) -> None:
    """Log the summary line for a model with adapters that a host sharded with torch's own FSDP."""
    units = stock_units.units(model) or fsdp1.units(model)
    ANNOUNCED.update(units)
    if units and has_adapters(model) and dist.get_rank() == 0:
        how = f"plain FSDP{1 if fsdp1.units(model) else 2}, {how}"
        ranks = summary.counted(dist.get_world_size(), "rank")
        summary.log(model, how, ranks, summary.counted(len(units), "unit"))

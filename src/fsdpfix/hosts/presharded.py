"""Models that transformers or `fully_shard` has sharded before a host sees them."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .. import wrap
from ..compat import modules, stock_units, tensors
from ..engine import replaced
from ..fsdp2.runtime import runtimes_in
from ..unwrap import unwrap
from . import settings, wrapped

BY_TRANSFORMERS = "is_distributed_loading_by_transformers"


def is_presharded(model: nn.Module) -> bool:
    """Whether something other than fsdpfix has sharded `model` with FSDP2 or DTensors.

    Looking for DTensors is not enough: an FSDP unit that a forward pass has left unsharded shows
    none, and neither does a pipeline stage that transformers loaded.
    """
    return not runtimes_in(model) and (
        any(map(tensors.is_dtensor, model.parameters()))
        or bool(stock_units.units(model))
        or any(vars(module).get(f"_{BY_TRANSFORMERS}") for module in modules.walk(model))
    )


def needs_taking_over(model: nn.Module) -> bool:
    return is_presharded(model) and wrapped.has_adapters(model)


def unowned(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained parameters whose gradients no FSDP unit averages."""
    owned = {id(p) for each in stock_units.params(model) for p in (each.shard, each.gathered)}
    named = nn.Module.named_parameters(model)
    return {name: param for name, param in named if param.requires_grad and id(param) not in owned}


def take_over(model: nn.Module, optimizers: Sequence[Any]) -> None:
    """Shard a presharded model with `apply_fsdp2`, which keeps its mesh and policies, and give the
    `optimizers` the parameters that replace theirs."""
    wrap.apply_fsdp2(unwrap(model), **settings.for_model(model))
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"] = replaced.current(group["params"], "The optimizer")

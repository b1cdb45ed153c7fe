"""Options for models that a host shards, since the host's own calls cannot carry them."""

import logging
import os
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from ..common import optimizer_hook
from ..planning import tree
from ..planning.sizes import parse_replicate
from ..unwrap import unwrap

chosen: dict[str, Any] = {}  # the arguments of `patch`
_NEEDS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # why its optimizer takes no shards
_RECOMPUTED: WeakSet[nn.Module] = WeakSet()


def resident() -> Any:
    return chosen.get("resident", os.environ.get("FSDPFIX_RESIDENT", False))


def replicate_adapters() -> Any:
    return chosen.get("replicate_adapters", os.environ.get("FSDPFIX_REPLICATE_ADAPTERS") or None)


def compile() -> Any:
    return chosen.get("compile", os.environ.get("FSDPFIX_COMPILE", False))


def for_model(model: nn.Module) -> dict[str, Any]:
    """Keywords of `apply_fsdp2`. A model without adapters, such as a critic, is all sharded."""
    adapted = isinstance(model, nn.Module) and bool(tree.adapter_ids(tree.build(model)))
    replicates: bool | None = adapted and (
        parse_replicate(replicate_adapters()) or optimizer_needs_replicas(model)
    )
    if not replicates and replicate_adapters() is None:
        replicates = None  # `compile` may choose to
    return {"resident": resident(), "replicate_adapters": replicates, "compile": compile()}


def expect_optimizer(model: nn.Module, cls: type) -> None:
    """Note what will step `model`, before it is sharded."""
    if reason := optimizer_hook.needs_plain_tensors(cls):
        _NEEDS[unwrap(model)] = f"{cls.__name__} {reason}"


def expect_recomputation(model: nn.Module) -> None:
    """Trainer turns it on in `train`, which may be after the model is sharded."""
    _RECOMPUTED.add(unwrap(model))


def will_recompute(model: nn.Module) -> bool:
    flags = (vars(module).get("gradient_checkpointing") for module in model.modules())
    return unwrap(model) in _RECOMPUTED or any(flags)


def optimizer_needs_replicas(model: nn.Module) -> bool:
    """Unless the user has said not to replicate."""
    said = replicate_adapters() is not None
    if unwrap(model) not in _NEEDS or (said and not parse_replicate(replicate_adapters())):
        return False
    logging.getLogger("fsdpfix").warning(
        "%s, so fsdpfix replicates the adapters on every rank, and shards only the base.",
        _NEEDS[unwrap(model)],
    )
    return True

"""Options for models that a host shards, since the host's own calls cannot carry them."""

import logging
import os
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..compat import fsdp1, meshes, tensors
from ..distributed.optimizers import Kind
from ..distributed.ranks import Ranks
from ..fsdp2.runtime import runtimes_in
from ..planning.sizes import parse_replicate
from ..unwrap import unwrap
from . import wrapped

chosen: dict[str, Any] = {}  # the arguments of `patch`
_NEEDS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # why its optimizer takes no shards
_ARGUMENTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()  # Trainer's


def resident() -> Any:
    return chosen.get("resident", os.environ.get("FSDPFIX_RESIDENT", False))


def replicate_adapters() -> Any:
    return chosen.get("replicate_adapters", os.environ.get("FSDPFIX_REPLICATE_ADAPTERS") or None)


def compile() -> Any:
    return chosen.get("compile", os.environ.get("FSDPFIX_COMPILE", False))


def for_model(model: nn.Module) -> dict[str, Any]:
    """Keywords of `apply_fsdp2`. A model without adapters, such as a critic, is all sharded."""
    adapted = isinstance(model, nn.Module) and wrapped.has_adapter_parameters(model)
    replicates: bool | None = adapted and (
        parse_replicate(replicate_adapters()) or optimizer_needs_replicas(model)
    )
    if not replicates and replicate_adapters() is None:
        replicates = None  # `compile` may choose to
    return {"resident": resident(), "replicate_adapters": replicates, "compile": compile()}


def expect_optimizer(model: nn.Module, optimizer: Kind, generation: int) -> None:
    """Note what will step `model`, before it is sharded. Every rank must call this."""
    model = unwrap(model)
    if runtimes_in(model) or fsdp1.units(model) or not wrapped.has_adapter_parameters(model):
        return
    reason, ranks, like = optimizer.known_objection(flat=False), Ranks.of_group(), None
    if generation == 2:
        mesh = meshes.api().DeviceMesh.from_group(ranks.shard_group, ranks.device.type)
        like = tensors.from_local(torch.empty(1), mesh, [meshes.shard(0)], torch.Size([ranks.size]))
    if reason := reason or optimizer.objection(ranks, like):
        _NEEDS[model] = f"{optimizer.cls.__name__} {reason}"


def expect_trainer(model: nn.Module, arguments: Any) -> None:
    """Trainer acts on some of them in `train`, which may be after the model is sharded."""
    _ARGUMENTS[unwrap(model)] = vars(arguments)


def trainer_will(model: nn.Module, *flags: str) -> bool:
    return any(map(_ARGUMENTS.get(unwrap(model), {}).get, flags))


def will_recompute(model: nn.Module) -> bool:
    is_on = any(vars(module).get("gradient_checkpointing") for module in model.modules())
    return is_on or trainer_will(model, "activation_checkpointing", "gradient_checkpointing")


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

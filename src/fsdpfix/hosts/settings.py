"""Options for the models that a host shards, since the host's own calls cannot pass them along.

They come from the arguments of `patch`, from environment variables, and from what the patches have
seen of a model's optimizer and Trainer before the model is sharded.
"""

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
from ..planning.sizes import parse_replicate, parse_resident
from ..unwrap import unwrap
from . import wrapped

chosen: dict[str, Any] = {}  # the arguments of `patch`
# For each model whose optimizer cannot step shards, the reason.
_OPTIMIZER_OBJECTIONS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_TRAINER_ARGUMENTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def resident() -> Any:
    return chosen.get("resident", os.environ.get("FSDPFIX_RESIDENT", False))


def replicate_adapters() -> Any:
    return chosen.get("replicate_adapters", os.environ.get("FSDPFIX_REPLICATE_ADAPTERS") or None)


def compile() -> Any:
    return chosen.get("compile", os.environ.get("FSDPFIX_COMPILE", False))


def for_model(model: nn.Module, *, lends_device: bool = False) -> dict[str, Any]:
    """Keyword arguments for `apply_fsdp2`.

    `replicate_adapters` is never true for a model without adapters, such as a critic, so one
    setting can serve all the models of a job. `lends_device` says that another engine uses the
    device's memory between steps, while the model stays there.
    """
    adapted = isinstance(model, nn.Module) and wrapped.has_adapter_parameters(model)
    replicates: bool | None = adapted and (
        parse_replicate(replicate_adapters()) or optimizer_needs_replicas(model)
    )
    if not replicates and replicate_adapters() is None:
        replicates = None  # leave it to `apply_fsdp2`, which may replicate them for `compile`
    keeps = resident()
    if parse_resident(keeps) is None and (
        lends_device or trainer_will(model, "vllm_enable_sleep_mode")
    ):
        keeps = False
        logging.getLogger("fsdpfix").warning(
            'fsdpfix: resident="auto" keeps nothing here, because a rollout engine takes the '
            'spare memory between steps. Give a size that it leaves free, such as "8GiB".'
        )
    return {"resident": keeps, "replicate_adapters": replicates, "compile": compile()}


def expect_optimizer(model: nn.Module, optimizer: Kind, generation: int) -> None:
    """Before `model` is sharded, record whether its optimizer cannot step sharded adapters.

    `generation` is the FSDP version, 1 or 2. Every rank must call this: it may run collectives.
    """
    model = unwrap(model)
    if runtimes_in(model) or fsdp1.units(model) or not wrapped.has_adapter_parameters(model):
        return
    reason, ranks, like = optimizer.known_objection(flat=False), Ranks.of_group(), None
    if generation == 2:
        mesh = meshes.api().DeviceMesh.from_group(ranks.shard_group, ranks.device.type)
        like = tensors.from_local(torch.empty(1), mesh, [meshes.shard(0)], torch.Size([ranks.size]))
    if reason := reason or optimizer.objection(ranks, like):
        _OPTIMIZER_OBJECTIONS[model] = f"{optimizer.cls.__name__} {reason}"


def expect_trainer(model: nn.Module, arguments: Any) -> None:
    """Record Trainer's arguments for `model`. Trainer applies some of them, such as
    `gradient_checkpointing`, only in `train`, which may come after the model is sharded."""
    _TRAINER_ARGUMENTS[unwrap(model)] = vars(arguments)


def trainer_will(model: nn.Module, *flags: str) -> bool:
    """Whether the Trainer that will train `model` has any of the arguments `flags` turned on."""
    return any(map(_TRAINER_ARGUMENTS.get(unwrap(model), {}).get, flags))


def will_recompute(model: nn.Module) -> bool:
    """Whether activation checkpointing is on in `model`, or its Trainer will turn it on."""
    is_on = any(vars(module).get("gradient_checkpointing") for module in model.modules())
    return is_on or trainer_will(model, "activation_checkpointing", "gradient_checkpointing")


def optimizer_needs_replicas(model: nn.Module) -> bool:
    """Whether to replicate the adapters for the optimizer's sake. If so, log the reason.

    False if the user has explicitly turned `replicate_adapters` off.
    """
    is_explicit = replicate_adapters() is not None
    if unwrap(model) not in _OPTIMIZER_OBJECTIONS or (
        is_explicit and not parse_replicate(replicate_adapters())
    ):
        return False
    logging.getLogger("fsdpfix").warning(
        "%s, so fsdpfix replicates the adapters on every rank, and shards only the base.",
        _OPTIMIZER_OBJECTIONS[unwrap(model)],
    )
    return True

"""Refusals that both generations of FSDP share. They change nothing."""

import difflib
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any, NoReturn

from torch import nn

from ..compat import fsdp_version, tensors
from ..errors import FsdpFixError
from ..planning import Plan, tree
from ..quantization import foreign, notes, shards
from . import consistency
from .ranks import Ranks


def as_keywords(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise FsdpFixError(f"fsdp_kwargs is a {type(given).__name__}. Pass a dict, or None.")
    return given or {}


def refuse_keyword(key: Any, known: Sequence[str], taker: str) -> NoReturn:
    near = difflib.get_close_matches(str(key), known, n=1)
    raise FsdpFixError(
        f"fsdp_kwargs has the keyword {key!r}, which {taker} does not take. "
        + (f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(known)}.")
    )


def require_classes(kwargs: Mapping[str, Any], generation: str, **classes: type) -> None:
    for key, cls in classes.items():
        if key in kwargs and not isinstance(kwargs[key], cls):
            raise FsdpFixError(f"{key} is {kwargs[key]!r}. Pass {generation}'s {cls.__name__}.")


def require_shardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if fsdp_version(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise FsdpFixError(
                f"{name or 'The model'} is already sharded or wrapped ({type(module).__name__}). "
                "Shard a model once, after adding its adapters."
            )
    for name, param in model.named_parameters():
        if tensors.is_dtensor(param) and not shards.is_early(param):
            raise FsdpFixError(
                f"{name} is already sharded (a DTensor). Pass a model whose parameters are whole; "
                "tensor parallelism is not supported."
            )
        if nn.parameter.is_lazy(param):
            raise FsdpFixError(f"{name} has no shape yet. Run one forward pass before sharding.")
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        raise FsdpFixError(
            f"The model is a {type(model).__name__}, which has no forward for FSDP to hook. "
            "Shard each of its members, or put it in a module that calls them."
        )
    adapters = tree.adapter_ids(tree.build(model))
    foreign.require_usable(
        model, any(p.requires_grad for p in model.parameters() if id(p) in adapters)
    )


def warn_of_quantization(model: nn.Module, replicated: Container[str], stacklevel: int) -> None:
    whole = notes.on_whole_weights(model, replicated)
    others = notes.on_foreign_layers, notes.on_experts, notes.on_fp8_adapters
    for note in filter(None, [whole, *(find(model) for find in others)]):
        warnings.warn(note, stacklevel=stacklevel)


def require_same_everywhere(model: nn.Module, plan: Plan, settings: str, ranks: Ranks) -> None:
    lines = consistency.describe(consistency.model_tensors(model))
    lines += [f"{name} replicated" for name in plan.replicated]
    lines += [f"a unit '{unit.name}' of {unit.numel} elements" for unit in reversed(plan.units)]
    consistency.require_same([*lines, settings], ranks)

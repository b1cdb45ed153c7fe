"""Refusals and warnings that `apply_fsdp1` and `apply_fsdp2` share. They change nothing."""

import difflib
import os
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from ..compat import fsdp2, fsdp_version, modules, tensors, wrappers
from ..errors import FsdpFixError, listed, warn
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
    """Refuse a keyword whose value is not of the class that `classes` gives for it."""
    for key, cls in classes.items():
        if key in kwargs and not isinstance(kwargs[key], cls):
            raise FsdpFixError(f"{key} is {kwargs[key]!r}. Pass {generation}'s {cls.__name__}.")


def require_shardable(model: nn.Module, *, takes_over: bool = False) -> None:
    """Refuse a model that FSDP cannot shard. With `takes_over`, it may already have DTensors, and
    units made by plain `fully_shard`."""
    for name, module in model.named_modules():
        may_be_unit = takes_over and any(map(fsdp2.is_stock_unit, wrappers.layers(module)))
        is_sharded = fsdp_version(module) and not may_be_unit
        if is_sharded or isinstance(module, nn.parallel.DistributedDataParallel):
            raise FsdpFixError(
                f"{name or 'The model'} is already sharded or wrapped ({type(module).__name__}). "
                "Shard a model once, after adding its adapters."
            )
    for name, param in model.named_parameters():
        if tensors.is_dtensor(param) and not (takes_over or shards.is_early(param)):
            raise FsdpFixError(
                f"{name} is already sharded (a DTensor). Pass a model whose parameters are plain "
                "tensors, or use apply_fsdp2."
            )
        if nn.parameter.is_lazy(param):
            raise FsdpFixError(f"{name} has no shape yet. Run one forward pass before sharding.")
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        raise FsdpFixError(
            f"The model is a {type(model).__name__}, which has no forward for FSDP to hook. "
            "Shard each of its members, or put it in a module that calls them."
        )
    adapters = tree.adapter_param_ids(model)
    foreign.require_usable(
        model, any(p.requires_grad for p in model.parameters() if id(p) in adapters)
    )


def warn_of_quantization(model: nn.Module, replicated: Container[str]) -> None:
    first = notes.on_full_weights(model, replicated)
    others = notes.on_foreign_layers, notes.on_experts
    for note in filter(None, [first, *(find(model) for find in others)]):
        warn(note)


def frozen_base(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters and the buffers outside adapters, which should be the same on all
    ranks.

    Adapters and other trained weights start at random, so it is no surprise if they differ.
    """
    named = (*modules.named_parameters(model), *model.named_buffers())
    adapters: set[int] = set()
    for module in filter(tree.holds_adapters, modules.walk(model)):
        for child in module.children():
            # PEFT's `BufferDict` is no torch dict, and is told by having no parameters.
            if isinstance(child, tree.DICTS) or next(child.parameters(), None) is None:
                adapters.update(map(id, (*child.parameters(), *child.buffers())))
    return {name: t for name, t in named if not (t.requires_grad or id(t) in adapters)}


def warn_of_replaced(names: Collection[str]) -> None:
    """Warn that these tensors of `frozen_base` were overwritten with the first rank's values."""
    # With this variable set, transformers loads the weights on the first rank alone, on purpose.
    if names and os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() not in ("1", "true"):
        warn(
            f"{listed(names)}: frozen, but not the same on every rank. All now have the first "
            "rank's values. If each rank is to keep its own, give them to apply_fsdp2 as "
            "ignored_params."
        )


def warn_of_rank_local(model: nn.Module, plan: Plan, local: set[nn.Parameter]) -> None:
    """Warn of trained adapters among the rank-local parameters, which are never averaged."""
    adapters = set(plan.adapters) if any(param.requires_grad for param in local) else ()
    named = modules.named_parameters(model)
    if names := [name for name, p in named if name in adapters and p.requires_grad and p in local]:
        warn(
            f"{listed(names)}: in ignored_params, so each rank trains its own. For one adapter "
            "that is the same on every rank, pass replicate_adapters=True instead."
        )


def require_same_everywhere(
    model: nn.Module,
    plan: Plan,
    settings: str,
    ranks: Ranks,
    local: Container[Tensor] = frozenset(),
) -> None:
    """Refuse unless all ranks have the same tensors' names, shapes and dtypes, plan and `settings`.

    The `local` tensors may differ between the ranks, except for the names of the trained ones.
    """
    named = consistency.model_tensors(model)
    lines = consistency.describe((name, value) for name, value in named if value not in local)
    lines += [f"its own {name}" for name, value in named if value in local and value.requires_grad]
    lines += [f"{name} replicated" for name in plan.replicated]
    lines += [f"a unit '{unit.name}' of {unit.numel} elements" for unit in reversed(plan.units)]
    consistency.require_same([*lines, settings], ranks)

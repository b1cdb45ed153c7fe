"""The stages of `apply_fsdp2`."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn

from ..compat import compiler, fsdp2, modules, stock_units, tensors
from ..distributed import checks, summary
from ..distributed.ranks import require_process_group
from ..engine import fsdp_flag, rank_local, replaced, start_values
from ..errors import FsdpFixError
from ..planning import Plan, plan_sharding, planner
from ..planning.config import read_config
from ..planning.sizes import parse_budget, parse_compile, parse_replicate
from ..quantization import packing, shards
from . import hooks, peft_hooks, rank_local_bases, units
from .model_parallel import first_rank, parallel_adapters, takeover
from .model_parallel import mesh_info as layouts
from .replicated import Replicated
from .runtime import Runtime

_M = TypeVar("_M", bound=nn.Module)
_MOST_REPLICATED = 2**26  # elements: 1 GiB a rank in float32, with gradients and Adam's state
_KEYWORDS = ("mesh", "mp_policy", "offload_policy", "reshard_after_forward", "shard_placement_fn")


def shard(
    model: _M,
    fsdp_kwargs: Mapping[str, Any] | None,
    config: Any,
    is_lora: bool | None,
    also_replicated: Collection[str],
    resident: bool | int | str,
    replicate_adapters: bool | None,
    compile: bool | str,
) -> _M:
    """`apply_fsdp2`, which also replicates the parameters that a host wants `also_replicated`."""
    supported = fsdp2.keywords()
    require_process_group("apply_fsdp2")
    own: set[nn.Parameter] = set()
    left_out: dict[str, nn.Parameter] = {}
    if isinstance(model, nn.Module) and isinstance(fsdp_kwargs, Mapping | None):
        takeover.reshard(model)
        own = rank_local.read(model, (fsdp_kwargs or {}).get("ignored_params"))
        left_out = takeover.left_out(model)
        own |= {param for param in left_out.values() if not param.requires_grad}
    layout = layouts.find(model, fsdp_kwargs, own)
    ranks = layout.ranks
    with ranks.raise_on_all_ranks("shard the model"):
        budget = parse_budget(resident)
        if mode := parse_compile(compile):
            compiler.require()
        replicate = parse_replicate(replicate_adapters)
        if mode and replicate_adapters is None and is_lora is not False:
            replicate = _has_small_adapters(model, config, is_lora)
        plan = plan_sharding(model, config, is_lora, replicate_adapters=replicate)
        given = takeover.settings(model, layout, checks.as_keywords(fsdp_kwargs))
        kwargs = _read_kwargs(given, supported, layout.mesh)
        _check_model(model, kwargs)
        takeover.require_plain_values(model, own)
        cuts = parallel_adapters.find(model, layout, own.__contains__)
        units.probe(cuts)
        plan = _adjust(plan, model, also_replicated, own, cuts)
    policy, reshard = kwargs.get("mp_policy"), kwargs.get("reshard_after_forward", True)
    prefetch = read_config(config).forward_prefetch
    settings = (
        f"param_dtype={getattr(policy, 'param_dtype', None)}, reshard_after_forward={reshard}, "
        f"forward_prefetch={prefetch}, resident={budget}, replicate_adapters={replicate}, "
        f"compile={mode}"
    )
    own_tensors = rank_local.with_buffers(model, own)
    parts = {name: p for name, p in modules.named_parameters(model) if p in cuts.shapes}
    checks.require_same_everywhere(
        model, planner.without(plan, parts), settings, ranks, {*own_tensors, *parts.values()}
    )
    rank_local_bases.check(model, own.__contains__, ranks)
    takeover.warn_of_trained([name for name, param in left_out.items() if param not in own])
    left_out.clear()  # or they would stay in memory while they are sharded

    tracker = replaced.Tracker(model)
    stock_units.undo(model)
    rank_local.mark(model, own, ranks)
    packing.prepare(model)
    parallel_adapters.install(model, cuts)
    checks.warn_of_replaced(first_rank.start_from(model, layout, own_tensors))
    checks.warn_of_rank_local(model, plan, own)
    unmarked = fsdp_flag.modules_to_unmark(model, plan)
    adapters = set(plan.adapters).intersection(plan.replicated)
    replicated = Replicated(model, ranks, kwargs if replicate else {}, adapters)
    checks.warn_of_quantization(model, set(plan.replicated).difference(also_replicated))
    whole = set(map(model.get_parameter, plan.replicated))
    parallel_adapters.cut_in_calls(model, cuts, whole.__contains__)
    shards.make_full(model, lambda p: p in whole and tensors.is_dtensor(p), ranks.device)
    replicated.move([model.get_parameter(name) for name in plan.replicated])
    units.make(model, plan, kwargs, cuts)
    tracker.finish(model)
    start_values.record_if_frozen(model)
    ranks.cpu_barrier(long_timeout=True)  # reading the weights may take one rank much longer
    fsdp_flag.remove(unmarked)
    step = Runtime(model, plan, layout, budget, replicated, mode)
    hooks.install(step, plan, reshards=reshard is not False)
    peft_hooks.install(step)
    for block, following in pairwise(step.block_numbers if prefetch else ()):
        if set_prefetch := getattr(block, "set_modules_to_forward_prefetch", None):  # torch 2.5
            set_prefetch([following])
    if ranks.is_first:
        _log(model, plan, layout, budget, policy)
    return model


def _has_small_adapters(model: nn.Module, config: Any, is_lora: bool | None) -> bool:
    """Sharded adapters cost the host more time than compiled blocks do."""
    if not plan_sharding(model, config, is_lora).adapters:
        return False
    whole = plan_sharding(model, config, is_lora, replicate_adapters=True).replicated
    return sum(model.get_parameter(name).numel() for name in whole) <= _MOST_REPLICATED


def _log(
    model: nn.Module, plan: Plan, layout: layouts.MeshInfo, budget: float, policy: Any
) -> None:
    replicas = layout.mesh.size() // layout.mesh.size(-1)
    mesh = summary.mesh_of(layout.ranks.size, replicas, layout.beside)
    base = summary.base_bytes(model, plan, getattr(policy, "param_dtype", None)) if budget else 0
    summary.log(model, "FSDP2", mesh, summary.units_of(plan), int(min(budget, base)))


def _adjust(
    plan: Plan,
    model: nn.Module,
    also_replicated: Collection[str],
    own: set[nn.Parameter],
    cuts: parallel_adapters.Cuts,
) -> Plan:
    named, layout = dict(modules.named_parameters(model)), cuts.layout
    plan = planner.with_replicated(
        plan, {name: model.get_parameter(name) for name in also_replicated}
    )
    plan = planner.without(plan, {name: param for name, param in named.items() if param in own})
    sharded = ((name, named[name]) for unit in plan.units for name in unit.parameters)
    experts = {n: p for n, p in sharded if layout.mesh_for(cuts.splits.get(p)) is not layout.mesh}
    return planner.with_experts(plan, model, experts)


def _read_kwargs(given: Any, supported: list[str], mesh: Any) -> dict[str, Any]:
    known = (*_KEYWORDS, "ignored_params")
    for key, value in given.items():
        if key not in known and (value or key not in supported):
            checks.refuse_keyword(key, known, "apply_fsdp2")
    kwargs = {key: given[key] for key in _KEYWORDS if given.get(key) is not None}
    if missing := [key for key in kwargs if key not in supported]:
        raise FsdpFixError(f"This torch's fully_shard has no {missing[0]}. Leave it out.")
    api = fsdp2.api()
    checks.require_classes(
        kwargs, "FSDP2", mp_policy=api.MixedPrecisionPolicy, offload_policy=api.OffloadPolicy
    )
    choose = kwargs.pop("shard_placement_fn", None)
    kwargs["mesh"] = mesh
    fsdp2.probe(kwargs)
    if choose is not None:
        kwargs["shard_placement_fn"] = fsdp2.placement_with_fallback(choose, mesh.size(-1))
    return kwargs


def _check_model(model: nn.Module, kwargs: dict[str, Any]) -> None:
    checks.require_shardable(model, takes_over=True)
    pins = getattr(kwargs.get("offload_policy"), "pin_memory", False)
    if pins and not all(param.is_meta for param in model.parameters()):
        torch.empty(1, device="cpu").pin_memory()  # without an accelerator it raises; let it be now
    override = getattr(kwargs.get("mp_policy"), "param_dtype_override_fn", None)
    for choose in filter(None, [kwargs.get("shard_placement_fn"), override]):
        for param in model.parameters():
            if param.ndim:
                choose(param)  # if it raises, let it be now

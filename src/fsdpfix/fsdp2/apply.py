"""The stages of `apply_fsdp2`: validate, plan, agree, shard and install.

The first three leave the model's weights as they are, and a refusal in them is raised on every
rank. Each stage passes on what it has found.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ..compat import compiler, fsdp2, modules, stock_units, tensors
from ..distributed import checks, summary
from ..distributed.ranks import require_process_group
from ..engine import fsdp_flag, materializing, rank_local, replaced, start_values
from ..errors import FsdpFixError
from ..planning import Plan, planner
from ..planning.config import read_config
from ..planning.sizes import parse_compile, parse_replicate, parse_resident
from ..quantization import packing, shards
from . import hooks, peft_hooks, rank_local_bases, sharding
from .model_parallel import first_rank, parallel_adapters, takeover
from .model_parallel.mesh_info import MeshInfo
from .model_parallel.mesh_info import find as find_mesh_info
from .model_parallel.parallel_adapters import ParallelParams
from .replicated import Replicated
from .runtime import build as build_runtime

MOST_REPLICATED = 2**26  # elements: 1 GiB a rank in float32, with gradients and Adam's state
_KEYWORDS = ("mesh", "mp_policy", "offload_policy", "reshard_after_forward", "shard_placement_fn")


@dataclass(frozen=True)
class Options:
    """The arguments of `apply_fsdp2`, as the user gave them."""

    fsdp_kwargs: Mapping[str, Any] | None = None
    config: Any = None
    is_lora: bool | None = None
    resident: bool | int | str = False
    replicate_adapters: bool | None = None
    compile: bool | str = False
    also_replicated: Collection[str] = ()  # names of parameters that a host keeps out of FSDP


@dataclass(frozen=True)
class _Validated:
    mesh_info: MeshInfo
    kwargs: dict[str, Any]  # for `fully_shard`
    rank_local: set[nn.Parameter]  # each rank's own: `ignored_params`, and frozen ones like them
    adopted: list[str]  # trained parameters that the model's earlier units had left out
    resident_bytes: float | None  # None for "auto"
    compile: bool | str


@dataclass(frozen=True)
class _Planned:
    plan: Plan
    replicates_adapters: bool
    parallel: ParallelParams
    forward_prefetch: bool


def shard(model: nn.Module, options: Options) -> None:
    fsdp2.keywords()  # refuses a torch without FSDP2
    require_process_group("apply_fsdp2")
    own, adopted = _find_rank_local(model, options.fsdp_kwargs)
    mesh_info = find_mesh_info(model, options.fsdp_kwargs, own)
    with mesh_info.ranks.raise_on_all_ranks("shard the model"):
        given = _validate(model, options, mesh_info, own, adopted)
        planned = _plan(model, options, given)
    _agree(model, given, planned)
    replicated = _shard(model, options, given, planned)
    _install(model, given, planned, replicated)
    if mesh_info.ranks.is_first:
        _log(model, given, planned.plan)


def _find_rank_local(model: Any, fsdp_kwargs: Any) -> tuple[set[nn.Parameter], list[str]]:
    """The parameters that are each rank's own, and the names of the trained ones that the model's
    own units had left out. The mesh cannot be found without the first."""
    if not (isinstance(model, nn.Module) and isinstance(fsdp_kwargs, Mapping | None)):
        return set(), []  # `_validate` refuses it, on every rank
    takeover.reshard(model)
    own = rank_local.read(model, (fsdp_kwargs or {}).get("ignored_params"))
    left_out = takeover.left_out(model)
    own |= {param for param in left_out.values() if not param.requires_grad}
    return own, [name for name, param in left_out.items() if param not in own]


def _validate(
    model: nn.Module,
    options: Options,
    mesh_info: MeshInfo,
    own: set[nn.Parameter],
    adopted: list[str],
) -> _Validated:
    if not isinstance(model, nn.Module):
        raise FsdpFixError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    resident_bytes = parse_resident(options.resident)
    if compile := parse_compile(options.compile):
        compiler.require()
    keywords = takeover.settings(model, mesh_info, checks.as_keywords(options.fsdp_kwargs))
    kwargs = _read_kwargs(keywords, fsdp2.keywords(), mesh_info.mesh)
    _check_model(model, kwargs)
    takeover.require_plain_values(model, own)
    return _Validated(mesh_info, kwargs, own, adopted, resident_bytes, compile)


def _plan(model: nn.Module, options: Options, given: _Validated) -> _Planned:
    named, mesh_info = dict(modules.named_parameters(model)), given.mesh_info
    survey = planner.Survey(model, options.config)
    plan, replicates = _plan_adapters(survey, options, given, named)
    parallel = parallel_adapters.find(model, mesh_info, given.rank_local.__contains__)
    sharding.probe(parallel)
    also_replicated = {name: model.get_parameter(name) for name in options.also_replicated}
    plan = planner.with_replicated(plan, also_replicated)
    plan = planner.without(plan, {name: p for name, p in named.items() if p in given.rank_local})
    experts = {
        name: named[name]
        for unit in plan.units
        for name in unit.parameters
        if mesh_info.mesh_for(parallel.splits.get(named[name])) is not mesh_info.mesh
    }
    plan = planner.with_experts(plan, model, experts)
    return _Planned(plan, replicates, parallel, read_config(options.config).forward_prefetch)


def _plan_adapters(
    survey: planner.Survey, options: Options, given: _Validated, named: Mapping[str, nn.Parameter]
) -> tuple[Plan, bool]:
    """The plan, and whether it replicates the adapters.

    Under `compile`, small ones are replicated by default: sharded adapters would take more CPU time
    than the compiled blocks do.
    """
    is_lora, replicates = options.is_lora, parse_replicate(options.replicate_adapters)
    plan = survey.plan(is_lora, replicate_adapters=replicates)
    may_choose = given.compile and options.replicate_adapters is None and is_lora is not False
    if may_choose and plan.adapters:
        other = survey.plan(is_lora, replicate_adapters=True)
        if sum(named[name].numel() for name in other.replicated) <= MOST_REPLICATED:
            return other, True
    return plan, replicates


def _agree(model: nn.Module, given: _Validated, planned: _Planned) -> None:
    """Refuse ranks that differ in their model, their plan or their settings."""
    ranks, kwargs = given.mesh_info.ranks, given.kwargs
    settings = (
        f"param_dtype={getattr(kwargs.get('mp_policy'), 'param_dtype', None)}, "
        f"reshard_after_forward={kwargs.get('reshard_after_forward', True)}, "
        f"forward_prefetch={planned.forward_prefetch}, resident={given.resident_bytes}, "
        f"replicate_adapters={planned.replicates_adapters}, compile={given.compile}"
    )
    # A factor that PEFT has sized for this rank's slice of a layer may differ in shape.
    shapes = planned.parallel.full_shapes
    slices = (
        {name: p for name, p in modules.named_parameters(model) if p in shapes} if shapes else {}
    )
    may_differ = {*rank_local.with_buffers(model, given.rank_local), *slices.values()}
    plan = planner.without(planned.plan, slices)
    checks.require_same_everywhere(model, plan, settings, ranks, may_differ)
    rank_local_bases.check(model, given.rank_local.__contains__, ranks)
    takeover.warn_of_trained(given.adopted)


def _shard(model: nn.Module, options: Options, given: _Validated, planned: _Planned) -> Replicated:
    """Start from the first rank's values, and make the units."""
    mesh_info, plan, parallel = given.mesh_info, planned.plan, planned.parallel
    ranks, own_tensors = mesh_info.ranks, rank_local.with_buffers(model, given.rank_local)
    tracker = replaced.Tracker(model)
    stock_units.undo(model)
    rank_local.mark(model, given.rank_local, ranks)
    packing.prepare(model)
    parallel_adapters.install(model, parallel)
    checks.warn_of_replaced(first_rank.start_from(model, mesh_info, own_tensors))
    checks.warn_of_rank_local(model, plan, given.rank_local)
    checks.warn_of_quantization(model, set(plan.replicated).difference(options.also_replicated))
    unmarked = fsdp_flag.modules_to_unmark(model, plan)

    policies = given.kwargs if planned.replicates_adapters else {}
    replicated = Replicated(model, ranks, policies, set(plan.adapters) & set(plan.replicated))
    in_no_unit = set(map(model.get_parameter, plan.replicated))
    parallel_adapters.split_during_calls(model, parallel, in_no_unit.__contains__)
    shards.make_full(model, lambda p: p in in_no_unit and tensors.is_dtensor(p), ranks.device)
    replicated.move([model.get_parameter(name) for name in plan.replicated])

    sharding.make_units(model, plan, given.kwargs, parallel)
    tracker.finish(model)
    start_values.record_if_frozen(model)
    ranks.cpu_barrier(long_timeout=True)  # reading the weights may take one rank much longer
    fsdp_flag.remove(unmarked)
    return replicated


def _install(
    model: nn.Module, given: _Validated, planned: _Planned, replicated: Replicated
) -> None:
    """Take over the passes from FSDP2's hooks, and wrap PEFT's methods."""
    plan, reshards = planned.plan, given.kwargs.get("reshard_after_forward") is not False
    runtime = build_runtime(
        model, plan, given.mesh_info, replicated, given.resident_bytes, given.compile
    )
    hooks.install(runtime, plan, reshards=reshards)
    peft_hooks.install(runtime)
    materializing.prepare(model)
    for block, following in pairwise(
        runtime.units.block_numbers if planned.forward_prefetch else ()
    ):
        if set_prefetch := getattr(block, "set_modules_to_forward_prefetch", None):  # torch 2.5
            set_prefetch([following])


def _log(model: nn.Module, given: _Validated, plan: Plan) -> None:
    mesh_info, budget = given.mesh_info, given.resident_bytes
    replicas = mesh_info.mesh.size() // mesh_info.mesh.size(-1)
    mesh = summary.mesh_of(mesh_info.ranks.size, replicas, mesh_info.model_meshes)
    dtype = getattr(given.kwargs.get("mp_policy"), "param_dtype", None)
    base = summary.base_bytes(model, plan, dtype) if budget else 0
    summary.log(model, "FSDP2", mesh, summary.units_of(plan), int(min(budget or 0, base)))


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
    """Also try what `fully_shard` would do, so that it raises before the model is changed."""
    checks.require_shardable(model, takes_over=True)
    pins = getattr(kwargs.get("offload_policy"), "pin_memory", False)
    if pins and not all(param.is_meta for param in model.parameters()):
        torch.empty(1, device="cpu").pin_memory()  # raises without an accelerator
    override = getattr(kwargs.get("mp_policy"), "param_dtype_override_fn", None)
    for choose in filter(None, [kwargs.get("shard_placement_fn"), override]):
        for param in model.parameters():
            if param.ndim:
                choose(param)

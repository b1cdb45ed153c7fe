"""`apply_fsdp2`."""

import importlib
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..common import fsdp_flag, replaced, start_values
from ..compat import fsdp2
from ..distributed import checks, consistency
from ..distributed.ranks import Ranks, device_type_for, require_process_group
from ..errors import FsdpFixError
from ..planning import plan_sharding
from ..planning.config import read_config
from ..planning.planner import with_replicated
from ..planning.sizes import parse_budget, parse_replicate
from ..quantization import packing, shards
from . import hooks, peft_hooks, units
from .replicated import Replicated
from .step import Step

_M = TypeVar("_M", bound=nn.Module)
_KEYWORDS = ("mesh", "mp_policy", "offload_policy", "reshard_after_forward", "shard_placement_fn")


def apply_fsdp2(
    model: _M,
    fsdp_kwargs: Mapping[str, Any] | None = None,
    config: Any = None,
    is_lora: bool | None = None,
    *,
    resident: bool | int | str = False,
    replicate_adapters: bool = False,
) -> _M:
    """Shard `model` in place with FSDP2, and return it. Every rank must call this.

    Args:
        model: any module. Add its adapters first, and build the optimizer afterwards.
        fsdp_kwargs: `fully_shard`'s `mesh`, `mp_policy`, `offload_policy`,
            `reshard_after_forward` and `shard_placement_fn`. None means the default.
        config: verl's FSDP config (`wrap_policy`, `forward_prefetch`), or None.
        is_lora: as for `plan_sharding`.
        resident: keep frozen weights unsharded between steps: True for all of them, or a budget
            for each rank, in bytes or as "8GiB".
        replicate_adapters: shard only the base. The adapters, and whatever is trained beside them,
            stay the plain parameters that they are, whole on every rank.

    Raises:
        FsdpFixError: on every rank, before anything is changed.
    """
    return shard(model, fsdp_kwargs, config, is_lora, (), resident, replicate_adapters)


def shard(
    model: _M,
    fsdp_kwargs: Mapping[str, Any] | None,
    config: Any,
    is_lora: bool | None,
    ignored: Collection[str],
    resident: bool | int | str,
    replicate_adapters: bool,
) -> _M:
    """`apply_fsdp2`, which also replicates the parameters that a host has `ignored`."""
    supported = fsdp2.keywords()
    require_process_group("apply_fsdp2")
    mesh = find_mesh(model, fsdp_kwargs)
    ranks = Ranks.of_mesh(mesh)
    with ranks.raise_on_all_ranks("shard the model"):
        kwargs = _read_kwargs(fsdp_kwargs, supported, mesh)
        budget = parse_budget(resident)
        replicate = parse_replicate(replicate_adapters)
        plan = plan_sharding(model, config, is_lora, replicate_adapters=replicate)
        plan = with_replicated(plan, {name: model.get_parameter(name) for name in ignored})
        _check_model(model, kwargs)
    policy, reshard = kwargs.get("mp_policy"), kwargs.get("reshard_after_forward", True)
    prefetch = read_config(config).forward_prefetch
    settings = (
        f"param_dtype={getattr(policy, 'param_dtype', None)}, reshard_after_forward={reshard}, "
        f"forward_prefetch={prefetch}, resident={budget}, replicate_adapters={replicate}"
    )
    checks.require_same_everywhere(model, plan, settings, ranks)

    packing.prepare(model)
    consistency.start_from_first_rank([t for _, t in consistency.model_tensors(model)], ranks)
    unmarked = fsdp_flag.modules_to_unmark(model, plan)
    adapters = set(plan.adapters).intersection(plan.replicated)
    replicated = Replicated(model, ranks, kwargs if replicate else {}, adapters)
    checks.warn_of_quantization(model, set(plan.replicated).difference(ignored), stacklevel=4)
    if early := set(filter(shards.is_early, map(model.get_parameter, plan.replicated))):
        shards.make_whole(model, early.__contains__, ranks.device)
    replicated.move([model.get_parameter(name) for name in plan.replicated])
    tracker = replaced.Tracker(model)
    units.make(model, plan, kwargs, ranks)
    tracker.finish(model)
    start_values.record_if_frozen(model)
    ranks.host_barrier(long_timeout=True)  # reading the weights may take one rank much longer
    fsdp_flag.remove(unmarked)
    step = Step(model, plan, ranks, budget, replicated)
    hooks.install(step, plan, reshards=reshard is not False)
    peft_hooks.install(step)
    for block, following in pairwise(step.block_numbers if prefetch else ()):
        if set_prefetch := getattr(block, "set_modules_to_forward_prefetch", None):  # torch 2.5
            set_prefetch([following])
    return model


def find_mesh(model: nn.Module | None, fsdp_kwargs: Any) -> Any:
    meshes = importlib.import_module("torch.distributed.device_mesh")
    mesh = fsdp_kwargs.get("mesh") if isinstance(fsdp_kwargs, Mapping) else None
    if mesh is None:
        return meshes.init_device_mesh(device_type_for(model), (dist.get_world_size(),))
    if not isinstance(mesh, meshes.DeviceMesh) or mesh.ndim > 2:
        raise FsdpFixError(
            f"mesh is {mesh!r}. Pass a DeviceMesh of one dimension, or of two (replicate, shard)."
        )
    if mesh.ndim == 2 and mesh.mesh_dim_names is None:
        raise FsdpFixError(
            "The 2-D mesh has no names. Pass mesh_dim_names=('replicate', 'shard') when making it."
        )
    return mesh


def _read_kwargs(given: Any, supported: list[str], mesh: Any) -> dict[str, Any]:
    given = checks.as_keywords(given)
    for key, value in given.items():
        if key not in _KEYWORDS and (value or key not in (*supported, "ignored_params")):
            checks.refuse_keyword(key, _KEYWORDS, "apply_fsdp2")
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
    checks.require_shardable(model)
    pins = getattr(kwargs.get("offload_policy"), "pin_memory", False)
    if pins and not all(param.is_meta for param in model.parameters()):
        torch.empty(1, device="cpu").pin_memory()  # without an accelerator it raises; let it be now
    override = getattr(kwargs.get("mp_policy"), "param_dtype_override_fn", None)
    for choose in filter(None, [kwargs.get("shard_placement_fn"), override]):
        for param in model.parameters():
            if param.ndim:
                choose(param)  # if it raises, let it be now

"""The stages of `apply_fsdp1`: validate, plan, agree, shard and install."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..compat import autograd, fsdp1, modules, subclasses, tensors
from ..distributed import checks, clip, cpu_group, replication, summary
from ..distributed.ranks import Ranks, current_device, device_type_for, require_process_group
from ..engine import fsdp_flag, replaced, start_values
from ..errors import FsdpFixError
from ..planning import Plan, plan_sharding
from ..planning.backward import units_that_start_graph
from ..planning.config import read_config
from ..quantization import packing
from . import hooks, wrapping
from .flat_param import FlatGroup, FlatParam, Place
from .listener import Listener
from .param_init import ParamInit
from .policy import Policy
from .schedule import Schedule

# FSDP1's keywords that apply_fsdp1 carries out itself, and does not pass on.
_HANDLED_HERE = ("auto_wrap_policy", "param_init_fn", "sync_module_states")
# What these name is replicated: in no flat parameter, but broadcast and averaged.
_IGNORED = ("ignored_modules", "ignored_states", "ignored_parameters")


@dataclass(frozen=True)
class _Options:
    """The arguments of `apply_fsdp1`, once they have been checked."""

    kwargs: dict[str, Any]  # for each FSDP1 wrapper
    config: Any
    param_init_fn: Callable[[nn.Module], None] | None
    ignored: list[Iterable[Any]]  # the values of the `_IGNORED` keywords
    ranks: Ranks


def shard(
    model: nn.Module, fsdp_kwargs: Mapping[str, Any] | None, config: Any, is_lora: bool | None
) -> nn.Module:
    """Carry out `apply_fsdp1`, and return the root's wrapper."""
    options = _validate(model, fsdp_kwargs, config)
    plan, also_replicated = _plan(model, options, is_lora)
    _agree(model, plan, options)
    # Up to here, nothing has changed the model.
    packing.prepare(model)
    above, beside = _outside_units(model, plan)
    schedule = _shard(model, plan, also_replicated, options)
    _install(schedule, above, beside)
    root, ranks = schedule.root.wrapper, options.ranks
    if ranks.is_first:
        mesh = summary.mesh_of(ranks.size, ranks.size // ranks.shard_group.size())
        summary.log(root, f"FSDP1 ({root.sharding_strategy.name})", mesh, summary.units_of(plan))
    return root


# Validate


def _validate(model: nn.Module, fsdp_kwargs: Any, config: Any) -> _Options:
    """Check the keywords, fill in their defaults, and find the ranks that they imply."""
    require_process_group("apply_fsdp1")
    given = _read_kwargs(fsdp_kwargs)
    kwargs = {key: value for key, value in given.items() if key not in (*_HANDLED_HERE, *_IGNORED)}
    kwargs.setdefault("use_orig_params", True)
    if "device_id" not in kwargs:
        kwargs["device_id"] = _default_device(model, kwargs)
    groups, device = wrapping.probe(kwargs)
    cpu_group.inherit_timeout(groups, device)
    is_hybrid = len(groups) > 1
    if is_hybrid and "device_mesh" not in kwargs:
        kwargs["process_group"] = groups[::-1]  # FSDP1 takes the group that shards first
    if config is None and (policy := given.get("auto_wrap_policy")):
        config = policy.config
    ranks = Ranks(groups, groups[-1], device, groups[0].rank() if is_hybrid else 0)
    ignored = [given[key] for key in _IGNORED if key in given]
    return _Options(kwargs, config, given.get("param_init_fn"), ignored, ranks)


def _read_kwargs(given: Any) -> dict[str, Any]:
    given = checks.as_keywords(given)
    known = [*wrapping.keywords(), *_IGNORED]
    # `backward_prefetch=None` turns prefetching off. For any other keyword, None is the default.
    kwargs = {k: v for k, v in given.items() if v is not None or k == "backward_prefetch"}
    for key in kwargs:
        if key not in known:
            checks.refuse_keyword(key, known, f"FSDP1 in torch {torch.__version__}")
    if not isinstance(kwargs.get("auto_wrap_policy"), Policy | None):
        raise FsdpFixError(
            "apply_fsdp1 chooses the units itself, so it takes no auto_wrap_policy. Leave it out, "
            "and name classes or a size in config if you need to."
        )
    api = fsdp1.api()
    checks.require_classes(
        kwargs,
        "FSDP1",
        mixed_precision=api.MixedPrecision,
        cpu_offload=api.CPUOffload,
        sharding_strategy=api.ShardingStrategy,
    )
    return kwargs


def _default_device(model: nn.Module, kwargs: dict[str, Any]) -> torch.device:
    group = kwargs.get("process_group")
    group = group[0] if isinstance(group, tuple) else group
    group = group if isinstance(group, dist.ProcessGroup) else None  # the probe refuses the rest
    mesh_device = getattr(kwargs.get("device_mesh"), "device_type", None)
    return current_device(mesh_device or device_type_for(model, group))


# Plan


def _plan(model: nn.Module, options: _Options, is_lora: bool | None) -> tuple[Plan, set[str]]:
    """Return the plan, and the names of the parameters that the user keeps out of its units."""
    with options.ranks.raise_on_all_ranks("shard the model"):
        plan = plan_sharding(model, options.config, is_lora)
        checks.require_shardable(model)
        states = [state for given in options.ignored for state in given]
        ids = {id(p) for s in states for p in (s.parameters() if isinstance(s, nn.Module) else [s])}
        names = {name for name, param in modules.named_parameters(model) if id(param) in ids}
        if not options.kwargs["use_orig_params"]:
            _refuse_hooks(model, {*names, *plan.replicated})
    return plan, names


def _refuse_hooks(model: nn.Module, replicated: set[str]) -> None:
    for name, param in modules.named_parameters(model):
        if param.requires_grad and autograd.has_hooks(param) and name not in replicated:
            raise FsdpFixError(
                f"{name} has a hook on its gradient, which use_orig_params=False would drop. "
                "Use apply_fsdp2."
            )


def _outside_units(model: nn.Module, plan: Plan) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules above the units, and their other children. Both compute with the root's weights,
    and a user may call them without going through the root's wrapper."""
    names = [unit.name for unit in plan.units[1:]]
    units = set(map(model.get_submodule, names))
    above, children = modules.above_and_beside(model, names)
    taken = {*above, *units}
    return (
        [module for module in above if module not in units],
        [child for child in children if child not in taken],
    )


# Agree


def _agree(model: nn.Module, plan: Plan, options: _Options) -> None:
    """Refuse unless all ranks have the same model, plan and settings."""
    kwargs, prefetch = options.kwargs, read_config(options.config).forward_prefetch
    settings = [f"{key}={kwargs.get(key)}" for key in ("sharding_strategy", "use_orig_params")]
    settings += [f"{kwargs.get('mixed_precision')}", f"{prefetch}"]
    checks.require_same_everywhere(model, plan, ", ".join(settings), options.ranks)


# Shard


def _shard(model: nn.Module, plan: Plan, also_replicated: set[str], options: _Options) -> Schedule:
    """Give every rank the first rank's weights, and put FSDP1's wrappers around the units."""
    init = ParamInit(model, options.param_init_fn, options.ranks)
    unmarked = fsdp_flag.modules_to_unmark(model, plan)
    tracker = replaced.Tracker(model)
    names = _replicated_names(model, {*plan.replicated, *also_replicated})
    checks.warn_of_quantization(model, set(names) - also_replicated)
    may_train = units_that_start_graph(model, plan)
    replicated = init.parameters(names)
    replication.move(replicated, options.ranks.device)
    units = _wrap_units(model, plan, set(names), may_train, init, options)
    fsdp_flag.remove(unmarked)
    tracker.finish(units[""].wrapper)
    checks.warn_of_replaced(init.replaced)
    return Schedule(units, replicated, options.ranks)


def _replicated_names(model: nn.Module, chosen: set[str]) -> list[str]:
    """The `chosen` parameters and those that FSDP1 cannot flatten, in the model's order."""
    fp8 = set(map(id, packing.scaled_parameters(model)))  # the weights and their scales
    return [
        name
        for name, p in modules.named_parameters(model)
        if name in chosen or id(p) in fp8 or not p.is_floating_point() or subclasses.is_wrapper(p)
    ]


def _wrap_units(
    model: nn.Module,
    plan: Plan,
    replicated: set[str],
    may_train: set[str],
    init: ParamInit,
    options: _Options,
) -> dict[str, FlatGroup]:
    """Fill and shard one unit at a time, the innermost first, so that a rank which started on meta
    never holds more than one unit's full weights. Return the units by name, the root first."""
    targets = {unit.name: model.get_submodule(unit.name) for unit in plan.units}
    places = _places(model, targets.values())
    all_stay = fsdp1.skips_reshard_after_forward(options.kwargs.get("sharding_strategy"))
    units = {}
    for entry in reversed(plan.units):
        names = [name for name in entry.parameters if name not in replicated]
        if not names and entry.name:
            continue
        wrappers, flats = _wrap_by_kind(targets[entry.name], names, init, options)
        # Backward needs the head and the last unit first.
        stays = all_stay or entry.kind == "head" or entry is plan.units[-1]
        units[entry.name] = FlatGroup(entry.kind, wrappers, flats, stays, entry.name in may_train)
        for parent, name in places[targets[entry.name]]:
            setattr(parent, name, wrappers[0])
    return dict(reversed(units.items()))


def _places(model: nn.Module, targets: Iterable[nn.Module]) -> dict[nn.Module, list[Place]]:
    """Each target's parents, with its name in each."""
    places: dict[nn.Module, list[Place]] = {target: [] for target in targets}
    for parent in modules.walk(model):
        for name, child in modules.children(parent):
            if child in places:
                places[child].append((parent, name))
    return places


def _wrap_by_kind(
    module: nn.Module, names: list[str], init: ParamInit, options: _Options
) -> tuple[list[Any], list[FlatParam]]:
    """Nest one wrapper for each kind of parameter, and return them with the outermost first.

    The members of a flat parameter must agree in `requires_grad`, in dtype, and in whether mixed
    precision casts them. Trained kinds go outermost. A root without parameters gets one wrapper.
    """
    policy, device = options.kwargs.get("mixed_precision"), options.ranks.device
    kinds: dict[tuple[bool, bool, str], list[nn.Parameter]] = {}
    for name, param in zip(names, init.parameters(names), strict=True):
        exempt = wrapping.keeps_precision(init.module_of(name), policy) or tensors.is_packed(param)
        kinds.setdefault((param.requires_grad, not exempt, str(param.dtype)), []).append(param)
    wrappers, flats = [], []
    for (_, casts, _), members in sorted(kinds.items()) or [((False, False, ""), [])]:
        # Weights on the CPU are sharded there, so that only the shard goes to the device.
        if not all(param.is_cpu for param in members):
            replication.move(members, device)
        module = wrapping.wrap(module, members, options.kwargs, device)
        wrappers.append(module)
        flats += [FlatParam(module, casts)] if members else []
    return wrappers[::-1], flats[::-1]


# Install


def _install(schedule: Schedule, above: list[nn.Module], beside: list[nn.Module]) -> None:
    """Connect the wrappers, the model's methods, autograd and optimizers to `schedule`."""
    root = schedule.root.wrapper
    wrapping.attach(schedule)
    # The schedule refers to the root, so the listener lives as long as any part that can run.
    vars(root)["fsdpfix_listener"] = Listener(schedule)
    wrapping.lazy_init(root, schedule.flats)
    hooks.install(schedule, above, beside)
    clip.remember(root)
    start_values.record_if_frozen(root)

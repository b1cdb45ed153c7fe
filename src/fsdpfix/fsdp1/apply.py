"""`apply_fsdp1`."""

from collections.abc import Iterable, Mapping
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
from .flat_group import FlatGroup
from .flat_param import FlatParam
from .param_init import ParamInit
from .policy import Policy
from .schedule import Schedule
from .uncalled import Place

# Keywords that apply_fsdp1 carries out itself.
_OURS = ("auto_wrap_policy", "param_init_fn", "sync_module_states")
_IGNORED = ("ignored_modules", "ignored_states", "ignored_parameters")


def shard(
    model: nn.Module, fsdp_kwargs: Mapping[str, Any] | None, config: Any, is_lora: bool | None
) -> nn.Module:
    """Carry out `apply_fsdp1`, and return the root's wrapper."""
    require_process_group("apply_fsdp1")
    given = _read_kwargs(fsdp_kwargs)
    kwargs, ranks = _probe(model, given)
    if policy := given.get("auto_wrap_policy"):
        config = policy.config if config is None else config
    with ranks.raise_on_all_ranks("shard the model"):
        plan = plan_sharding(model, config, is_lora)
        checks.require_shardable(model)
        ignored = _ignored(model, given)
        if not kwargs["use_orig_params"]:
            _refuse_hooks(model, {*ignored, *plan.replicated})
    settings = [f"{key}={kwargs.get(key)}" for key in ("sharding_strategy", "use_orig_params")]
    settings += [f"{kwargs.get('mixed_precision')}", f"{read_config(config).forward_prefetch}"]
    checks.require_same_everywhere(model, plan, ", ".join(settings), ranks)
    packing.prepare(model)
    init = ParamInit(model, given.get("param_init_fn"), ranks)

    above_units, beside = _outside_units(model, plan)
    unmarked = fsdp_flag.modules_to_unmark(model, plan)
    tracker = replaced.Tracker(model)
    units, replicated = _wrap(model, plan, kwargs, init, ignored, ranks)
    fsdp_flag.remove(unmarked)
    root = units[""].wrapper
    tracker.finish(root)
    checks.warn_of_replaced(init.replaced)
    schedule = Schedule(units, replicated, ranks)
    wrapping.lazy_init(root, schedule.flats)
    hooks.install(schedule, above_units, beside)
    clip.remember(root)
    start_values.record_if_frozen(root)
    if ranks.is_first:
        mesh = summary.mesh_of(ranks.size, ranks.size // ranks.shard_group.size())
        how = f"FSDP1 ({units[''].wrapper.sharding_strategy.name})"
        summary.log(root, how, mesh, summary.units_of(plan))
    return root


def _read_kwargs(given: Any) -> dict[str, Any]:
    given = checks.as_keywords(given)
    known = [*wrapping.keywords(), *_IGNORED]
    # None is FSDP1's way to turn prefetching off. For the others it means the default.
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


def _probe(model: nn.Module, given: dict[str, Any]) -> tuple[dict[str, Any], Ranks]:
    """The keywords for each wrapper, and the ranks that they imply."""
    kwargs = {key: value for key, value in given.items() if key not in (*_OURS, *_IGNORED)}
    kwargs.setdefault("use_orig_params", True)
    if "device_id" not in kwargs:
        mesh = kwargs.get("device_mesh")
        group = kwargs.get("process_group")
        group = group[0] if isinstance(group, tuple) else group
        group = group if isinstance(group, dist.ProcessGroup) else None  # FSDP1 objects below
        kind = getattr(mesh, "device_type", None) or device_type_for(model, group)
        kwargs["device_id"] = current_device(kind)
    groups, device = wrapping.probe(kwargs)
    cpu_group.inherit_timeout(groups, device)
    if len(groups) > 1 and "device_mesh" not in kwargs:
        kwargs["process_group"] = groups[::-1]
    return kwargs, Ranks(groups, groups[-1], device, groups[0].rank() if len(groups) > 1 else 0)


def _ignored(model: nn.Module, given: dict[str, Any]) -> set[str]:
    states = [state for key in _IGNORED for state in given.get(key, ())]
    ids = {id(p) for s in states for p in (s.parameters() if isinstance(s, nn.Module) else [s])}
    return {name for name, param in modules.named_parameters(model) if id(param) in ids}


def _refuse_hooks(model: nn.Module, whole: set[str]) -> None:
    for name, param in modules.named_parameters(model):
        if param.requires_grad and autograd.has_hooks(param) and name not in whole:
            raise FsdpFixError(
                f"{name} has a hook on its gradient, which use_orig_params=False would drop. "
                "Use apply_fsdp2."
            )


def _outside_units(model: nn.Module, plan: Plan) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules above the units, and their other children, which use the root's weights."""
    names = [unit.name for unit in plan.units[1:]]
    units = set(map(model.get_submodule, names))
    above, children = modules.above_and_beside(model, names)
    taken = {*above, *units}
    return (
        [module for module in above if module not in units],
        [child for child in children if child not in taken],
    )


def _wrap(
    model: nn.Module,
    plan: Plan,
    kwargs: dict[str, Any],
    init: ParamInit,
    ignored: set[str],
    ranks: Ranks,
) -> tuple[dict[str, FlatGroup], list[nn.Parameter]]:
    """Wrap the innermost units first, so that a rank never holds more than one of them whole."""
    named = dict(modules.named_parameters(model))
    whole = {*plan.replicated, *ignored}
    scaled = set(map(id, packing.scaled_parameters(model)))  # FP8 weights and their scales
    whole |= {name for name, p in named.items() if id(p) in scaled or not _can_flatten(p)}
    checks.warn_of_quantization(model, whole - ignored)
    may_train = units_that_start_graph(model, plan)
    names = [name for name in named if name in whole]
    del named  # it would keep the unsharded weights alive
    replicated = init.parameters(names)
    replication.move(replicated, ranks.device)
    targets = {unit.name: model.get_submodule(unit.name) for unit in plan.units}
    places = _places(model, targets.values())
    units = {}
    for entry in reversed(plan.units):
        names = [name for name in entry.parameters if name not in whole]
        if not names and entry.name:
            continue
        params = init.parameters(names)
        exempt = [
            wrapping.keeps_precision(init.module_of(name), kwargs.get("mixed_precision"))
            for name in names
        ]
        wrappers, flats = _stack(targets[entry.name], params, exempt, kwargs, ranks.device)
        stays = entry.kind == "head" or entry is plan.units[-1]
        stays |= fsdp1.skips_reshard_after_forward(kwargs.get("sharding_strategy"))
        unit = FlatGroup(entry.kind, wrappers[-1], flats, stays, entry.name in may_train)
        for wrapper in wrappers:
            vars(wrapper)["fsdpfix"] = unit
        for parent, name in places[targets[entry.name]]:
            setattr(parent, name, unit.wrapper)
        units[entry.name] = unit
    return dict(reversed(units.items())), replicated


def _can_flatten(param: nn.Parameter) -> bool:
    return param.is_floating_point() and not subclasses.is_wrapper(param)


def _places(model: nn.Module, targets: Iterable[nn.Module]) -> dict[nn.Module, list[Place]]:
    """Each target's parents, with its name there."""
    found: dict[nn.Module, list[Place]] = {target: [] for target in targets}
    for parent in modules.walk(model):
        for name, child in modules.children(parent):
            if child in found:
                found[child].append((parent, name))
    return found


def _stack(
    module: nn.Module,
    params: list[nn.Parameter],
    exempt: list[bool],
    kwargs: dict[str, Any],
    device: torch.device,
) -> tuple[list[Any], list[FlatParam]]:
    """One wrapper for each kind of parameter, the trainable ones outermost."""
    kinds: dict[tuple[bool, bool, str], list[nn.Parameter]] = {}
    for param, keeps in zip(params, exempt, strict=True):
        casts = not keeps and not tensors.is_packed(param)
        kinds.setdefault((param.requires_grad, casts, str(param.dtype)), []).append(param)
    wrappers, flats = [], []
    for (_, casts, _), members in sorted(kinds.items()) or [((False, False, ""), [])]:
        if not all(param.is_cpu for param in members):  # or only the shard goes to the device
            replication.move(members, device)
        module = wrapping.wrap(module, members, kwargs, device)
        wrappers.append(module)
        flats += [FlatParam(module, casts)] if members else []
    return wrappers, flats[::-1]

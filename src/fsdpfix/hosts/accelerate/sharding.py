"""Carrying out the settings of accelerate's FSDP plugin with `apply_fsdp2` or `apply_fsdp1`."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ...compat import fsdp2, modules, stock_units, tensors, watching
from ...distributed import consistency
from ...distributed.ranks import Ranks
from ...errors import FsdpFixError, warn
from ...fsdp1 import packed
from ...fsdp1.policy import Policy
from ...planning import plan_sharding, tree
from ...planning.config import CLASSES
from ...planning.sizes import parse_compile
from ...quantization import foreign, fp8
from ...weights.adapters import adalora
from ...weights.loading.first_rank import weights_from_first_rank
from ...wrap import apply_fsdp1, shard
from .. import presharded, settings, wrapped
from . import axolotl_limits

_FSDP1_KEYWORDS = "cpu_offload backward_prefetch forward_prefetch param_init_fn"


def with_fsdp2(accelerator: Any, model: nn.Module, for_axolotl: bool = False) -> nn.Module | None:
    """Shard `model` as the plugin asks. Return None if the host should shard it instead."""
    plugin = accelerator.state.fsdp_plugin
    ignored = _ignored(plugin, model)
    if not _is_ours(model, ignored):
        return None
    host = "axolotl" if for_axolotl else "accelerate"
    if accelerator.mixed_precision == "fp8":
        return _leave(host, "it uses fp8")
    if for_axolotl:  # axolotl has chosen the dtypes itself, so nothing is upcast
        if feature := axolotl_limits.feature(accelerator, model):
            return _leave(host, f"it uses {feature}")
        pins = os.environ.get("FSDP_CPU_OFFLOAD_PIN_MEMORY", "").lower() != "false"
        if not pins and hasattr(plugin.cpu_offload, "pin_memory"):
            plugin.cpu_offload.pin_memory = False
    elif not any(hasattr(p, "bnb_quantized") for p in model.parameters()):  # as accelerate decides
        _upcast(accelerator, model)
    kwargs = _fsdp2_kwargs(accelerator, model)
    from_first = plugin.cpu_ram_efficient_loading and not (
        _is_quantized(model) or presharded.is_presharded(model)
    )
    if from_first or any(param.requires_grad for param in ignored.values()):
        _require_replicas(plugin, model, ignored)
    elif ignored:  # all frozen, and they may differ between the ranks, so keep them rank-local
        for param in ignored.values():
            param.data = param.data.to(accelerator.device)
        kwargs["ignored_params"], ignored = set(ignored.values()), {}
    loading: Any = nullcontext()
    if from_first:
        offload = isinstance(plugin.cpu_offload, fsdp2.api().CPUOffloadPolicy)
        loading = weights_from_first_rank(model, Ranks.of_mesh(kwargs["mesh"]), offload)
    options = settings.for_model(model)
    # If plain FSDP2 already shards the root and every trained weight, it is correct as it is.
    runs_as_it_is = fsdp2.is_unit(model) and not presharded.unowned(model)
    try:
        with loading:
            return shard(model, kwargs, _config(plugin, model), None, [*ignored], **options)
    except FsdpFixError as refusal:
        if not runs_as_it_is:
            raise
        return _leave(host, f"apply_fsdp2 refuses it: {str(refusal).rstrip('.')}")


def _leave(host: str, reason: str) -> Any:
    """Warn that `host` will shard the model, and return None."""
    warn(f"fsdpfix leaves this model to {host}'s own sharding, because {reason}.")


def _fsdp2_kwargs(accelerator: Any, model: nn.Module) -> dict[str, Any]:
    plugin = accelerator.state.fsdp_plugin
    if stock_units.units(
        model
    ):  # a presharded model keeps its policies, unless the plugin sets one
        offloads = isinstance(plugin.cpu_offload, fsdp2.api().CPUOffloadPolicy)
        casts = getattr(plugin.mixed_precision_policy, "param_dtype", None) is not None
        return {
            "mp_policy": plugin.mixed_precision_policy if casts else None,
            "offload_policy": plugin.cpu_offload if offloads else None,
        }
    return {
        "mesh": _mesh(accelerator),
        "mp_policy": plugin.mixed_precision_policy or None,
        "offload_policy": plugin.cpu_offload or None,
        "reshard_after_forward": plugin.reshard_after_forward,
    }


def _is_quantized(model: nn.Module) -> bool:
    """transformers loads a quantised model on every rank, even under
    `cpu_ram_efficient_loading`."""
    return (
        any(map(tensors.is_packed, model.parameters()))
        or any(map(fp8.parameter_names, model.modules()))
        or foreign.name(model) is not None
    )


def with_fsdp1(accelerator: Any, model: nn.Module) -> nn.Module | None:
    """Shard `model` with `apply_fsdp1` if plain FSDP1 would fail or be wrong on it. Otherwise
    return None, and accelerate wraps it."""
    plugin = accelerator.state.fsdp_plugin
    ignored = _ignored(plugin, model)
    if not _is_ours(model, ignored):
        return None
    if parse_compile(settings.compile()):
        logging.getLogger("fsdpfix").warning(
            "fsdpfix compiles nothing here: `compile` needs FSDP2."
        )
    adapters: Sequence[str] = ()
    if settings.optimizer_needs_replicas(model):
        adapters = plan_sharding(model, replicate_adapters=True).replicated
    replicated = [*ignored.values(), *map(model.get_parameter, adapters)]
    if not (reason := _limit_of_plain_fsdp1(plugin, model, replicated)):
        return None
    logging.getLogger("fsdpfix").info("apply_fsdp1 shards this model, because %s.", reason)
    _require_replicas(plugin, model, ignored)
    _upcast(accelerator, model)
    policy = plugin.auto_wrap_policy
    config = policy.config if isinstance(policy, Policy) else _config(plugin, model)
    if plugin.activation_checkpointing:
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing

        units = plan_sharding(model, config).units
        blocks = {model.get_submodule(unit.name) for unit in units if unit.kind == "block"}
        checkpointing.apply_activation_checkpointing(model, check_fn=blocks.__contains__)
    kwargs = {key: getattr(plugin, key) for key in _FSDP1_KEYWORDS.split()}
    kwargs |= {
        "sharding_strategy": plugin.sharding_strategy or plugin.reshard_after_forward,
        "mixed_precision": plugin.mixed_precision_policy,
        "ignored_states": replicated,
        "device_id": accelerator.device,
    }
    return apply_fsdp1(model, kwargs, config)


def _limit_of_plain_fsdp1(
    plugin: Any, model: nn.Module, replicated: list[nn.Parameter]
) -> str | None:
    """Why plain FSDP1 cannot train `model` correctly, or None if it can."""
    if any(param.requires_grad for param in replicated):
        return "FSDP1 does not average the gradients of weights that are not sharded"
    if any(map(adalora.is_adalora, _peft_configs(model))):
        return "AdaLoRA's penalty reads every adapter at once"
    param_dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    if reason := packed.limit(model, set(map(id, replicated)), param_dtype):
        return reason
    if settings.trainer_will(model, "use_transformers_continuous_batching"):
        return "ranks finish generate_batch at different times"
    if not isinstance(policy := plugin.auto_wrap_policy, Policy):
        return _limit_of_torchs_policy(plugin, model, replicated)
    # The rest follow from PEFT's policy. It makes a unit of each trained layer, and such a unit is
    # unsharded only while that layer is being called.
    for module in (module for module in model.modules() if "forward" in vars(module)):
        if any(getattr(each, "modules_to_save", None) for each in module.modules()):
            return "a fused kernel may read a module of modules_to_save without calling it"
    recomputes = plugin.activation_checkpointing or settings.will_recompute(model)
    if recomputes and len(_peft_configs(model)) > 1:
        return "switching adapters changes what a recomputation sees"
    if recomputes and plugin.mixed_precision_policy and not plugin.use_orig_params:
        return "a recomputation would see the adapters in another dtype"
    return policy.limit(model)


def _limit_of_torchs_policy(
    plugin: Any, model: nn.Module, replicated: list[nn.Parameter]
) -> str | None:
    """torch's wrap policies, like none at all, put adapters in the same flat parameter as their
    base. A custom policy may separate them, so it is trusted."""
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    if policy and not getattr(policy, "__name__", "").startswith(("transformer_", "size_based_")):
        return None
    params = set(model.parameters()).difference(replicated)
    kinds = {(param.dtype, plugin.use_orig_params or param.requires_grad) for param in params}
    return "a flat parameter would mix dtypes, or frozen weights" if len(kinds) > 1 else None


def _peft_configs(model: nn.Module) -> list[Any]:
    holders = (module for module in model.modules() if tree.holds_adapters(module))
    configs = (getattr(module, "peft_config", None) for module in holders)
    return list(next((each for each in configs if isinstance(each, dict)), {}).values())


def turn_cache_off(model: nn.Module) -> None:
    """Set `use_cache` to False in a model with adapters, for activation checkpointing.

    A recomputed block would append to the key-value cache a second time. `generate` is unaffected,
    as it asks for a cache itself.
    """
    if not wrapped.has_adapters(model):
        return
    if any(config.peft_type == "PREFIX_TUNING" for config in _peft_configs(model)):
        raise FsdpFixError(
            "Prefix tuning works through the key-value cache, which a recomputed block would add "
            "to again. Turn FSDP's activation_checkpointing off."
        )
    for module in model.modules():
        if getattr(vars(module).get("config"), "use_cache", False):
            vars(module)["config"].use_cache = False


def _ignored(plugin: Any, model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of the plugin's `ignored_modules`, which is a list of modules or a regex."""
    given = getattr(plugin, "ignored_modules", None) or ()
    if isinstance(given, str):
        # Under FSDP2, activation checkpointing has already put its wrapper into the modules' names,
        # so match each name both with and without it.
        names = (
            (n.replace(f".{modules.IN_CHECKPOINT}", ""), n, m) for n, m in model.named_modules()
        )
        given = [
            m for plain, name, m in names if any(re.fullmatch(given, n) for n in (plain, name))
        ]
    ids = {id(param) for module in given for param in module.parameters()}
    return {name: p for name, p in nn.Module.named_parameters(model) if id(p) in ids}


def _is_ours(model: nn.Module, ignored: dict[str, nn.Parameter]) -> bool:
    """Whether fsdpfix should shard `model`: it has adapters, or it trains ignored modules, whose
    gradients accelerate would not average."""
    return wrapped.has_adapter_parameters(model) or any(
        param.requires_grad for param in ignored.values()
    )


def _require_replicas(plugin: Any, model: nn.Module, ignored: dict[str, nn.Parameter]) -> None:
    """Refuse to replicate ignored weights that differ between the ranks.

    Replicating gives every rank the first rank's values, which would destroy each rank's own
    experts, for example. Two cases may differ: trained weights beside adapters, which are expected
    to start at random, and everything under `cpu_ram_efficient_loading`.
    """
    is_adapted = wrapped.has_adapter_parameters(model)
    to_compare = {name: p for name, p in ignored.items() if not (is_adapted and p.requires_grad)}
    if plugin.cpu_ram_efficient_loading or not to_compare:
        return
    lines = [
        f"{n} {watching.is_readable(p) and watching.checksum(p)}" for n, p in to_compare.items()
    ]
    if not consistency.same_everywhere(lines, Ranks.of_group()):
        raise FsdpFixError(
            f"ignored_modules has {'frozen ' * is_adapted}weights that differ between the ranks, "
            "and fsdpfix would give all the first rank's. Load the same weights on every rank, or "
            "prepare this model after fsdpfix.unpatch()."
        )


def _upcast(accelerator: Any, model: nn.Module) -> None:
    """Under mixed precision, keep trained weights in fp32, as accelerate does.

    DTensors are skipped, since setting a DTensor's `data` would not cast its local shard.
    """
    for param in model.parameters() if accelerator.mixed_precision != "no" else ():
        if param.requires_grad and not tensors.is_dtensor(param):
            param.data = param.data.to(torch.float32)


def _mesh(accelerator: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    mesh = getattr(accelerator, "torch_device_mesh", None)
    if mesh is None:
        return init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    return mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]


def _config(plugin: Any, model: nn.Module) -> dict[str, Any]:
    """The wrap config that the user asked for.

    If the user names no classes, accelerate fills in the model's `_no_split_modules`. Those are not
    passed on, so that the planner stays free to choose.
    """
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    if getattr(policy, "__name__", "") == "size_based_auto_wrap_policy":
        return {"min_num_params": plugin.min_num_params}
    present = {type(module).__name__ for module in model.modules()}
    names = set(plugin.transformer_cls_names_to_wrap or ())
    hints = set(getattr(model, "_no_split_modules", None) or ())
    return {} if names in (hints, hints & present) else {CLASSES: names}

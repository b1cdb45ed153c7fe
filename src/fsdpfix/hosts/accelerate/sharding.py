"""accelerate's FSDP plugin, carried out by `apply_fsdp2` or `apply_fsdp1`."""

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
    """None leaves the model to accelerate."""
    plugin = accelerator.state.fsdp_plugin
    ignored = _ignored(plugin, model)
    if not _is_ours(model, ignored):
        return None
    host = "axolotl" if for_axolotl else "accelerate"
    if accelerator.mixed_precision == "fp8":
        return _leave(host, "it uses fp8")
    if for_axolotl:  # it has chosen the dtypes itself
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
    elif ignored:  # they may be each rank's own
        for param in ignored.values():
            param.data = param.data.to(accelerator.device)
        kwargs["ignored_params"], ignored = set(ignored.values()), {}
    loading: Any = nullcontext()
    if from_first:
        offload = isinstance(plugin.cpu_offload, fsdp2.api().CPUOffloadPolicy)
        loading = weights_from_first_rank(model, Ranks.of_mesh(kwargs["mesh"]), offload)
    options = settings.for_model(model)
    runs_as_it_is = fsdp2.is_unit(model) and not presharded.unowned(model)
    try:
        with loading:
            return shard(model, kwargs, _config(plugin, model), None, [*ignored], **options)
    except FsdpFixError as refusal:
        if not runs_as_it_is:
            raise
        return _leave(host, f"apply_fsdp2 refuses it: {str(refusal).rstrip('.')}")


def _leave(host: str, reason: str) -> Any:
    warn(f"fsdpfix leaves this model to {host}'s own sharding, because {reason}.")


def _fsdp2_kwargs(accelerator: Any, model: nn.Module) -> dict[str, Any]:
    plugin = accelerator.state.fsdp_plugin
    if stock_units.units(model):  # it keeps its own, but for what the user has turned on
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
    """Then transformers has loaded it on every rank."""
    return (
        any(map(tensors.is_packed, model.parameters()))
        or any(map(fp8.parameter_names, model.modules()))
        or foreign.name(model) is not None
    )


def with_fsdp1(accelerator: Any, model: nn.Module) -> nn.Module | None:
    """None leaves the model to accelerate, wherever plain FSDP1 runs it rightly."""
    plugin = accelerator.state.fsdp_plugin
    ignored = _ignored(plugin, model)
    if not _is_ours(model, ignored):
        return None
    if parse_compile(settings.compile()):
        logging.getLogger("fsdpfix").warning(
            "fsdpfix compiles nothing here: `compile` needs FSDP2."
        )
    whole: Sequence[str] = ()
    if settings.optimizer_needs_replicas(model):
        whole = plan_sharding(model, replicate_adapters=True).replicated
    kept = [*ignored.values(), *map(model.get_parameter, whole)]
    if not (reason := _limit_of_plain_fsdp1(plugin, model, kept)):
        return None
    logging.getLogger("fsdpfix").info("apply_fsdp1 shards this model, because %s.", reason)
    _require_replicas(plugin, model, ignored)
    _upcast(accelerator, model)
    policy = plugin.auto_wrap_policy
    config = policy.config if isinstance(policy, Policy) else _config(plugin, model)
    if plugin.activation_checkpointing:
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as torchs

        units = plan_sharding(model, config).units
        blocks = {model.get_submodule(unit.name) for unit in units if unit.kind == "block"}
        torchs.apply_activation_checkpointing(model, check_fn=blocks.__contains__)
    kwargs = {key: getattr(plugin, key) for key in _FSDP1_KEYWORDS.split()}
    kwargs |= {
        "sharding_strategy": plugin.sharding_strategy or plugin.reshard_after_forward,
        "mixed_precision": plugin.mixed_precision_policy,
        "ignored_states": kept,
        "device_id": accelerator.device,
    }
    return apply_fsdp1(model, kwargs, config)


def _limit_of_plain_fsdp1(plugin: Any, model: nn.Module, whole: list[nn.Parameter]) -> str | None:
    if any(param.requires_grad for param in whole):
        return "FSDP1 does not average the gradients of weights that stay whole"
    if any(map(adalora.is_adalora, _peft_configs(model))):
        return "AdaLoRA's penalty reads every adapter at once"
    param_dtype = getattr(plugin.mixed_precision_policy, "param_dtype", None)
    if reason := packed.limit(model, set(map(id, whole)), param_dtype):
        return reason
    if settings.trainer_will(model, "use_transformers_continuous_batching"):
        return "ranks finish generate_batch at different times"
    if not isinstance(policy := plugin.auto_wrap_policy, Policy):
        return _limit_of_torchs_policy(plugin, model, whole)
    # These come of making a unit of each trained layer, which only a call of it unshards.
    for module in (module for module in model.modules() if "forward" in vars(module)):
        if any(getattr(each, "modules_to_save", None) for each in module.modules()):
            return "a fused kernel may read a module of modules_to_save without calling it"
    recomputes = plugin.activation_checkpointing or settings.will_recompute(model)
    if recomputes and len(_peft_configs(model)) > 1:
        return "switching adapters changes what a recomputation sees"
    if recomputes and plugin.mixed_precision_policy and not plugin.use_orig_params:
        return "a recomputation would see the adapters in another dtype"
    return policy.limit(model)


def _limit_of_torchs_policy(plugin: Any, model: nn.Module, whole: list[nn.Parameter]) -> str | None:
    """It flattens adapters together with their base. A policy of the user's may not."""
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    if policy and not getattr(policy, "__name__", "").startswith(("transformer_", "size_based_")):
        return None
    params = set(model.parameters()).difference(whole)
    kinds = {(param.dtype, plugin.use_orig_params or param.requires_grad) for param in params}
    return "a flat parameter would mix dtypes, or frozen weights" if len(kinds) > 1 else None


def _peft_configs(model: nn.Module) -> list[Any]:
    holders = (module for module in model.modules() if tree.holds_adapters(module))
    found = (getattr(module, "peft_config", None) for module in holders)
    return list(next((each for each in found if isinstance(each, dict)), {}).values())


def turn_cache_off(model: nn.Module) -> None:
    """A recomputed block would add to the key-value cache again. `generate` asks for its own."""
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
    given = getattr(plugin, "ignored_modules", None) or ()
    if isinstance(given, str):
        # FSDP2's activation checkpointing has added steps to the names by now.
        names = (
            (n.replace(f".{modules.IN_CHECKPOINT}", ""), n, m) for n, m in model.named_modules()
        )
        given = [
            m for plain, name, m in names if any(re.fullmatch(given, n) for n in (plain, name))
        ]
    ids = {id(param) for module in given for param in module.parameters()}
    return {name: p for name, p in nn.Module.named_parameters(model) if id(p) in ids}


def _is_ours(model: nn.Module, ignored: dict[str, nn.Parameter]) -> bool:
    """accelerate would not average the gradients of ignored modules."""
    return wrapped.has_adapter_parameters(model) or any(
        param.requires_grad for param in ignored.values()
    )


def _require_replicas(plugin: Any, model: nn.Module, ignored: dict[str, nn.Parameter]) -> None:
    """Ignored modules may be each rank's own experts, which must not be made the first rank's.

    What is trained beside adapters is expected to start at random.
    """
    is_adapted = wrapped.has_adapter_parameters(model)
    own = {name: p for name, p in ignored.items() if not (is_adapted and p.requires_grad)}
    if plugin.cpu_ram_efficient_loading or not own:
        return
    lines = [f"{n} {watching.is_readable(p) and watching.checksum(p)}" for n, p in own.items()]
    if not consistency.same_everywhere(lines, Ranks.of_group()):
        raise FsdpFixError(
            f"ignored_modules has {'frozen ' * is_adapted}weights that differ between the ranks, "
            "and fsdpfix would give all the first rank's. Load the same weights on every rank, or "
            "prepare this model after fsdpfix.unpatch()."
        )


def _upcast(accelerator: Any, model: nn.Module) -> None:
    """accelerate's master weights are fp32. Setting a DTensor's `data` would not cast its shard."""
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
    """What the user asked for. The classes that accelerate filled in are only the model's hints."""
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    if getattr(policy, "__name__", "") == "size_based_auto_wrap_policy":
        return {"min_num_params": plugin.min_num_params}
    present = {type(module).__name__ for module in model.modules()}
    names = set(plugin.transformer_cls_names_to_wrap or ())
    hints = set(getattr(model, "_no_split_modules", None) or ())
    return {} if names in (hints, hints & present) else {CLASSES: names}

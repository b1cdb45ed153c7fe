"""accelerate under FSDP2: models with adapters get fsdpfix's layout.

Activation checkpointing, compiling and the remapping of the optimizer happen around
`fsdp2_prepare_model`, so they stay accelerate's.
"""

import inspect
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..compat import fsdp2, fsdp_version, tensors, versions
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from ..fsdp2.step import steps_in
from ..planning import tree
from ..planning.config import CLASSES
from ..runtime import clip_grad_norm_
from ..weights.first_rank import weights_from_first_rank
from ..wrap import apply_fsdp2
from . import settings
from .edits import Edit, Host, NotNeeded, Original


def _prepare_model(original: Original, accelerator: Any, model: nn.Module) -> nn.Module:
    if fsdp_version(model) or not tree.adapter_ids(tree.build(model)):
        return original(accelerator, model)
    if obstacle := _obstacle(accelerator, model):
        warnings.warn(
            f"fsdpfix leaves this model to accelerate's own sharding, because it uses {obstacle}.",
            stacklevel=2,
        )
        return original(accelerator, model)

    plugin = accelerator.state.fsdp_plugin
    quantised = any(map(tensors.is_packed, model.parameters()))
    if accelerator.mixed_precision != "no" and not quantised:
        for param in model.parameters():
            if param.requires_grad:  # accelerate's master weights are fp32
                param.data = param.data.to(torch.float32)
    kwargs = {
        "mesh": _mesh(accelerator),
        "mp_policy": plugin.mixed_precision_policy or None,
        "offload_policy": plugin.cpu_offload or None,
        "reshard_after_forward": plugin.reshard_after_forward,
    }
    loading: Any = nullcontext()
    if plugin.cpu_ram_efficient_loading and not quantised:
        offload = isinstance(plugin.cpu_offload, fsdp2.api().CPUOffloadPolicy)
        loading = weights_from_first_rank(model, Ranks.of_mesh(kwargs["mesh"]), offload)
    with loading:
        return apply_fsdp2(model, kwargs, _config(plugin, model), **settings.for_model(model))


def _obstacle(accelerator: Any, model: nn.Module) -> str | None:
    if getattr(accelerator.state.fsdp_plugin, "ignored_modules", None):
        return "ignored_modules"
    if any(map(tensors.is_dtensor, model.parameters())):
        return "tensor or expert parallelism, or has parts that are already sharded"
    return "fp8" if accelerator.mixed_precision == "fp8" else None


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


def _prepare_again(original: Original, accelerator: Any, *objects: Any) -> Any:
    """Leave a model that is already sharded, and its optimizer, as they are.

    accelerate 1.8 matches parameters by `data_ptr()`, which is 0 for every shard. A second
    `Trainer.train()` would step one parameter in the place of all.
    """
    model = next((each for each in objects if isinstance(each, nn.Module)), None)
    if model is None or not steps_in(model):
        return original(accelerator, *objects)
    optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
    stepped = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    if not stepped <= set(map(id, model.parameters())):
        return original(accelerator, *objects)
    if model not in _models(accelerator):
        _models(accelerator).append(model)
    others = iter(original(accelerator, *(each for each in objects if each is not model)))
    return [each if each is model else next(others) for each in objects]


def _models(accelerator: Any) -> list[nn.Module]:
    return accelerator._models  # noqa: SLF001


def _clip(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Older accelerate reports one rank's part of the norm, and fails on replicated parameters."""
    if not any(map(steps_in, _models(accelerator))):
        return original(accelerator, *args, **kwargs)
    accelerator.unscale_gradients()
    return clip_grad_norm_(*args, **kwargs)


def _edits(module: Any) -> list[Edit]:
    if hasattr(module, "Accelerator") and not hasattr(module.Accelerator, "is_fsdp2"):
        raise NotNeeded("this version has no FSDP2")
    return [
        Edit("fsdp2_prepare_model", "accelerator model", _prepare_model, around=True),
        Edit("Accelerator._prepare_fsdp2", "self args", _prepare_again, around=True, optional=True),
        Edit("Accelerator.clip_grad_norm_", "self parameters max_norm ...", _clip, around=True),
    ]


def _is_whole_adapter(model: nn.Module, options: dict[str, Any]) -> bool:
    full = getattr(options.get("sd_options"), "full_state_dict", False)
    return bool(full and options.get("adapter_only") and steps_in(model))


def _get_state(original: Original, model: nn.Module, *args: Any, **options: Any) -> Any:
    """accelerate 1.10 writes only rank 0's shards to a "full" checkpoint of an adapter."""
    if _is_whole_adapter(model, options):
        options = {"sd_options": replace(options["sd_options"], ignore_frozen_params=True)}
    return original(model, *args, **options)


def _set_state(
    original: Original, model: nn.Module, state_dict: Any, *args: Any, **options: Any
) -> Any:
    if _is_whole_adapter(model, options):
        with steps_in(model)[0].ranks.raise_on_all_ranks("resume"):
            if any(map(tensors.is_dtensor, state_dict.values())):
                raise FsdpFixError(
                    "The checkpoint holds only rank 0's shards of the adapter, as unpatched "
                    "accelerate wrote it. Start from its adapter_model.safetensors instead."
                )
        options = {"sd_options": replace(options["sd_options"], strict=False)}
    return original(model, state_dict, *args, **options)


def _load_optimizer(original: Original, *args: Any, **options: Any) -> Any:
    """Older accelerate reads only the state that the fresh optimizer has, which is none."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    plugin, _, optimizer, model, *_ = _in_order(original, args, options)
    is_sharded = fsdp_version(model) == 2 and plugin.state_dict_type.name != "FULL_STATE_DICT"
    if not is_sharded or versions.accelerate_loads_optimizer_state():
        return original(*args, **options)
    wanted = get_optimizer_state_dict(model, optimizer)
    vars(optimizer)["state_dict"] = lambda: wanted
    try:
        return original(*args, **options)
    finally:
        del vars(optimizer)["state_dict"]


def _in_order(original: Original, args: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a call by position, even if they were passed by name."""
    return inspect.signature(original).bind(*args, **options).args


def _checkpoints(module: Any) -> list[Edit]:
    if not hasattr(module, "_prepare_sd_options"):
        return []  # it came with FSDP2's full checkpoints

    def load(original: Original, *args: Any, **options: Any) -> Any:
        """In accelerate 1.8 the other ranks return early, and rank 0 broadcasts to nobody."""
        plugin, accelerator, model, *_ = _in_order(original, args, options)
        result = original(*args, **options)
        if result is not None or accelerator.is_main_process or not steps_in(model):
            return result
        return module._set_model_state_dict(  # noqa: SLF001
            model,
            {},
            adapter_only=options.get("adapter_only", False),
            sd_options=module._prepare_sd_options(plugin),  # noqa: SLF001
        )

    shared = "fsdp_plugin accelerator"
    return [
        Edit("load_fsdp_model", f"{shared} model ...", load, around=True),
        Edit("load_fsdp_optimizer", f"{shared} optimizer model ...", _load_optimizer, around=True),
        Edit("_get_model_state_dict", "model ...", _get_state, around=True),
        Edit("_set_model_state_dict", "model state_dict ...", _set_state, around=True),
    ]


HOST = Host({"accelerate.accelerator": _edits, "accelerate.utils.fsdp_utils": _checkpoints})

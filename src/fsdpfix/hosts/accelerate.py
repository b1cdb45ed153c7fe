"""accelerate under FSDP2: models with adapters get fsdpfix's layout.

Activation checkpointing, compiling and the remapping of the optimizer happen around the one
function that is replaced, so they stay accelerate's.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp2, fsdp_version, tensors
from ..planning import tree
from ..planning.config import CLASSES
from ..runtime import clip_grad_norm_
from ..runtime.ranks import Ranks
from ..wrap import apply_fsdp2
from . import settings
from .edits import Edit, Host, NotNeeded
from .first_rank import weights_from_first_rank


def _prepare_model(
    original: Callable[..., nn.Module], accelerator: Any, model: nn.Module
) -> nn.Module:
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
        return apply_fsdp2(model, kwargs, _config(plugin, model), resident=settings.resident())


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


def _clip(
    original: Callable[..., Any],
    accelerator: Any,
    parameters: Iterable[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Older accelerate cannot clip shards together with what FSDP2 leaves whole."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    kinds = {tensors.is_dtensor(param) for param in params if param.requires_grad}
    if len(kinds) < 2 or not accelerator.is_fsdp2:
        return original(accelerator, params, *args, **kwargs)
    accelerator.unscale_gradients()
    return clip_grad_norm_(params, *args, **kwargs)


def _edits(module: Any) -> list[Edit]:
    if hasattr(module, "Accelerator") and not hasattr(module.Accelerator, "is_fsdp2"):
        raise NotNeeded("this version has no FSDP2")
    return [
        Edit("fsdp2_prepare_model", "accelerator model", _prepare_model, around=True),
        Edit("Accelerator.clip_grad_norm_", "self parameters max_norm ...", _clip, around=True),
    ]


HOST = Host({"accelerate.accelerator": _edits})

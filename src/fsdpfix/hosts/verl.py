"""verl: sharding, and sending the rollout engine the adapter, the base, or the two merged.

The public functions have verl's names and signatures, so they can be imported in place of those of
`verl.utils.fsdp_utils`. Use them together: verl's own assume that every adapter lies in a block's
FSDP unit, whereas fsdpfix may put adapters in the root.
"""

import functools
import importlib.util
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import wrap
from ..compat import fsdp2, purge_fsdp, tensors
from ..errors import FsdpFixError
from ..unwrap import has_attr, unwrap
from ..weights.adapters.adapter_saving import adapter_state_dict
from ..weights.merging import in_place
from ..weights.merging.merged_weights import iter_merged_weights
from ..wrap import clip_grad_norm_ as fsdp2_clip_grad_norm_
from . import settings, wrapped
from .edits import Edit, Host, Original, require

Weights = OrderedDict[str, Tensor]


class _NoBaseModel(FsdpFixError, ValueError):
    """Also a ValueError, which is what verl's own function raises."""


def apply_fsdp2(model: nn.Module, fsdp_kwargs: Any, config: Any) -> nn.Module:
    """`fsdpfix.apply_fsdp2`, with the options of `patch` or of the environment."""
    kwargs = dict(fsdp_kwargs or {})
    if fsdp2.places_shards() and not kwargs.get("shard_placement_fn"):
        # verl's checkpoints hold each rank's shards as they are, so shard them as verl does.
        kwargs["shard_placement_fn"] = lambda param: tensors.dtensor_api().Shard(0)
    # With `param_offload`, the resident weights are freed before each rollout.
    offloads = isinstance(config, Mapping) and config.get("param_offload")
    lends_device = not offloads and any(map(importlib.util.find_spec, ("vllm", "sglang")))
    options = settings.for_model(model, lends_device=lends_device)
    return wrap.apply_fsdp2(model, kwargs, config, **options)


def get_fsdp_wrap_policy(module: nn.Module, config: Any = None, is_lora: bool = False) -> Any:
    """`fsdpfix.get_fsdp_wrap_policy`. verl passes `is_lora=False` for an adapter that it did not
    create itself, so False here means: look at the model."""
    return wrap.get_fsdp_wrap_policy(module, config, is_lora or None)


def layered_summon_lora_params(fsdp_module: nn.Module) -> Weights:
    """The full adapter on CPU, on every rank."""
    return OrderedDict(adapter_state_dict(fsdp_module))


def collect_lora_params(module: nn.Module, layered_summon: bool, base_sync_done: bool) -> Weights:
    """The adapter; or, until the rollout engine has them, the base model's weights."""
    if base_sync_done:
        return layered_summon_lora_params(module)
    if layered_summon:
        raise _NoBaseModel(
            "layered_summon sends only the adapter, but the rollout engine has no base model. "
            "Set rollout.load_format=safetensors, or turn layered_summon off."
        )
    return OrderedDict(in_place.unmerged_weights(module))


def collect_merged_lora_params(module: nn.Module) -> Weights:
    """The base model's weights with the adapter merged in, on CPU."""
    return OrderedDict((name, tensor.cpu()) for name, tensor in iter_merged_weights(module))


def fsdp_merge_unmerge(module: nn.Module, do_merge: bool) -> None:
    """Merge or unmerge every adapter in place."""
    in_place.set_merged(module, do_merge)


@contextmanager
def merged_lora_context(actor: nn.Module, backup_adapters: bool = False) -> Iterator[None]:
    """Merge the adapters inside the `with` block. The weights are restored exactly afterwards,
    whatever `backup_adapters` says."""
    with in_place.merged(actor):
        yield


def _offload(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    purge_fsdp(model)  # or resident weights would keep the GPU memory that the rollout needs
    original(model, *args, **kwargs)


def _helpers(module: Any) -> list[Edit]:
    clipping = "parameters max_norm norm_type error_if_nonfinite foreach"
    replace = functools.partial(Edit, around=False)
    return [
        replace("apply_fsdp2", "model fsdp_kwargs config", apply_fsdp2),
        replace("get_fsdp_wrap_policy", "module config is_lora", get_fsdp_wrap_policy),
        replace("collect_lora_params", "module layered_summon base_sync_done", collect_lora_params),
        replace("layered_summon_lora_params", "fsdp_module", layered_summon_lora_params),
        replace("merged_lora_context", "actor backup_adapters", merged_lora_context),
        replace("fsdp_merge_unmerge", "module do_merge", fsdp_merge_unmerge),
        replace("collect_merged_lora_params", "module", collect_merged_lora_params, optional=True),
        replace("fsdp2_clip_grad_norm_", clipping, fsdp2_clip_grad_norm_),
        Edit("offload_fsdp2_model_to_cpu", "model ...", _offload),
    ]


def _keep_adapters_fp32(original: Original, engine: Any, module: nn.Module) -> nn.Module:
    """Undo verl 0.9's cast of the adapters to the base dtype, which loses small updates.

    PEFT initialised the values in that dtype, so casting there and back changes none.
    """
    model = original(engine, module)
    config = engine.engine_config
    # An FSDP1 unit holds one dtype. With the wrap policy disabled the entire model is one unit, so
    # the adapters must keep the base's dtype.
    if config.strategy == "fsdp2" or not config.wrap_policy.get("disable", False):
        for param in model.parameters():
            if param.requires_grad and param.dtype in (torch.bfloat16, torch.float16):
                param.data = param.data.float()
    return model


def _log_fsdp1(original: Original, *args: Any, **kwargs: Any) -> nn.Module:
    """verl calls FSDP1's constructor itself, so nothing else would show that the patch is on."""
    model = original(*args, **kwargs)
    wrapped.log_plain_fsdp(model, "under fsdpfix's wrap policy")
    return model


def _engine(verl: Any) -> list[Edit]:
    def stream(engine: Any) -> Iterator[tuple[str, Tensor]]:
        """Yield the merged weights under the rollout engine's names, in bf16 as verl sends them."""
        model = engine.module
        buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
        if not getattr(engine, "_uses_fsdp2_cpu_offload_policy", False):
            verl.load_fsdp_model_to_gpu(model)
        try:
            for name, tensor in iter_merged_weights(model):
                keeps = name.rpartition(".")[2] in buffers or not tensor.is_floating_point()
                sent = tensor.to(verl.get_device_id(), tensor.dtype if keeps else torch.bfloat16)
                yield from verl.convert_weight_keys({name: sent}, unwrap(model)).items()
        finally:
            if engine.is_param_offload_enabled:
                verl.offload_fsdp_model_to_cpu(model)

    def sync(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """Merge one tensor at a time, where verl backs the model up and merges all of it."""
        merges = engine.model_config.lora.get("merge") and has_attr(engine.module, "peft_config")
        if merges and not getattr(engine, "_qat_enabled", False):
            return stream(engine), None
        return original(engine, *args, **kwargs)

    require(
        verl, "load_fsdp_model_to_gpu offload_fsdp_model_to_cpu get_device_id convert_weight_keys"
    )
    return [
        Edit("FSDPEngine._build_lora_module", "self module", _keep_adapters_fp32),
        Edit("FSDPEngine._build_fsdp_module", "...", _log_fsdp1, optional=True),
        Edit("FSDPEngine.get_per_tensor_param", "self ...", sync),
    ]


HOST = Host(
    {"verl.utils.fsdp_utils": _helpers, "verl.workers.engine.fsdp.transformer_impl": _engine}
)

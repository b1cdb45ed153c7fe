"""Quantising the shrunken model for `check`, with real values and not stand-ins."""

import importlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import modules
from ...errors import FsdpFixError
from ...quantization import fp8
from ...weights.loading.fp8_loading import dequantize_in_calls
from ...weights.shards.base import is_diffusers_model
from ..models import converting, sources
from ..models.schemes import Scheme


def fitted(scheme: Scheme, model: Any) -> Scheme:
    """`scheme`, with its block size reduced until it divides every weight of the shrunken `model`.

    `model` is on the meta device, and may be modified.
    """
    if scheme.name == "fp8":
        converting.to_fp8_layers(model, scheme)
        weights = [getattr(m, key) for m in model.modules() for key in fp8.scales_of_weights(m)]
    else:
        sources.require(scheme.library, scheme.library)
        scheme = replace(scheme, stored=False)  # it is quantised as it loads
        weights = [layer.weight for layer in converting.linear_layers(model, scheme).values()]
    if not weights:
        raise FsdpFixError(f"{scheme.name} would quantise none of this model's weights.")
    rows, columns = scheme.block
    if scheme.name == "torchao-nf4":
        columns = math.gcd(columns, *map(Tensor.numel, weights))
        rows = math.gcd(rows, *(each.numel() // columns for each in weights))
    else:
        rows = rows and math.gcd(rows, *(each.size(-2) for each in weights))
        columns = columns and math.gcd(columns, *(each.size(-1) for each in weights))
    return replace(scheme, block=(rows, columns))


def quantized(model: Any, scheme: Scheme, device: str) -> nn.Module:
    """The model quantised as transformers would load it. Do not use `model` afterwards."""
    if scheme.name == "fp8":
        return _in_fp8(model, scheme)
    if is_diffusers_model(model):
        return _in_bitsandbytes(model, scheme, device)
    config = (_torchao if scheme.library == "torchao" else _bitsandbytes)(scheme, model.dtype)
    return type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=model.state_dict(),
        quantization_config=config,
        torch_dtype=model.dtype,
        device_map={"": torch.empty(0, device=device).device},
    )


def _bitsandbytes(scheme: Scheme, dtype: torch.dtype) -> Any:
    four_bit = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": scheme.name,
        "bnb_4bit_use_double_quant": scheme.double_quant,
        "bnb_4bit_quant_storage": scheme.storage,
        "bnb_4bit_compute_dtype": dtype,
    }
    return sources.require("transformers").BitsAndBytesConfig(
        llm_int8_skip_modules=None if scheme.skipped is None else list(scheme.skipped),
        **({"load_in_8bit": True} if scheme.name == "int8" else four_bit),
    )


def _in_bitsandbytes(model: Any, scheme: Scheme, device: str) -> nn.Module:
    """Quantise a diffusers model layer by layer, since diffusers does so only on a GPU."""
    bnb, is_int8 = importlib.import_module("bitsandbytes").nn, scheme.name == "int8"
    for name, layer in converting.linear_layers(model, scheme).items():
        sizes = layer.in_features, layer.out_features, layer.bias is not None
        if is_int8:
            packed = bnb.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)
        else:
            how = layer.weight.dtype, scheme.double_quant, scheme.name, scheme.storage
            packed = bnb.Linear4bit(*sizes, *how)
        packed.weight.data, packed.bias = layer.weight.data, layer.bias
        model.set_submodule(name, packed.to(device))
    setattr(model, "is_loaded_in_8bit" if is_int8 else "is_loaded_in_4bit", True)  # for PEFT
    return model


def _torchao(scheme: Scheme, dtype: torch.dtype) -> Any:
    api, (rows, columns) = importlib.import_module("torchao.quantization"), scheme.block
    if scheme.name == "torchao-nf4":
        config = importlib.import_module("torchao.prototype._nf4tensor_api").NF4WeightOnlyConfig()
        config.scaler_block_size, config.block_size = rows, columns
    else:
        shared = api.PerGroup(columns) if columns else api.PerRow() if rows else api.PerTensor()
        is_int8 = scheme.name == "torchao-int8"
        cls = api.Int8WeightOnlyConfig if is_int8 else api.Float8WeightOnlyConfig
        config = cls(granularity=shared)
    skipped = None if scheme.skipped is None else list(scheme.skipped)
    return sources.require("transformers").TorchAoConfig(config, modules_to_not_convert=skipped)


@torch.no_grad()
def _in_fp8(model: Any, scheme: Scheme) -> nn.Module:
    """Quantise to FP8 here, since transformers does so only on a GPU."""
    before = dict(model.named_modules())
    converting.to_fp8_layers(model, scheme)
    for name, module in model.named_modules():
        if not (weights := fp8.scales_of_weights(module)):
            continue
        own, old = modules.own_parameters(module), modules.own_parameters(before[name])
        values = {key: old.get(key, torch.ones(p.shape)) for key, p in own.items() if p is not None}
        for key, scales in weights.items():
            if values[key].shape != own[key].shape:
                raise FsdpFixError(f"{name}.{key} has another shape in FP8, as FP4 experts do.")
            values[key], values[scales] = _blocks(values[key], own[key], own[scales])
        own.update({key: nn.Parameter(v.to(own[key].dtype), False) for key, v in values.items()})
    dequantize_in_calls(model)
    return model


def _blocks(values: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise `values` in equal blocks, one for each scale. Return the scaled values and the
    scales.

    `weight` and `scales` give only the shapes and dtypes.
    """
    rows, columns = scales.shape[-2:] if scales.ndim > 1 else (1, 1)
    blocks = values.float().unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1))
    scale = blocks.abs().amax((-3, -1), keepdim=True).clamp(1e-12) / torch.finfo(weight.dtype).max
    if scales.element_size() == 1:  # ue8m0 holds only powers of two
        scale = scale.log2().ceil().exp2()
    return (blocks / scale).view(weight.shape), scale.view(scales.shape)

"""Layers that keep an FP8 weight and its scales as parameters side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..errors import FsdpFixError

# An attribute of a layer that dequantises its weight in each call: the dtype that it does so to.
COMPUTES_IN = "_fsdpfix_dtype"
DEQUANTIZE = "Load the base with quantization_config=FineGrainedFP8Config(dequantize=True)."
_SUFFIXES = "_scale_inv", "_scale"  # of a weight's scales; both kinds multiply the weight


def scales_of_weights(module: nn.Module) -> dict[str, str]:
    """For each FP8 weight that the module holds directly, its name and the name of its scales."""
    params = modules.own_parameters(module)
    return {
        name: name + suffix
        for name, weight in params.items()
        for suffix in _SUFFIXES
        if params.get(name + suffix) is not None
        and weight is not None
        and weight.element_size() == 1
        if weight.is_floating_point() or suffix == "_scale_inv"  # an int8 weight is pairs of FP4
    }


def uses_kernels(model: nn.Module) -> bool:
    """Whether any layer of `model` multiplies by its FP8 weight without dequantising it first."""
    layers = filter(scales_of_weights, modules.walk(model))
    return any(COMPUTES_IN not in vars(m) and not isinstance(m, nn.Embedding) for m in layers)


def is_plain_lora(config: Any) -> bool:
    """Whether a PEFT config is for LoRA that never reads the base weight. Other methods and
    variants may read it, and PEFT then ignores its scales."""
    fields = getattr(config, "__dict__", {})
    variants = (key for key in fields if key.startswith("use_") or key.endswith("_config"))
    return (
        fields.get("peft_type") == "LORA"
        and fields.get("init_lora_weights", True) in (True, False, "gaussian", "orthogonal")
        and not any(fields[key] for key in variants if key not in ("use_rslora", "runtime_config"))
    )


def adapted(model: nn.Module) -> list[nn.Module]:
    """PEFT's layers around modules that have FP8 weights."""
    return [
        parent
        for parent in modules.walk(model)
        for key, child in modules.children(parent)
        if key in ("base_layer", "original_module")
        if any(map(scales_of_weights, modules.walk(child)))
    ]


def adapts_only_outputs(model: nn.Module) -> bool:
    """Whether every adapter on an FP8 layer only adds to the layer's output. One from
    `target_parameters` or `modules_to_save` changes or trains the weight itself."""
    return not any(
        hasattr(layer, "parameter_name") or "original_module" in modules.own_children(layer)
        for layer in adapted(model)
    )


def parameter_names(module: nn.Module) -> list[str]:
    """The names of the module's FP8 weights and of all its scales, including those of
    activations."""
    weights = scales_of_weights(module)
    params = modules.own_parameters(module).items() if weights else ()
    return [
        key for key, param in params if param is not None and (key in weights or "scale" in key)
    ]


def require_decodable(module: nn.Module) -> None:
    params = modules.own_parameters(module)
    if not all(params[key].is_floating_point() for key in scales_of_weights(module)):
        raise FsdpFixError(f"The base has FP4 weights, which fsdpfix cannot decode. {DEQUANTIZE}")


def dequantized(
    module: nn.Module, params: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The dequantised value of each FP8 weight, by name. `params` are the module's direct
    parameters, unsharded."""
    weights, block = {}, getattr(module, "block_size", None)
    for key, scales in scales_of_weights(module).items():
        if not params[key].is_meta:
            require_decodable(module)
        weights[key] = _dequantize(params[key].data, params[scales].data, block, dtype)
    return weights


@contextmanager
def shown_dequantized(layer: nn.Module) -> Iterator[None]:
    """Inside the block, reading a weight of a `COMPUTES_IN` module in `layer` gives its dequantised
    value. The weights must be unsharded."""
    shown = {
        module: dequantized(module, modules.own_parameters(module), vars(module)[COMPUTES_IN])
        for module in modules.walk(layer)
        if COMPUTES_IN in vars(module)
    }
    for module, weights in shown.items():
        vars(module).update({key: nn.Parameter(value, False) for key, value in weights.items()})
    try:
        yield
    finally:
        for module, weights in shown.items():
            for key in weights:
                vars(module).pop(key, None)


def _dequantize(
    weight: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype
) -> Tensor:
    """Multiply `weight` by its `scales`. Each scale covers one `block` of the last two dimensions,
    or an equal share of them if `block` is None."""
    if weight.is_meta:
        return torch.empty_like(weight, dtype=dtype)
    if weight.ndim > 2:  # fused experts: one at a time, to limit the memory taken by float32
        values = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for at in range(len(weight)):
            values[at] = _dequantize(weight[at], scales[at], block, dtype)
        return values
    if scales.dtype == torch.uint8:  # the e8m0 format: only an exponent, with a bias of 127
        scales = (scales.float() - 127).exp2()
    grid = scales.float().reshape(scales.shape if scales.ndim == 2 else (-1, 1))
    for dim, size in enumerate(weight.shape):
        if 1 < grid.size(dim) < size:
            step = block[dim] if block else math.ceil(size / grid.size(dim))
            grid = grid.repeat_interleave(step, dim).narrow(dim, 0, size)
    return weight.float().mul_(grid).to(dtype)

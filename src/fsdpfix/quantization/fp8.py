"""Layers that keep an FP8 weight and its scales as parameters side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..errors import FsdpFixError

COMPUTES_IN = "_fsdpfix_dtype"  # on a layer that dequantises its weight for each call
DEQUANTIZE = "Load the base with quantization_config=FineGrainedFP8Config(dequantize=True)."
_SUFFIXES = "_scale_inv", "_scale"  # either multiplies the weight


def scales_of_weights(module: nn.Module) -> dict[str, str]:
    """For each such weight of the module's own, the name of its scales."""
    own = modules.own_parameters(module)
    return {
        name: name + suffix
        for name, weight in own.items()
        for suffix in _SUFFIXES
        if own.get(name + suffix) is not None and weight is not None and weight.element_size() == 1
        if weight.is_floating_point() or suffix == "_scale_inv"  # int8 there holds pairs of FP4
    }


def uses_kernels(model: nn.Module) -> bool:
    """Whether a layer of `model` computes with its FP8 weight as it is."""
    layers = filter(scales_of_weights, modules.walk(model))
    return any(COMPUTES_IN not in vars(m) and not isinstance(m, nn.Embedding) for m in layers)


def is_plain_lora(config: Any) -> bool:
    """Other methods may read the weight, and PEFT then leaves out its scales."""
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
    """As opposed to a fused parameter, or a copy that is trained."""
    return not any(
        hasattr(each, "parameter_name") or "original_module" in modules.own_children(each)
        for each in adapted(model)
    )


def parameter_names(module: nn.Module) -> list[str]:
    """Those weights, and every scale beside them, the activations' too."""
    weights = scales_of_weights(module)
    own = modules.own_parameters(module).items() if weights else ()
    return [key for key, param in own if param is not None and (key in weights or "scale" in key)]


def require_decodable(module: nn.Module) -> None:
    own = modules.own_parameters(module)
    if not all(own[key].is_floating_point() for key in scales_of_weights(module)):
        raise FsdpFixError(f"The base has FP4 weights, which fsdpfix cannot decode. {DEQUANTIZE}")


def dequantized(
    module: nn.Module, params: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Each FP8 weight among `params`, which are the module's own, whole."""
    found, block = {}, getattr(module, "block_size", None)
    for key, scales in scales_of_weights(module).items():
        if not params[key].is_meta:
            require_decodable(module)
        found[key] = _dequantize(params[key].data, params[scales].data, block, dtype)
    return found


@contextmanager
def shown_dequantized(layer: nn.Module) -> Iterator[None]:
    """Inside, the whole weights that their layers dequantise read as the values they stand for."""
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
    """Each scale covers a `block` of the last two dimensions, or else an equal share of them."""
    if weight.is_meta:
        return torch.empty_like(weight, dtype=dtype)
    if weight.ndim > 2:  # experts: one at a time, since each passes through float32
        values = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for at in range(len(weight)):
            values[at] = _dequantize(weight[at], scales[at], block, dtype)
        return values
    if scales.dtype == torch.uint8:  # the exponents of e8m0
        scales = (scales.float() - 127).exp2()
    grid = scales.float().reshape(scales.shape if scales.ndim == 2 else (-1, 1))
    for dim, size in enumerate(weight.shape):
        if 1 < grid.size(dim) < size:
            step = block[dim] if block else math.ceil(size / grid.size(dim))
            grid = grid.repeat_interleave(step, dim).narrow(dim, 0, size)
    return weight.float().mul_(grid).to(dtype)

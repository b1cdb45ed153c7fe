"""Layers of the "foreign" schemes, which fsdpfix cannot dequantise: GPTQ, AWQ, HQQ, AQLM and
others.

They are recognised by the tensors that they hold, since a model need not come with a config that
names its scheme.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..errors import FsdpFixError
from . import bnb, fp8, schemes

_HQQ = "W_q"  # HQQ's packed weight, which may be viewed as floats
_WIDTHS = {"in_features", "infeatures"}  # attributes that show a module to be a linear layer
# The schemes that transformers can dequantise while loading, with the config that asks for it.
_DEQUANTIZING = {
    "compressed-tensors": "CompressedTensorsConfig",
    "metal": "MetalConfig",
    "mxfp4": "Mxfp4Config",
}


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in modules.walk(model) if codes(module)]


def codes(module: nn.Module) -> dict[str, Tensor]:
    """The module's packed weights by name, if it is a layer of a foreign scheme. Otherwise
    empty."""
    held = {**vars(module), **modules.own_parameters(module), **modules.own_buffers(module)}
    held_tensors = {key: value for key, value in held.items() if isinstance(value, Tensor)}
    if _HQQ in held_tensors and isinstance(held.get("meta"), dict):  # `meta` has HQQ's scales
        return {_HQQ: held_tensors[_HQQ]}
    narrow = {
        key: value for key, value in held_tensors.items() if value.ndim > 1 and _is_narrow(value)
    }
    # Beside an ordinary `weight`, a narrow tensor is a mask or an index.
    if not narrow or ("weight" in held_tensors and "weight" not in narrow):
        return {}
    if any(map(tensors.is_packed, narrow.values())):
        return {}
    if bnb.is_layer(module) or fp8.scales_of_weights(module):
        return {}
    params = [tensor for tensor in narrow.values() if isinstance(tensor, nn.Parameter)]
    has_scales = any("scale" in key for key in held_tensors)
    if not has_scales and all(tensor.is_floating_point() for tensor in narrow.values()):
        return {}  # plain values stored in float8, which a mixed-precision policy may cast
    if not _WIDTHS.isdisjoint(held):
        return narrow if params or has_scales or "weight" in narrow else {}
    # In a module that is not a linear layer, a narrow buffer is more likely an index than a weight.
    # Fused experts are parameters of three dimensions.
    is_weight = "weight" in narrow or any(has_scales or tensor.ndim > 2 for tensor in params)
    return narrow if is_weight and not modules.own_children(module) else {}


def _is_narrow(tensor: Tensor) -> bool:
    """Whether its dtype is one that quantised weights use: float8, or an integer below 64 bits."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.element_size() == 1
    return tensor.dtype not in (torch.bool, torch.int64)


def unshardable(model: nn.Module) -> list[Tensor]:
    """The packed weights that must stay replicated.

    A library's kernel may keep the address of its weight, or change its layout at the first call.
    HQQ is the exception: it reads its weight afresh in each call. If no config names a library, the
    layers are taken to be the user's own, and their parameters are sharded like any others.
    """
    quantised = layers(model) if _configured(model) else ()
    return [weight for layer in quantised for key, weight in codes(layer).items() if key != _HQQ]


def beside_parameters(layer: nn.Module) -> Iterator[Tensor]:
    """The tensors that the layer keeps in buffers and attributes, which FSDP does not shard."""
    for key, value in vars(layer).items():
        if value is not modules.own_parameters(layer) and not key.endswith("hooks"):
            items = value.values() if isinstance(value, dict) else [value]
            yield from (item for item in items if isinstance(item, Tensor))


def name(model: nn.Module) -> str | None:
    """The name of the model's foreign scheme, from its config or else its layers' class. None if it
    has none."""
    return _configured(model) or next((type(layer).__name__ for layer in layers(model)), None)


def _configured(model: nn.Module) -> str | None:
    methods = (schemes.method_of(vars(module).get("config")) for module in modules.walk(model))
    return next((method for method in methods if method and method not in schemes.SUPPORTED), None)


def require_usable(model: nn.Module, trains_adapters: bool) -> None:
    """Raise if the base is quantised in a way that FSDP cannot manage, or that adapters cannot be
    trained through."""
    for module in modules.walk(model):
        # compressed-tensors has a hook until its first forward pass. After that pass, its own cache
        # has replaced each layer's dict of parameters.
        is_cached = not isinstance(modules.own_parameters(module), dict)
        if "ct_decompress_hook" in vars(module) or (
            is_cached and "quantization_scheme" in vars(module)
        ):
            raise replaces_weights()
        if trains_adapters and "hf_quantizer" in vars(module):
            require_trainable(quantizer := vars(module)["hf_quantizer"])
            if not getattr(quantizer, "is_trainable", True) and fp8.uses_kernels(module):
                raise FsdpFixError(
                    "The base is in FP8, and this transformers' FP8 product has no backward pass, "
                    "so adapters would get no gradient. Upgrade to transformers 5.22, or load it "
                    "with fsdpfix.from_pretrained and plain LoRA on linear layers."
                )
    if trains_adapters and not fp8.adapts_only_outputs(model):
        raise FsdpFixError(
            "An adapter changes FP8 weights themselves, such as fused experts. PEFT leaves out "
            "their scales, and the FP8 product gives them no gradient, so it would not learn. "
            f"Target only linear layers, or else: {fp8.DEQUANTIZE}"
        )


def require_trainable(quantizer: Any) -> None:
    method = schemes.method(getattr(quantizer, "quantization_config", None))
    if method and method not in schemes.SUPPORTED and not quantizer.is_trainable:
        raise FsdpFixError(
            f"The base is quantised with {method}, which transformers cannot train through. "
            + _remedy(method)
        )


def replaces_weights() -> FsdpFixError:
    return FsdpFixError(
        "The base is quantised with compressed-tensors, whose first forward pass replaces each "
        "weight with a dequantised one that FSDP cannot manage. " + _remedy("compressed-tensors")
    )


def _remedy(method: str) -> str:
    if method in _DEQUANTIZING:
        return f"Load it with quantization_config={_DEQUANTIZING[method]}(dequantize=True)."
    return "Load the unquantised model, with a BitsAndBytesConfig if it is too large."

"""Layers of the schemes that fsdpfix cannot decode, such as GPTQ, AWQ, HQQ and AQLM.

They are told by what they hold, since a model need not come with a config that names its scheme.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..errors import FsdpFixError
from . import bnb, fp8, schemes

_HQQ = "W_q"  # its packed weight, which may be viewed as floats
_WIDTHS = {"in_features", "infeatures"}
_DEQUANTIZING = {
    "compressed-tensors": "CompressedTensorsConfig",
    "metal": "MetalConfig",
    "mxfp4": "Mxfp4Config",
}


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in modules.walk(model) if codes(module)]


def codes(module: nn.Module) -> dict[str, Tensor]:
    """The module's packed weights, if it is such a layer."""
    held = {**vars(module), **modules.own_parameters(module), **modules.own_buffers(module)}
    own = {key: value for key, value in held.items() if isinstance(value, Tensor)}
    if _HQQ in own and isinstance(held.get("meta"), dict):  # which has its scales
        return {_HQQ: own[_HQQ]}
    found = {key: value for key, value in own.items() if value.ndim > 1 and _is_narrow(value)}
    if not found or ("weight" in own and "weight" not in found):  # a mask or an index beside it
        return {}
    if any(map(tensors.is_packed, found.values())):
        return {}
    if bnb.is_layer(module) or fp8.scales_of_weights(module):
        return {}
    params = [each for each in found.values() if isinstance(each, nn.Parameter)]
    has_scales = any("scale" in key for key in own)
    if not has_scales and all(each.is_floating_point() for each in found.values()):
        return {}  # values that are stored in float8, for a policy to cast
    if not _WIDTHS.isdisjoint(held):
        return found if params or has_scales or "weight" in found else {}
    # Without widths, a buffer is more likely an index. Fused experts have three dimensions.
    is_weight = "weight" in found or any(has_scales or each.ndim > 2 for each in params)
    return found if is_weight and not modules.own_children(module) else {}


def _is_narrow(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.element_size() == 1
    return tensor.dtype not in (torch.bool, torch.int64)


def unshardable(model: nn.Module) -> list[Tensor]:
    """A library's kernel may keep the address of its weight, or lay it out anew at the first call.

    HQQ reads its weight afresh in each call. With no config that names a library, the layers are
    taken for the user's own, whose parameters are sharded like any others.
    """
    found = layers(model) if _configured(model) else ()
    return [each for layer in found for key, each in codes(layer).items() if key != _HQQ]


def beside_parameters(layer: nn.Module) -> Iterator[Tensor]:
    """What the layer keeps in buffers and attributes, which FSDP does not shard."""
    for key, value in vars(layer).items():
        if value is not modules.own_parameters(layer) and not key.endswith("hooks"):
            parts = value.values() if isinstance(value, dict) else [value]
            yield from (part for part in parts if isinstance(part, Tensor))


def name(model: nn.Module) -> str | None:
    """The scheme, if it is one of these: as a config spells it, or else its layers' class."""
    return _configured(model) or next((type(layer).__name__ for layer in layers(model)), None)


def _configured(model: nn.Module) -> str | None:
    methods = (schemes.method_of(vars(module).get("config")) for module in modules.walk(model))
    return next((each for each in methods if each and each not in schemes.SUPPORTED), None)


def require_usable(model: nn.Module, trains_adapters: bool) -> None:
    for module in modules.walk(model):
        # After that pass, the library's own cache stands in for each layer's table of parameters.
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

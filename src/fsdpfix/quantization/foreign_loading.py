"""Finding out, before a long load, what transformers will do with a foreign quantisation scheme."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..compat import subclasses
from ..errors import FsdpFixError, size, warn
from . import foreign, schemes


def placement(
    stored: Any, options: Mapping[str, Any], device: torch.device, has_adapter: bool
) -> dict[str, Any]:
    """The `device_map` keyword for transformers' loader, or none if the model will load
    dequantised.

    `stored` is the checkpoint's config, and `options` are the user's keywords for the loader. It
    raises for a scheme that could not be loaded or trained.
    """
    on_device = {"device_map": {"": device}}
    saved, asked = schemes.config_of(stored), options.get("quantization_config")
    method = schemes.method(asked if saved is None else saved)
    if method is None or method in schemes.SUPPORTED:
        return on_device
    try:
        quantizer = _quantizer(*copy.deepcopy((saved, asked)), on_device)
    except Exception as error:
        raise FsdpFixError(
            f"The base is quantised with {method}, which transformers cannot load here "
            f"({type(error).__name__}: {error})."
        ) from error
    if quantizer is None and not options.get("trust_remote_code"):  # remote code may implement it
        raise FsdpFixError(
            f"The base is quantised with {method}, which transformers does not know, so it would "
            "read the weights without their scales. Load the unquantised model. If the weights "
            "are plain, delete quantization_config from config.json."
        )
    if quantizer is None or _dequantizes(quantizer.quantization_config):
        return {}  # it will be a plain model, so no device needs to hold all of it
    if getattr(quantizer.quantization_config, "is_quantization_compressed", False):
        raise foreign.replaces_weights()
    if has_adapter:
        foreign.require_trainable(quantizer)
    return on_device


def _quantizer(saved: Any, asked: Any, where: Mapping[str, Any]) -> Any:
    """The quantizer that transformers would make from the `saved` and the `asked` configs, or None
    if it does not know the scheme."""
    from transformers.quantizers import AutoHfQuantizer

    knows = getattr(AutoHfQuantizer, "supports_quant_method", bool)
    if isinstance(saved, dict) and not knows(saved):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the load gives them again
        config = (
            asked if saved is None else AutoHfQuantizer.merge_quantization_configs(saved, asked)
        )
        quantizer = AutoHfQuantizer.from_config(config, pre_quantized=saved is not None)
        quantizer.validate_environment(**where, weights_only=True)
    return quantizer


def _dequantizes(scheme: Any) -> bool:
    return getattr(scheme, "dequantize", not getattr(scheme, "run_compressed", True))


def warn_if_dequantized(model: nn.Module, method: str | None, options: Mapping[str, Any]) -> None:
    """Warn if transformers dequantised the model unasked. It does so where a kernel is missing, and
    only logs it."""
    if method in (None, *schemes.SUPPORTED) or _dequantizes(options.get("quantization_config")):
        return
    left = schemes.config_of(model.config)
    if left is None or _dequantizes(left):
        total = sum(map(subclasses.nbytes, model.parameters()))
        warn(
            f"The checkpoint is quantised with {method}, which has no kernels here, so "
            f"transformers dequantised it. The base takes {size(total)}, and is sharded and sent "
            "at that size."
        )

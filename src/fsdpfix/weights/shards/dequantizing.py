"""Turning the clone of a quantised layer into an unquantised one."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import subclasses, tensors
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ...quantization import bnb, fp8, packing


def dequantize(module: Any, shard: LocalShard, full: Tensor) -> Tensor:
    """`full`, dequantised if it is a tensor subclass or bitsandbytes' weight of `module`."""
    packed = packing.of(shard.owner) if tensors.is_dtensor(shard.owner) else None
    if packed and packed.layout:
        full = packed.layout.like.clone() if full.is_meta else packed.restore(full)
    if subclasses.is_wrapper(full):
        return _from_subclass(full)
    if len(shard.shape) != 2 or not bnb.is_layer(module):
        return full
    state = getattr(shard.owner, "quant_state", None) or getattr(module, "quant_state", None)
    if state is not None:
        if full.is_meta:
            return torch.empty(state.shape, dtype=state.dtype, device="meta")
        functional = importlib.import_module("bitsandbytes.functional")
        return functional.dequantize_4bit(full.to(state.absmax.device), state).to(full.device)
    if full.dtype != torch.int8:
        return full  # not quantised yet
    scales = getattr(shard.owner, "SCB", None)
    scales = module.state.SCB if scales is None else scales
    return full * (scales.to(full.device).float().unsqueeze(1) / 127)


def _from_subclass(weight: Tensor) -> Tensor:
    """Dequantise a tensor subclass. Most have `dequantize`, and others decode in `to`."""
    for decode in (lambda: weight.dequantize(), lambda: weight.to(weight.dtype)):
        with suppress(TypeError, NotImplementedError):
            if not subclasses.is_wrapper(plain := decode()):
                return plain.detach().to(weight.dtype).contiguous()
    raise FsdpFixError(
        f"A {type(weight).__name__} cannot be dequantised. Use save_adapter, and merge it into "
        "the unquantised base."
    )


def apply_scales(module: Any, params: Mapping[str, nn.Parameter], dtype: torch.dtype) -> Any:
    """The clone's `params`, with each FP8 weight in `dtype` and without its scales."""
    plain, scaled = fp8.dequantized(module, params, dtype), fp8.parameter_names(module)
    return {
        key: nn.Parameter(plain[key], False) if key in plain else param
        for key, param in params.items()
        if key in plain or key not in scaled
    }


def make_plain(module: nn.Module, clone: nn.Module) -> None:
    """Give the clone of a quantised layer, or of PEFT's layer around one, the plain class."""
    if bnb.is_layer(module):
        clone.__class__ = nn.Linear
        return
    if "quantization_backend" in vars(clone):  # PEFT's newer methods have this, not a subclass
        vars(clone)["quantization_backend"] = None
    package, _, leaf = type(clone).__module__.rpartition(".")
    if package.startswith("peft.") and leaf in ("bnb", "torchao"):  # its merge would requantise
        plain = vars(importlib.import_module(f"{package}.layer"))
        clone.__class__ = plain.get("Linear") or plain.get("SVDLinear") or type(clone)
        vars(clone).setdefault("fan_in_fan_out", False)
        vars(clone).setdefault("is_target_conv_1d_layer", False)

"""Turning the clone of a bitsandbytes layer into an unquantised one."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ...common.local_shards import LocalShard


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and any(
        cls.__name__ in ("Linear4bit", "Linear8bitLt") for cls in type(module).__mro__
    )


def dequantize(module: Any, shard: LocalShard, full: Tensor) -> Tensor:
    """`full`, dequantised if it is the packed weight of `module`."""
    if len(shard.shape) != 2 or not _is_quantized(module):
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


def make_plain(module: nn.Module, clone: nn.Module) -> None:
    """Give the clone of a quantised layer, or of PEFT's layer around one, the plain class."""
    if _is_quantized(module):
        clone.__class__ = nn.Linear
        return
    package, _, leaf = type(module).__module__.rpartition(".")
    if package.startswith("peft.") and leaf == "bnb":  # its merge would quantise again
        plain = vars(importlib.import_module(f"{package}.layer"))
        clone.__class__ = plain.get("Linear") or plain.get("SVDLinear") or type(clone)

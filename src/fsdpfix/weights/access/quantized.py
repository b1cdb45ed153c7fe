"""bitsandbytes' layers as plain ones."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from .local_shards import LocalShard


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and any(
        cls.__name__ in ("Linear4bit", "Linear8bitLt") for cls in type(module).__mro__
    )


def unpack(module: Any, part: LocalShard, whole: Tensor) -> Tensor:
    """`whole`, decoded if it is the packed weight of `module`."""
    if len(part.shape) != 2 or not is_quantized(module):
        return whole
    state = getattr(part.owner, "quant_state", None) or getattr(module, "quant_state", None)
    if state is not None:
        if whole.is_meta:
            return torch.empty(state.shape, dtype=state.dtype, device="meta")
        functional = importlib.import_module("bitsandbytes.functional")
        return functional.dequantize_4bit(whole.to(state.absmax.device), state).to(whole.device)
    if whole.dtype != torch.int8:
        return whole  # not quantised yet
    scales = getattr(part.owner, "SCB", None)
    scales = module.state.SCB if scales is None else scales
    return whole * (scales.to(whole.device).float().unsqueeze(1) / 127)


def make_plain(module: nn.Module, twin: nn.Module) -> None:
    """Give the twin of a quantised layer, or of PEFT's layer around one, the plain class."""
    if is_quantized(module):
        twin.__class__ = nn.Linear
        return
    package, _, leaf = type(module).__module__.rpartition(".")
    if package.startswith("peft.") and leaf == "bnb":  # its merge would quantise again
        plain = vars(importlib.import_module(f"{package}.layer"))
        twin.__class__ = plain.get("Linear") or plain.get("SVDLinear") or type(twin)

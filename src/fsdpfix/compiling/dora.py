"""Letting dynamo trace PEFT's DoRA.

DoRA calls PEFT's `dequantize_module_weight`, which recognises a quantised weight in a way that
dynamo cannot trace. dynamo is given an equivalent to trace in its place.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn


def make_traceable() -> None:
    """Register the substitute, if PEFT is imported. It lasts as long as the process, and changes no
    eager call."""
    integrations = sys.modules.get("peft.utils.integrations")
    if hasattr(integrations, "dequantize_module_weight"):
        _substitute(integrations)


@functools.cache
def _substitute(integrations: Any) -> None:
    original = integrations.dequantize_module_weight

    @torch.compiler.substitute_in_graph(original, skip_signature_check=True)
    def dequantize(module: Any) -> Any:
        if not hasattr(module, "W_q"):  # HQQ's layers have that in place of `weight`
            if type(module.weight) in (nn.Parameter, Tensor):
                return module.weight
            if getattr(module.weight, "quant_state", None) is not None:  # bitsandbytes, 4 bits
                import bitsandbytes.functional as bnb

                return bnb.dequantize_4bit(module.weight.data, module.weight.quant_state)
        return uncompiled(module)

    uncompiled = torch.compiler.disable(original)

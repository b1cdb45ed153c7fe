"""Letting dynamo trace PEFT's DoRA, whose way to tell a quantised weight is one that it cannot."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn


def make_traceable() -> None:
    """It changes only what dynamo traces, and lasts for the process."""
    integrations = sys.modules.get("peft.utils.integrations")
    if hasattr(integrations, "dequantize_module_weight"):
        _substitute(integrations)


@functools.cache
def _substitute(integrations: Any) -> None:
    original = integrations.dequantize_module_weight

    @torch.compiler.substitute_in_graph(original, skip_signature_check=True)
    def dequantize(module: Any) -> Any:
        if not hasattr(module, "W_q"):  # HQQ's
            if type(module.weight) in (nn.Parameter, Tensor):
                return module.weight
            if getattr(module.weight, "quant_state", None) is not None:  # 4 bits
                import bitsandbytes.functional as bnb

                return bnb.dequantize_4bit(module.weight.data, module.weight.quant_state)
        return as_it_is(module)

    as_it_is = torch.compiler.disable(original)

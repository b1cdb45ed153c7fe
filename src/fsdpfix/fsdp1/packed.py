"""Quantised weights under plain FSDP1, which flattens only floats, and casts them all."""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ..compat import modules, subclasses
from ..errors import FsdpFixError, warn
from ..quantization import foreign


def limit(model: nn.Module, ignored: Container[int], param_dtype: torch.dtype | None) -> str | None:
    """Why plain FSDP1 cannot run `model`, or None if it can. `ignored` has the `id` of each
    parameter in FSDP1's `ignored_states`."""
    if name := _unflattenable(model, ignored):
        return f"plain FSDP1 cannot flatten {name}"
    for module in modules.walk(model) if param_dtype else ():
        for param in _packed_floats(module).values():
            if param.dtype != param_dtype and id(param) not in ignored:
                return "mixed precision would cast quantised weights"
    return None


def guard(model: nn.Module) -> None:
    """Warn of weights that cannot be flattened, and refuse a forward pass on packed weights that
    were cast. A policy cannot refuse sooner: it sees neither `ignored_states` nor
    `mixed_precision`."""
    if name := _unflattenable(model, ()):
        warn(
            f"FSDP1 cannot flatten {name}, so it will fail unless such weights are in "
            "ignored_states. fsdpfix.apply_fsdp1 replicates them, and apply_fsdp2 shards them."
        )
    for module in modules.walk(model):
        if dtypes := {key: param.dtype for key, param in _packed_floats(module).items()}:
            module.register_forward_pre_hook(functools.partial(_require_uncast, dtypes))


def _unflattenable(model: nn.Module, ignored: Container[int]) -> str | None:
    for name, param in modules.named_parameters(model):
        is_plain = (param.is_floating_point() or param.is_complex()) and param.element_size() > 1
        if (not is_plain or subclasses.is_wrapper(param)) and id(param) not in ignored:
            return name
    return None


def _packed_floats(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's quantised weights whose bytes are viewed as floats, so that FSDP1 takes them."""
    known = foreign.codes(module)
    return {
        key: param
        for key, param in modules.own_parameters(module).items()
        if param is not None and param.is_floating_point()
        if key in known or getattr(param, "quant_state", None) is not None
    }


def _require_uncast(dtypes: dict[str, torch.dtype], module: nn.Module, args: Any) -> None:
    for key, dtype in dtypes.items():
        if (cast := getattr(module, key).dtype) != dtype:
            raise FsdpFixError(
                f"FSDP1's mixed precision has cast the quantised {key} of a "
                f"{type(module).__name__} from {dtype} to {cast}, so it no longer decodes. Leave "
                "param_dtype out, or use fsdpfix.apply_fsdp1, which does not cast it."
            )

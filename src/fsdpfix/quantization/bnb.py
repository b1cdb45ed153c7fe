"""bitsandbytes' layers, and the scales that it keeps beside a weight."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and any(
        cls.__name__ in ("Linear4bit", "Linear8bitLt") for cls in type(module).__mro__
    )


def scales(param: Any) -> list[Tensor]:
    """The tensors, other than the packed weight itself, that are needed to dequantise `param`."""
    state = getattr(param, "quant_state", None)
    nested = getattr(state, "state2", None)
    values = [
        getattr(level, name, None) for level in (state, nested) for name in ("absmax", "offset")
    ]
    return [value for value in (*values, getattr(param, "SCB", None)) if isinstance(value, Tensor)]


def saved_scales(name: str, param: Any) -> dict[str, Tensor]:
    """The entries that a 4-bit layer puts in a state dict beside its weight, whose key is
    `name`."""
    if (state := getattr(param, "quant_state", None)) is not None:
        return {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {}


def move_scales(param: Any, device: torch.device) -> None:
    """Move the scales to `device`, after the weight's `data` has been moved there."""
    if getattr(param, "quant_state", None) is not None:
        param.quant_state.to(device)
    if getattr(param, "SCB", None) is not None:
        param.CB, param.SCB = None, param.SCB.to(device)


def prepare(layer: Any) -> None:
    """Stop a bitsandbytes layer from keeping or changing its weight where FSDP cannot see it. Any
    other module is left alone."""
    if vars(layer).get("support_avx512bf16_for_cpu"):
        # On such a CPU, bitsandbytes repacks a 4-bit weight and its scales in place at the first
        # call in eval mode. Resharding would undo that for the weight, but not for the scales.
        layer.support_avx512bf16_for_cpu = False
        layer.state_dict()  # undoes an earlier repacking
    weight, state = modules.own_parameters(layer).get("weight"), vars(layer).get("state")
    if hasattr(weight, "SCB") and hasattr(state, "CB") and not state.has_fp16_weights:
        _follow_weight(layer, state)


def _follow_weight(layer: Any, state: Any) -> None:
    """Make an 8-bit layer's `state` read the layer's current weight.

    Otherwise the first call moves the weight into `state`, where it would stay unsharded.
    """
    if layer.weight.dtype == torch.int8 and "layer" not in vars(state):
        layer.weight.CB, layer.weight.SCB = None, _scales_of(state, layer)
        vars(state).update(CB=None, SCB=None, layer=layer)
        # torch's `get_model_state_dict` looks up each key as an attribute.
        vars(layer).update(SCB=None, weight_format=None)
        state.__class__ = _following(state.__class__)


def _scales_of(state: Any, layer: Any) -> Tensor | None:
    on_weight = getattr(layer.weight, "SCB", None)
    return vars(state).get("SCB") if on_weight is None else on_weight


@functools.cache
def _following(cls: type) -> type:
    """A subclass of bitsandbytes' state, whose weight `CB` and scales `SCB` are read from the
    layer."""
    weight = property(lambda state: state.layer.weight.data, lambda state, value: None)
    scale = property(
        lambda state: _scales_of(state, state.layer),
        lambda state, value: vars(state).update(SCB=value),
    )
    return type(cls.__name__, (cls,), {"CB": weight, "SCB": scale})

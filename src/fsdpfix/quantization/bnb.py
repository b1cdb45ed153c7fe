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
    """What it takes, besides the packed bytes, to decode a weight."""
    state = getattr(param, "quant_state", None)
    nested = getattr(state, "state2", None)
    parts = [getattr(each, name, None) for each in (state, nested) for name in ("absmax", "offset")]
    return [part for part in (*parts, getattr(param, "SCB", None)) if isinstance(part, Tensor)]


def saved_scales(name: str, param: Any) -> dict[str, Tensor]:
    """What a layer puts in a state dict beside its weight, which is called `name`."""
    if (state := getattr(param, "quant_state", None)) is not None:
        return {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {}


def move_scales(param: Any, device: torch.device) -> None:
    """Bring them along, once the weight's `data` has been moved."""
    if getattr(param, "quant_state", None) is not None:
        param.quant_state.to(device)
    if getattr(param, "SCB", None) is not None:
        param.CB, param.SCB = None, param.SCB.to(device)


def prepare(layer: Any) -> None:
    if vars(layer).get("support_avx512bf16_for_cpu"):
        # Such a CPU repacks a 4-bit weight in place when it first evaluates. That would change
        # the scales for good, and the weight only until it is resharded.
        layer.support_avx512bf16_for_cpu = False
        layer.state_dict()  # which undoes an earlier repacking
    weight, state = modules.own_parameters(layer).get("weight"), vars(layer).get("state")
    if hasattr(weight, "SCB") and hasattr(state, "CB") and not state.has_fp16_weights:
        _follow_weight(layer, state)


def _follow_weight(layer: Any, state: Any) -> None:
    """An 8-bit layer's first call moves the weight to its `state`, where it would stay whole."""
    if layer.weight.dtype == torch.int8 and "layer" not in vars(state):
        layer.weight.CB, layer.weight.SCB = None, _scales_of(state, layer)
        vars(state).update(CB=None, SCB=None, layer=layer)
        # torch's `get_model_state_dict` looks up each key as an attribute.
        vars(layer).update(SCB=None, weight_format=None)
        state.__class__ = _following(state.__class__)


def _scales_of(state: Any, layer: Any) -> Tensor | None:
    found = getattr(layer.weight, "SCB", None)
    return vars(state).get("SCB") if found is None else found


@functools.cache
def _following(cls: type) -> type:
    weight = property(lambda state: state.layer.weight.data, lambda state, value: None)
    scale = property(
        lambda state: _scales_of(state, state.layer),
        lambda state, value: vars(state).update(SCB=value),
    )
    return type(cls.__name__, (cls,), {"CB": weight, "SCB": scale})

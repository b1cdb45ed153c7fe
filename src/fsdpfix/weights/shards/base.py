"""The base model inside an adapted one: its layers and its own names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ...compat import modules
from ...engine.local_shards import LocalShard
from ...planning import tree
from ...unwrap import unwrap
from .view import View, children

_INSIDE = ("base_layer", "token_adapter", "original_module")  # where PEFT keeps what it wraps
_LAYERS: "WeakKeyDictionary[View, list[Layer]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Layer:
    """A PEFT layer with all that is under it, or any other module without its children."""

    prefix: str  # in the base model
    module: nn.Module
    adapted: bool


def is_peft_layer(module: nn.Module) -> bool:
    if not tree.holds_adapters(module):
        return False
    early = isinstance(module, nn.Linear | nn.Embedding | nn.Conv2d)  # before peft 0.7
    return early or not set(_INSIDE).isdisjoint(modules.own_children(module))


def without_peft(module: nn.Module) -> nn.Module:
    """The user's model inside a PEFT model or tuner; any other module as it is."""
    while tree.holds_adapters(module) and not is_peft_layer(module):
        own = dict(children(module))
        inside = own.get("base_model", own.get("model"))
        if inside is None:
            break
        module = inside
    return module


def layers(module: nn.Module, prefix: str = "") -> Iterator[Layer]:
    module = without_peft(module)
    yield Layer(prefix, module, adapted := is_peft_layer(module))
    for key, child in () if adapted else children(module):
        yield from layers(child, f"{prefix}{key}.")


def layers_of(view: View) -> list[Layer]:
    """Those of its whole model. A save asks many times."""
    if view not in _LAYERS:
        _LAYERS[view] = list(layers(view.root))
    return _LAYERS[view]


def adapted_shards(view: View, *, merged: bool = False) -> set[LocalShard]:
    """The base's weights that have an adapter, or that have one `merged` in."""
    found = (each.module for each in layers_of(view) if each.adapted)
    found = (module for module in found if not merged or getattr(module, "merged", False))
    return {shard for module in found for shard in view.own_shards[original(module)].values()}


def replacement(layer: Any) -> nn.Module | None:
    """The module that takes a PEFT layer's place in a merge. Early PEFT's layers have none."""
    if "modules_to_save" in modules.own_children(layer):
        active = getattr(layer, "active_adapters", None) or layer.active_adapter
        for name in [active] if isinstance(active, str) else active:
            if name in layer.modules_to_save:
                return unwrap(layer.modules_to_save[name])
    return _inside(layer)


def original(module: nn.Module) -> nn.Module:
    """The module that was in this place before PEFT came."""
    inside = _inside(module) if is_peft_layer(module) else None
    return module if inside is None else original(inside)


def _inside(layer: nn.Module) -> nn.Module | None:
    own = dict(children(layer))
    return next((own[key] for key in _INSIDE if key in own), None)


def named_tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a layer's clone that belong to the base model, under its names."""
    adapted = is_peft_layer(module)
    if adapted and (inside := replacement(module)) is not None:
        yield from named_tensors(inside, prefix)
        return
    for key, tensor in (*modules.own_parameters(module).items(), *modules.stored_buffers(module)):
        if key == "weight" and _was_transposed(module):
            yield prefix + key, nn.Parameter(tensor.T.contiguous(), False)
        elif tensor is not None:
            yield prefix + key, tensor
    for key, child in () if adapted else children(module):
        yield from named_tensors(child, f"{prefix}{key}.")


def _was_transposed(module: nn.Module) -> bool:
    """transformers quantises GPT-2's `Conv1D` as a linear layer."""
    return not issubclass(vars(module).get("source_cls", nn.Linear), nn.Linear)


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "config_class") and hasattr(type(module), "save_pretrained")


def is_diffusers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "config_name") and hasattr(type(module), "save_config")


def transformers_model(view: View) -> Any:
    """The outermost one, or None."""
    return next(filter(is_transformers_model, view.modules.values()), None)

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

    prefix: str  # its name in the base model, as "" or "a.b."
    module: nn.Module
    adapted: bool  # whether it is a PEFT layer


def is_peft_layer(module: nn.Module) -> bool:
    """Whether PEFT put `module` in the place of one of the base model's modules."""
    if not tree.holds_adapters(module):
        return False
    early = isinstance(module, nn.Linear | nn.Embedding | nn.Conv2d)  # PEFT's, before 0.7
    return early or not set(_INSIDE).isdisjoint(modules.own_children(module))


def without_peft(module: nn.Module) -> nn.Module:
    """The user's model inside a PEFT model or tuner; any other module as it is."""
    while tree.holds_adapters(module) and not is_peft_layer(module):
        named = dict(children(module))
        inside = named.get("base_model", named.get("model"))
        if inside is None:
            break
        module = inside
    return module


def layers(module: nn.Module, prefix: str = "", adapter: str | None = None) -> Iterator[Layer]:
    """The base model's modules below `module`, each before its children. With an `adapter`, a PEFT
    layer that has only other adapters is replaced by the module that it wraps."""
    module = without_peft(module)
    if adapter and is_peft_layer(module) and not tree.params_of_adapter(module, adapter):
        module = original(module)
    yield Layer(prefix, module, adapted := is_peft_layer(module))
    for key, child in () if adapted else children(module):
        yield from layers(child, f"{prefix}{key}.", adapter)


def layers_of(view: View) -> list[Layer]:
    """`layers` of the entire model. It is cached, because one save asks many times."""
    if view not in _LAYERS:
        _LAYERS[view] = list(layers(view.root))
    return _LAYERS[view]


def adapted_shards(view: View, *, merged: bool = False) -> set[LocalShard]:
    """The base's weights that have an adapter, or that have one `merged` in."""
    wrappers = (layer.module for layer in layers_of(view) if layer.adapted)
    wrappers = (module for module in wrappers if not merged or getattr(module, "merged", False))
    return {shard for module in wrappers for shard in view.own_shards[original(module)].values()}


def replacement(layer: Any) -> nn.Module | None:
    """The module that takes a PEFT layer's place in a merge.

    It is None before peft 0.7, whose layers subclass torch's instead of wrapping them.
    """
    if "modules_to_save" in modules.own_children(layer):
        active = getattr(layer, "active_adapters", None) or layer.active_adapter
        for name in [active] if isinstance(active, str) else active:
            if name in layer.modules_to_save:
                return unwrap(layer.modules_to_save[name])
    return _wrapped_module(layer)


def original(module: nn.Module) -> nn.Module:
    """The module that was in this place before PEFT came."""
    inside = _wrapped_module(module) if is_peft_layer(module) else None
    return module if inside is None else original(inside)


def _wrapped_module(layer: nn.Module) -> nn.Module | None:
    named = dict(children(layer))
    return next((named[key] for key in _INSIDE if key in named), None)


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
    """Whether it was GPT-2's `Conv1D`, whose weight transformers transposes to quantise it."""
    return not issubclass(vars(module).get("source_cls", nn.Linear), nn.Linear)


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "config_class") and hasattr(type(module), "save_pretrained")


def is_diffusers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "config_name") and hasattr(type(module), "save_config")


def is_library_model(module: nn.Module) -> bool:
    return is_transformers_model(module) or is_diffusers_model(module)


def transformers_model(view: View) -> Any:
    """The outermost transformers model, or None."""
    return next(filter(is_transformers_model, view.modules.values()), None)

"""Support for PEFT's LoRA on `nn.MultiheadAttention`, which merges itself in every forward pass.

PEFT adds the adapter to the base weights in place, and then replaces those with new tensors. The
tensors that FSDP manages must never be replaced, and must not change during a pass. So PEFT's code
is given copies of the weights. After a forward pass the copies are dropped. After the user's own
`merge` or `unmerge`, their values are written to the real weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from ..compat import modules, tensors
from ..planning import tree
from . import methods
from .arguments import Arguments

_on_copies: "WeakSet[nn.Module]" = WeakSet()


def install(model: nn.Module) -> None:
    """Wrap the methods of each such layer in `model`. Call it again after adding layers."""
    for layer in filter(tree.holds_adapters, modules.walk(model)):
        if isinstance(tree.base_layer(layer), nn.MultiheadAttention):
            methods.wrap_once(layer, "forward", tensors.eager(_forward), "attention")
            for name in "merge", "unmerge":
                methods.wrap_once(layer, name, _merge, "attention")


def runs_on_copies(layer: nn.Module) -> bool:
    """Whether `layer` is, or is inside, such a layer whose forward pass is running on copies."""
    return layer in _on_copies


def _forward(layer: Any, method: Any, call: Arguments) -> Any:
    if getattr(layer, "merged", False) or getattr(layer, "disable_adapters", False):
        return call.run(method)
    with _on_new_parameters(layer):
        _on_copies.update(inside := modules.walk(layer))
        try:
            return call.run(method)
        finally:
            _on_copies.difference_update(inside)


def _merge(layer: Any, method: Any, call: Arguments) -> Any:
    if runs_on_copies(layer):
        return call.run(method)
    with _on_new_parameters(layer) as weights:
        result = call.run(method)
        for module, name, weight in weights:
            weight.data.copy_(getattr(module, name).data)
    return result


@contextmanager
def _on_new_parameters(layer: nn.Module) -> Iterator[list[tuple[nn.Module, str, Tensor]]]:
    """Give the layer copies of its two base weights. Yield `(module, name, real weight)` for
    each."""
    attention = tree.base_layer(layer)
    places = (attention, "in_proj_weight"), (tree.base_layer(attention.out_proj), "weight")
    weights = [(module, name, getattr(module, name)) for module, name in places]
    tables = [dict(modules.own_parameters(module)) for module, _ in places]
    for module, name, weight in weights:
        vars(module).pop(name, None)
        modules.own_parameters(module)[name] = nn.Parameter(weight.detach().clone(), False)
    try:
        yield weights
    finally:
        for (module, name, weight), table in zip(weights, tables, strict=True):
            modules.own_parameters(module).clear()
            modules.own_parameters(module).update(table)  # restores their order too
            vars(module).pop(name, None)
            if name not in table:  # FSDP1 with `use_orig_params=False` keeps it as an attribute
                vars(module)[name] = weight

"""PEFT's LoRA on `nn.MultiheadAttention`, which merges and unmerges itself in every forward pass.

It adds to the base's weights in place, and replaces them with new parameters. FSDP's own must be
neither changed nor replaced, so that layer is given copies.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import nn

from ..compat import modules, tensors
from ..planning import tree
from . import methods
from .arguments import Arguments

_on_copies: "WeakSet[nn.Module]" = WeakSet()


def install(model: nn.Module) -> None:
    """Calling it again takes in new layers."""
    for layer in filter(tree.holds_adapters, modules.walk(model)):
        attends = isinstance(tree.base_layer(layer), nn.MultiheadAttention)
        if attends and not methods.is_wrapped(layer, "forward"):
            methods.wrap(layer, "forward", tensors.eager(_forward))


def runs_on_copies(layer: nn.Module) -> bool:
    return layer in _on_copies


def _forward(layer: Any, method: Any, call: Arguments) -> Any:
    if getattr(layer, "merged", False) or getattr(layer, "disable_adapters", False):
        return call.run(method)
    attention = tree.base_layer(layer)
    with restoring_parameters(inside := modules.walk(layer)):
        for module in attention, tree.base_layer(attention.out_proj):
            name = "in_proj_weight" if module is attention else "weight"
            copy = getattr(module, name).detach().clone()
            vars(module).pop(name, None)
            modules.own_parameters(module)[name] = nn.Parameter(copy, requires_grad=False)
        _on_copies.update(inside)
        try:
            return call.run(method)
        finally:
            _on_copies.difference_update(inside)


@contextmanager
def restoring_parameters(owners: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each module has its parameters back, in their order, and any that it gained."""
    before = [(m, dict(modules.own_parameters(m)), dict(vars(m))) for m in owners]
    try:
        yield
    finally:
        for module, params, attributes in before:
            table = modules.own_parameters(module)
            views = {name: attributes[name] for name in table.keys() & attributes.keys()}  # FSDP1's
            gained = {k: v for k, v in table.items() if k not in params and k not in views}
            table.clear()
            table.update(params | gained)
            for name in params.keys() - attributes.keys():
                vars(module).pop(name, None)
            vars(module).update(views)

"""transformers' parallel styles, where PEFT or gradient accumulation would make them wrong.

A style replaces a module's `forward`, or adds a hook. Only its closure tells what it was given.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...compat import autograd, modules, tensors
from ...errors import FsdpFixError
from ...planning import tree

_SUMMED = "_fsdpfix_summed"


def _closure(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    is_theirs = inspect.isfunction(function) and function.__module__.startswith("transformers.")
    return dict(inspect.getclosurevars(function).nonlocals) if is_theirs else {}


def _installed(module: nn.Module) -> dict[str, Any]:
    found = _closure(vars(module).get("forward"))
    return found if {"self", "module"} <= found.keys() else {}


def of(module: nn.Module) -> Any:
    """The style that has replaced the module's `forward`, or None."""
    return _installed(module).get("self")


def repairs(name: str, module: nn.Module) -> Iterator[Callable[[], None]]:
    """What has to be changed about `module`. Nothing is, until each is called."""
    if (style := _installed(module)) and style["module"] is not module:
        # The `forward` of a deep copy, as `modules_to_save` makes, still runs the original.
        if "mesh" not in style:
            raise FsdpFixError(
                f"{name} is a copy of expert-parallel experts. Adapt them with target_parameters."
            )
        yield partial(_move, module, module)
    if (base := tree.base_layer(module)) is not module and _needs_style(module, base):
        yield partial(_move, base, module)
    for key, hook in modules.forward_pre_hooks(module).items():
        if mesh := _closure(_closure(hook).get("_all_reduce_grad")).get("mesh"):
            yield partial(_sum_each_gradient, module, key, mesh)


def _needs_style(layer: nn.Module, base: nn.Module) -> bool:
    """A style that splits no weight acts on the output, so it must cover the adapter's too."""
    styled = [each for each in modules.walk(layer) if of(each)]
    own = modules.own_parameters(base).values()
    adds = "base_layer" in modules.own_children(layer) and not hasattr(layer, "parameter_name")
    return adds and styled == [base] and not any(map(tensors.is_dtensor, own))


def _move(source: nn.Module, target: nn.Module) -> None:
    style = _installed(source)
    del vars(source)["forward"]
    style["self"].install_forward(target, style["mesh"], config=style.get("config"))


def _sum_each_gradient(module: nn.Module, key: int, mesh: Any) -> None:
    """A norm on this rank's heads has a partial gradient. transformers all-reduces `.grad` after
    each pass, which counts the earlier passes again."""

    def summed(grad: Tensor) -> Tensor:
        dist.all_reduce(grad := grad.clone(), group=mesh.get_group())
        return grad

    def hook(called: nn.Module, args: Any) -> None:
        for param in called.parameters() if torch.is_grad_enabled() else ():
            if param.requires_grad and vars(param).get(_SUMMED) != id(param):  # a copy has no hook
                vars(param)[_SUMMED] = id(param)
                param.register_hook(summed)

    modules.forward_pre_hooks(module)[key] = tensors.eager(hook)
    for table in filter(None, map(autograd.post_accumulate_hooks, module.parameters())):
        for theirs in [at for at, each in table.items() if "mesh" in _closure(each)]:
            del table[theirs]

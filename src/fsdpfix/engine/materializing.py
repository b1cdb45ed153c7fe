"""A model that is sharded on the meta device, and then given memory by `to_empty`.

The base model's files hold neither its adapters nor its non-persistent buffers, such as rotary
frequencies, so loading them leaves those uninitialised. They are therefore filled with a marker
when they get memory, and the first forward pass looks for it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from ..errors import FsdpFixError, listed
from ..planning import tree
from . import methods
from .arguments import Arguments

_KEYS = "_fsdpfix_unset"  # on a module: the keys of its tensors that need values
_BYTE = 0x7F  # the marker for integers and booleans. For floats it is NaN.


def prepare(model: nn.Module) -> None:
    """Call it once the parameters are shards, and the units have their own `_apply`."""
    adapters = tree.adapter_param_ids(model)
    for module in modules.walk(model):
        keys = [k for k, p in modules.own_parameters(module).items() if id(p) in adapters]
        keys += [k for k in modules.own_buffers(module) if not modules.is_persistent(module, k)]
        if keys := [key for key in keys if getattr(getattr(module, key), "is_meta", False)]:
            vars(module)[_KEYS] = keys
            methods.wrap(module, "_apply", _mark_new_memory)
        # Lightning calls `reset_parameters` on each module, and a linear layer's is random.
        for factor in modules.own_children(module).get("lora_B", nn.Module()).children():
            if any(param.is_meta for param in factor.parameters()):
                vars(factor)["reset_parameters"] = partial(_zero, factor)


def _zero(module: nn.Module) -> None:
    for param in module.parameters():
        nn.init.zeros_(param)


def _mark_new_memory(module: nn.Module, method: Any, call: Arguments) -> Any:
    on_meta = [key for key, tensor in _unset(module).items() if tensor.is_meta]
    result = call.run(method)
    for tensor in (tensor for key, tensor in _unset(module).items() if key in on_meta):
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
        else:
            subclasses.flat_bytes(tensor).fill_(_BYTE)
    return result


def _unset(module: nn.Module) -> dict[str, Tensor]:
    """The module's tensors that needed values when it was sharded, as plain tensors."""
    found = {key: getattr(module, key, None) for key in vars(module).get(_KEYS, ())}
    return {key: tensors.local(t).detach() for key, t in found.items() if t is not None}


def _is_marked(tensor: Tensor) -> bool:
    if tensors.has_no_data(tensor) or not tensor.numel():
        return False
    marks = tensor.isnan() if tensor.is_floating_point() else subclasses.flat_bytes(tensor) == _BYTE
    return bool(marks.all())


def require_values(model: nn.Module) -> None:
    """Before the first forward pass, refuse a model that still has the markers."""
    for name, param in model.named_parameters():
        if param.is_meta:
            raise FsdpFixError(
                f"{name} is still on the meta device. Call model.to_empty(device=...) and "
                "load the weights first, or build the model with fsdpfix.from_pretrained."
            )
    unset = {name: module for name, module in model.named_modules() if _lacks_values(module)}
    for name, module in unset.items():
        with _hiding_stored_tensors(module):
            _initialise_by_transformers(model, name)
    if missing := [name for name, module in unset.items() if _lacks_values(module)]:
        raise FsdpFixError(
            f"{listed(missing)}: got memory from to_empty(), but no values. The base model's files "
            "hold no adapter, and no checkpoint holds a non-persistent buffer. Initialise or load "
            "them, or build the model with fsdpfix.from_pretrained."
        )
    for module in modules.walk(model):
        vars(module).pop(_KEYS, None)


def _lacks_values(module: nn.Module) -> bool:
    """One tensor with values is enough: a module may keep a spare copy that it never reads."""
    held = _unset(module).values()
    return bool(held) and all(map(_is_marked, held))


@contextmanager
def _hiding_stored_tensors(root: nn.Module) -> Iterator[None]:
    """Put meta tensors in place of all that a checkpoint holds, so that nothing overwrites it."""
    with ExitStack() as undo:
        for module in modules.walk(root):
            for table in modules.own_parameters(module), modules.own_buffers(module):
                for key, tensor in table.items():
                    if tensor is not None and modules.is_persistent(module, key):
                        undo.callback(table.update, {key: tensor})
                        table[key] = torch.empty(tensor.shape, device="meta")
        yield


def _initialise_by_transformers(model: nn.Module, name: str) -> None:
    """From version 5, the `_init_weights` of the model around a module computes its buffers."""
    steps = name.split(".")
    for depth in reversed(range(len(steps))):
        owner = model.get_submodule(".".join(steps[:depth]))
        if initialise := getattr(type(owner), "_init_weights", None):
            return initialise(owner, model.get_submodule(name))

"""A model that is sharded on the meta device, and then given memory by `to_empty`.

The base model's files hold neither its adapters nor its non-persistent buffers, such as rotary
frequencies, so loading them leaves those uninitialised. They are therefore filled with a marker
when they get memory. The first forward pass looks for it, and so does a save or a merge before
that. Those that had values, as buffers do under accelerate's `init_empty_weights`, keep them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from ..errors import FsdpFixError, listed
from ..planning import tree
from . import methods
from .arguments import Arguments

# On a module: the key of each tensor that no file will fill, and whether it was given the marker.
_KEYS = "_fsdpfix_unset"
_BYTE = 0x7F  # the marker for integers and booleans. For floats it is NaN.


def prepare(model: nn.Module) -> None:
    """Call it once the parameters are shards, and the units have their own `_apply`."""
    if not any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        return
    adapters = tree.adapter_param_ids(model)
    for module in modules.walk(model):
        keys = [k for k, p in modules.own_parameters(module).items() if id(p) in adapters]
        keys += [k for k in modules.own_buffers(module) if not modules.is_persistent(module, k)]
        if keys:
            vars(module)[_KEYS] = dict.fromkeys(keys, False)
            methods.wrap(module, "_apply", _mark_new_memory)
        # Lightning calls `reset_parameters` on each module, and a linear layer's is random.
        for factor in modules.own_children(module).get("lora_B", nn.Module()).children():
            if any(param.is_meta for param in factor.parameters()):
                vars(factor)["reset_parameters"] = partial(_zero, factor)


def _zero(module: nn.Module) -> None:
    for param in module.parameters():
        nn.init.zeros_(param)


def _mark_new_memory(module: nn.Module, method: Any, call: Arguments) -> Any:
    before = _watched(module)
    result = call.run(method)
    for key, tensor in _watched(module).items():
        if before[key].is_meta:
            vars(module)[_KEYS][key] = True
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
            else:
                subclasses.flat_bytes(tensor).fill_(_BYTE)
        elif _is_to_empty(call.get(0, "fn")):
            tensor.copy_(before[key])
    return result


def _is_to_empty(convert: Callable[[Tensor], Tensor]) -> bool:
    """Whether `convert` ignores values. Only then can it bring a tensor from meta to a device."""
    try:
        return not convert(torch.empty(1, device="meta")).is_meta
    except RuntimeError:
        return False


def _watched(module: nn.Module) -> dict[str, Tensor]:
    """The module's tensors that no file will fill, as plain tensors."""
    found = {key: getattr(module, key, None) for key in vars(module).get(_KEYS, ())}
    return {key: tensors.local(t).detach() for key, t in found.items() if t is not None}


def unset(module: nn.Module) -> list[str]:
    """The keys of the module's tensors that still hold the marker."""
    was_marked = vars(module).get(_KEYS, {})  # another thread's first pass may remove it
    return [key for key, t in _watched(module).items() if was_marked.get(key) and _is_marked(t)]


def _is_marked(tensor: Tensor) -> bool:
    if tensors.has_no_data(tensor) or not tensor.numel():
        return False
    marks = tensor.isnan() if tensor.is_floating_point() else subclasses.flat_bytes(tensor) == _BYTE
    return bool(marks.all())


def compute_buffers(model: nn.Module) -> None:
    """Before the model is first unsharded, have transformers fill the buffers that it can."""
    for name, param in model.named_parameters():
        if param.is_meta:
            raise FsdpFixError(
                f"{name} is still on the meta device. Call model.to_empty(device=...) and "
                "load the weights first, or build the model with fsdpfix.from_pretrained."
            )
    for name, module in model.named_modules():
        if modules.own_buffers(module).keys() & unset(module):
            with _hiding_all_but_unset_buffers(module):
                _initialise_by_transformers(model, name)


def require_values(model: nn.Module) -> None:
    """Before the first forward pass, refuse a model that still has the markers."""
    refuse(unset_in(model))
    for module in modules.walk(model):
        vars(module).pop(_KEYS, None)


def unset_in(model: nn.Module) -> list[str]:
    """The names of the tensors that still hold the marker."""
    named = model.named_modules()
    return [f"{name}.{key}".lstrip(".") for name, module in named for key in unset(module)]


def refuse(names: list[str]) -> None:
    """Raise if there are any `names`, which are of tensors that still hold the marker."""
    if names:
        raise FsdpFixError(
            f"{listed(names)}: got memory from to_empty(), but no values. The base model's files "
            "hold no adapter, and no checkpoint holds a non-persistent buffer. Initialise or load "
            "them, or build the model with fsdpfix.from_pretrained."
        )


@contextmanager
def _hiding_all_but_unset_buffers(root: nn.Module) -> Iterator[None]:
    """Put meta tensors in place of the parameters, and of the buffers that have values, so that
    nothing overwrites them."""
    with ExitStack() as undo:
        for module in modules.walk(root):
            buffers = modules.own_buffers(module)
            shown = buffers.keys() & unset(module)
            for table in modules.own_parameters(module), buffers:
                for key, tensor in table.items():
                    if tensor is not None and key not in shown:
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

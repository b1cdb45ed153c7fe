"""The FSDP1 side of `gathered`, for wrappers made by `apply_fsdp1` or by hand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..compat import fsdp1, modules, purge_fsdp, wrappers
from ..engine import fsdp_flag, optimizer_hook
from ..errors import FsdpFixError, refuse_backward

# The attribute that leads to the root unit from each module above apply_fsdp1's other units.
ROOT = "fsdpfix_root"


@contextmanager
def summoned(model: nn.Module) -> Iterator[None]:
    """`summon_full_params`, made safe for forward passes and for `param.data = value`."""
    if root := vars(model).get(ROOT):
        model = root.wrapper
    units = fsdp1.units(model)
    already = [fsdp1.in_summon(unit) for unit in units]
    if any(already) and not all(already):
        raise FsdpFixError(
            "gathered() was entered inside a summon_full_params that covers only part of the "
            "model. Leave that block first."
        )
    with ExitStack() as stack:
        if not any(already):
            _require_root(model)
            if not units:
                yield
                return
            purge_fsdp(model)  # or FSDP1 would use stale unsharded weights, and write them back
            outside_ids = {id(param) for _, _, param in modules.places(model)}
            stack.enter_context(units[0].summon_full_params(model))
            stack.enter_context(_guarded(model, outside_ids))
        stack.enter_context(wrappers.summoned_units_bypassed(model))
        stack.enter_context(fsdp_flag.cleared(model))
        yield


def _require_root(model: nn.Module) -> None:
    """Refuse a submodule whose parameters were flattened by a wrapper around it."""
    if not any(fsdp1.is_flattened(param) for _, _, param in modules.places(model)):
        return
    handles = [handle for unit in fsdp1.units(model) for handle in fsdp1.handles(unit)]
    reached = {id(param) for handle in handles for param in fsdp1.holders(handle)}
    for name, param in model.named_parameters():
        if fsdp1.is_flattened(param) and id(param) not in reached:
            raise FsdpFixError(
                f"{name} belongs to an FSDP1 wrapper around the module that gathered() was given. "
                "Pass the outermost wrapper."
            )


@contextmanager
def _guarded(model: nn.Module, outside_ids: set[int]) -> Iterator[None]:
    """Close two gaps of `summon_full_params`.

    Backward would corrupt `.grad`, so it is refused. And FSDP1 writes back only what was edited in
    place, so on exit whatever was assigned to a parameter or to its `.data` is copied into the
    summoned weights. `outside_ids` has the `id` of each parameter that the model held before.
    """
    views = [(param, param.data) for param in model.parameters()]
    flattened = [
        (table, name, param)
        for table, name, param in modules.places(model)
        if id(param) not in outside_ids or fsdp1.is_flattened(param)
    ]
    trained = [param for param, _ in views if param.requires_grad]
    hooks = [param.register_hook(refuse_backward) for param in trained]
    for param in trained:
        optimizer_hook.HOOK.keep_for(param)  # which refuses to step it
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for unit in fsdp1.units(model):
            for handle in fsdp1.handles(unit):
                fsdp1.disown_summoned(handle)
        for param in filter(lambda param: id(param) in outside_ids, trained):
            optimizer_hook.HOOK.release(param)
        with torch.no_grad():
            for table, name, param in flattened:  # transformers loads by replacing parameters
                new = table.get(name)
                if new is not None and new is not param and new.shape == param.shape:
                    table[name] = param.copy_(new)
            for param, view in views:
                if param.data_ptr() != view.data_ptr() and param.shape == view.shape:
                    param.data = view.copy_(param.data)

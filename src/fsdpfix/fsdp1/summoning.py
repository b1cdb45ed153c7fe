"""The FSDP1 side of `gathered`, for wrappers made by `apply_fsdp1` or by hand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..compat import fsdp1, modules, purge_fsdp, wrappers
from ..engine import fsdp_flag, optimizer_hook
from ..errors import FsdpFixError, refuse_backward

ROOT = "fsdpfix_root"  # set on the modules between apply_fsdp1's root and its other units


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
            lasting = {id(param) for _, _, param in modules.places(model)}
            stack.enter_context(units[0].summon_full_params(model))
            stack.enter_context(_guarded(model, lasting))
        stack.enter_context(wrappers.summoned_units_bypassed(model))
        stack.enter_context(fsdp_flag.cleared(model))
        yield


def _require_root(model: nn.Module) -> None:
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
def _guarded(model: nn.Module, lasting: set[int]) -> Iterator[None]:
    """FSDP1 writes back only what was edited in place, and lets backward corrupt `.grad`.

    `lasting` has the `id` of each parameter that the model holds outside the block too.
    """
    views = [(param, param.data) for param in model.parameters()]
    places = [
        p for p in modules.places(model) if id(p[2]) not in lasting or fsdp1.is_flattened(p[2])
    ]
    trained = [param for param, _ in views if param.requires_grad]
    hooks = [param.register_hook(refuse_backward) for param in trained]
    for param in trained:
        optimizer_hook.HOOK.keep_for(param)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for unit in fsdp1.units(model):
            for handle in fsdp1.handles(unit):
                fsdp1.disown_summoned(handle)
        for param in filter(lambda param: id(param) in lasting, trained):
            optimizer_hook.HOOK.release(param)
        with torch.no_grad():
            for table, name, param in places:  # transformers loads by replacing parameters
                if (
                    (new := table.get(name)) is not None
                    and new is not param
                    and new.shape == param.shape
                ):
                    table[name] = param.copy_(new)
            for param, view in views:
                if param.data_ptr() != view.data_ptr() and param.shape == view.shape:
                    param.data = view.copy_(param.data)

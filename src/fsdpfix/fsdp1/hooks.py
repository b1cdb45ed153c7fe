"""Methods of the model inside `apply_fsdp1`'s wrapper.

FSDP1 hands unknown attributes to that model, so `wrapped.generate(...)` and
`wrapped.save_pretrained(...)` would run on flat shards. Each such method either gathers what it
needs, or refuses.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..common import fsdp_flag
from ..common.arguments import Arguments
from ..compat import fsdp1, modules, wrappers
from ..distributed import replication
from ..distributed.order import refuse_sharded_draft
from ..errors import FsdpFixError
from . import summoning
from .schedule import Schedule


def install(
    schedule: Schedule, above_units: Iterable[nn.Module], beside: Iterable[nn.Module]
) -> None:
    for module in beside:
        _replace(module, "forward", _forward, schedule)
        _replace(module, "generate", _generate, schedule)
    for module in above_units:
        vars(module)[summoning.ROOT] = schedule.root
        for name in dir(type(module)):
            if hook := _forward if name.startswith("forward") else _HOOKS.get(name):
                _replace(module, name, hook, schedule)


def _replace(module: nn.Module, name: str, hook: Callable[..., Any], schedule: Schedule) -> None:
    own, function = vars(module).get(name), inspect.getattr_static(type(module), name, None)
    if own is None and not inspect.isfunction(function):
        return

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return hook(schedule, own or MethodType(function, self), args, kwargs)

    # Trainer and generate read the signature. As a method, the door follows a deep copy.
    if own is None:
        vars(module)[name] = MethodType(functools.update_wrapper(call, function), module)
    else:
        vars(module)[name] = functools.update_wrapper(functools.partial(call, module), own)


def _forward(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    if schedule.running or not schedule.offloaded:
        return schedule.root.run(method, args, kwargs)
    call = Arguments(args, kwargs)
    call.move(schedule.ranks.device)  # `inputs.to(model.device)` leaves them on the CPU
    try:
        return schedule.root.run(method, call.args, call.kwargs)
    finally:
        call.write_back()


def _generate(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    """Ranks may finish at different times: each joins the others' gathers until all are done."""
    refuse_sharded_draft(kwargs, schedule.ranks)
    joins = not (schedule.summoned or schedule.order.is_joining or kwargs.get("synced_gpus"))

    def run(*args: Any, **kwargs: Any) -> Any:
        with _reporting_device(getattr(method, "__self__", None), schedule.ranks.device):
            if not joins:
                return method(*args, **kwargs)
            with fsdp_flag.lowered(schedule.root.wrapper), schedule.order.joining():
                output = method(*args, **kwargs)
        schedule.end_joining()
        return output

    return _forward(schedule, run, args, kwargs)


@contextmanager
def _reporting_device(module: Any, device: torch.device) -> Iterator[None]:
    """transformers takes the first parameter's device for the model's, and sends the prompt there.

    With `use_orig_params=False` that parameter is a flat shard, which offload keeps on the CPU.
    """
    first = next(module.parameters(), None) if isinstance(module, nn.Module) else None
    if first is None or first.device == device:
        yield
        return
    table = modules.own_parameters(module)
    table["fsdpfix_device"] = nn.Parameter(first.new_empty(0, device=device), requires_grad=False)
    try:
        yield
    finally:
        del table["fsdpfix_device"]


def _gathered(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    with summoning.summoned(schedule.root.wrapper):
        return method(*args, **kwargs)


def _add(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    """DoRA and modules_to_save read the base weights. PiSSA rewrites them, with random draws."""
    model = schedule.root.wrapper
    with summoning.summoned(model):
        result = method(*args, **kwargs)
        replication.sync_replicated(model, list(model.parameters()), schedule.ranks)
    return result


def _delete(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    for flat in schedule.flats:
        flat.forget_deleted()
    return result


def _load(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    """The other wrappers lie inside the model, where their own hooks serve them."""
    with ExitStack() as stack:
        for unit in filter(fsdp1.is_unit, wrappers.layers(schedule.root.wrapper)):
            if not any(map(fsdp1.is_summoned, fsdp1.handles(unit))):
                stack.enter_context(unit.summon_full_params(unit, recurse=False))
        return method(*args, **kwargs)


def _needs_whole_weights(schedule: Schedule, method: Any, args: Any, kwargs: Any) -> Any:
    from_wrapper = kwargs.get("destination") is not None
    if (
        from_wrapper
        or not schedule.root.flats
        or any(flat.summoned for flat in schedule.root.flats)
    ):
        return method(*args, **kwargs)
    raise FsdpFixError(
        f"{method.__name__}() was called on the model inside the FSDP1 wrapper, which holds only "
        "this rank's flat shards. Use the wrapper's state_dict(), fsdpfix.save_adapter or "
        "fsdpfix.save_merged, or make the call inside `with fsdpfix.gathered(model):`."
    )


_HOOKS = {
    "generate": _generate,
    "add_adapter": _add,
    "add_weighted_adapter": _add,
    "load_adapter": _add,
    "merge_adapter": _gathered,
    "unmerge_adapter": _gathered,
    "delete_adapter": _delete,
    "load_state_dict": _load,
    "state_dict": _needs_whole_weights,
    "merge_and_unload": _needs_whole_weights,
}

"""Hooks on the methods of the model inside `apply_fsdp1`'s wrapper.

FSDP1 forwards unknown attributes to that model, so `wrapped.generate(...)` or
`wrapped.merge_adapter()` would bypass the wrapper and run on flat shards. Each such method is made
to unshard what it needs, or to refuse.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import fsdp1, modules, wrappers
from ..distributed import replication
from ..distributed.order import refuse_sharded_draft
from ..engine import attention, fsdp_flag, generating, methods, peft_calls
from ..engine.arguments import Arguments
from ..errors import USE_FSDP2, FsdpFixError
from . import summoning
from .schedule import Schedule


def install(schedule: Schedule, above: Iterable[nn.Module], beside: Iterable[nn.Module]) -> None:
    """`above` are the modules above the units, and `beside` their other children."""
    _wrap_peft(schedule)
    for module in beside:
        methods.wrap(module, "forward", partial(_forward, schedule))
        methods.wrap(module, "generate", partial(_generate, schedule))
    for module in above:
        vars(module)[summoning.ROOT] = schedule.root
        for name in dir(type(module)):
            if hook := _forward if name.startswith("forward") else _HOOKS.get(name):
                methods.wrap(module, name, partial(hook, schedule))


def _wrap_peft(schedule: Schedule) -> None:
    attention.install(schedule.root.wrapper)
    peft_calls.refuse_on_shards(schedule.root.wrapper, lambda _: not schedule.running, USE_FSDP2)


def _forward(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    if schedule.offloaded and not schedule.running:
        call.move(schedule.ranks.device)  # `inputs.to(model.device)` leaves them on the CPU
    return schedule.run(schedule.root, method, call)


def _generate(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    """Let ranks finish at different times: see Note [Joining] in `distributed.order`."""
    refuse_sharded_draft(call.kwargs, schedule.ranks)
    joins = not (schedule.summoned or schedule.order.is_joining or call.kwargs.get("synced_gpus"))

    def run(*args: Any, **kwargs: Any) -> Any:
        with _reporting_device(module, schedule.ranks.device):
            if not joins:
                return method(*args, **kwargs)
            with fsdp_flag.cleared(schedule.root.wrapper), schedule.order.joining():
                output = method(*args, **kwargs)
        schedule.end_joining()
        return output

    return _forward(schedule, module, run, call)


def _generate_batch(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        inner = Arguments(args, kwargs)
        if not schedule.summoned:
            generating.prepare_thread(module, inner, schedule.ranks.device)
        return inner.run(method)

    return _generate(schedule, module, run, call)


@contextmanager
def _reporting_device(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Make `device` that of the module's first parameter, by adding an empty one.

    transformers takes that device for the model's, and sends the prompt there. With
    `use_orig_params=False` the first parameter is a flat shard, which offload keeps on the CPU.
    """
    first = next(module.parameters(), None)
    if first is None or first.device == device:
        yield
        return
    table = modules.own_parameters(module)
    table["fsdpfix_device"] = nn.Parameter(first.new_empty(0, device=device), requires_grad=False)
    try:
        yield
    finally:
        del table["fsdpfix_device"]


def _merge_adapter(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    with summoning.summoned(schedule.root.wrapper):
        return call.run(method)


def _add_adapter(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    """Add an adapter with the full weights in place, since DoRA and `modules_to_save` read them.
    Then give all ranks the first rank's values, since PiSSA rewrites the base with random draws."""
    model = schedule.root.wrapper
    with summoning.summoned(model):
        result = call.run(method)
        replication.sync_replicated(model, list(model.parameters()), schedule.ranks)
    _wrap_peft(schedule)
    return result


def _delete_adapter(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    result = call.run(method)
    for flat in schedule.flats:
        flat.forget_deleted()
    return result


def _load_state_dict(schedule: Schedule, module: nn.Module, method: Any, call: Arguments) -> Any:
    """Summon the root's wrappers, which are around the module. The other wrappers are inside it, so
    `load_state_dict` runs FSDP1's own hooks on them."""
    with ExitStack() as stack:
        for unit in filter(fsdp1.is_unit, wrappers.layers(schedule.root.wrapper)):
            if not any(map(fsdp1.is_summoned, fsdp1.handles(unit))):
                stack.enter_context(unit.summon_full_params(unit, recurse=False))
        return call.run(method)


def _refuse_on_shards(
    name: str, schedule: Schedule, module: nn.Module, method: Any, call: Arguments
) -> Any:
    # The wrapper's own `state_dict()` gets here too, and passes a `destination`.
    from_wrapper, flats = call.kwargs.get("destination") is not None, schedule.root.flats
    if from_wrapper or not flats or any(flat.summoned for flat in flats):
        return call.run(method)
    raise FsdpFixError(
        f"{name}() was called on the model inside the FSDP1 wrapper, which holds only "
        "this rank's flat shards. Use the wrapper's state_dict(), fsdpfix.save_adapter or "
        "fsdpfix.save_merged, or make the call inside `with fsdpfix.gathered(model):`."
    )


_HOOKS: dict[str, Any] = {
    "generate": _generate,
    generating.IN_THREAD: _generate_batch,
    "add_adapter": _add_adapter,
    "add_weighted_adapter": _add_adapter,
    "load_adapter": _add_adapter,
    "merge_adapter": _merge_adapter,
    "unmerge_adapter": _merge_adapter,
    "delete_adapter": _delete_adapter,
    "load_state_dict": _load_state_dict,
    "state_dict": partial(_refuse_on_shards, "state_dict"),
    "merge_and_unload": partial(_refuse_on_shards, "merge_and_unload"),
}

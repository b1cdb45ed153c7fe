"""The FSDP2 side of `gathered`: every unit unsharded at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..compat import fsdp2, modules, tensors
from ..engine import fsdp_flag
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from .phases import Event
from .runtime import ATTRIBUTE, Runtime

_thread = threading.local()


def require_reachable(module: nn.Module) -> None:
    """Refuse FSDP2's shards outside the models that `runtimes_in` finds."""
    if ATTRIBUTE in vars(module):
        return
    if any(map(tensors.is_our_shard, modules.own_parameters(module).values())):
        raise FsdpFixError(
            "gathered() was given a part of a sharded model. Pass the whole model; its parts can "
            "be called inside the block."
        )
    if fsdp2.is_unit(module) and not any(hasattr(g, "fsdpfix") for g in fsdp2.groups_of(module)):
        raise FsdpFixError(
            "gathered() found FSDP2 units that fsdpfix did not make. Shard the model with "
            "fsdpfix.apply_fsdp2, or call unshard() on each unit yourself."
        )
    for _, child in modules.children(module):
        require_reachable(child)


@contextmanager
def gathered(runtime: Runtime) -> Iterator[None]:
    state, units = runtime.state, runtime.units
    if state.in_gathered:
        yield
        return
    if not state.in_pass:
        runtime.backward.recover()
        units.order.require_same_model()
    state.advance(Event.ENTER_GATHERED)
    with ExitStack() as stack:  # unwinds in reverse
        stack.callback(state.advance, Event.EXIT_GATHERED)
        for_backward = [g for g in units.groups if state.awaits_backward and g.is_cached]
        runtime.forward.catch_up()
        if runtime.auto:
            stack.enter_context(runtime.auto.unmeasured())
            runtime.auto.release_others()
        for group in units.groups:
            group.make_all_active()
            if group not in for_backward:
                stack.callback(group.free)
            for param in group.params:
                stack.enter_context(param.given_to_user())
            stack.callback(group.to_sharded)
        stack.callback(units.replicated.restore, for_all=True)
        for index, group in enumerate(units.groups):
            for ahead in units.groups[index : index + 2]:  # the next travels during this copy-out
                ahead.prefetch()
            group.unshard()
        with runtime.write_backs.on_exit(), fsdp_flag.cleared(units.model):
            yield


def run(runtime: Runtime, method: Callable[..., Any], call: Arguments) -> Any:
    """Call a method of the model, such as `forward` or `generate`, inside `gathered`."""
    running, units = getattr(_thread, "running", ()), runtime.units
    if runtime in running:
        return call.run(method)
    runtime.agreement.before_forward(call, in_gathered=True)
    runtime.write_backs.refuse_edited_shards()
    if any(group.offloaded for group in units.groups):
        call.move(units.ranks.device)  # outside `gathered`, `model.device` is the CPU
    _thread.running = (*running, runtime)
    units.replicated.use_casts(fresh=True)  # once, and not for each token
    try:
        return call.run(method)
    finally:
        units.replicated.restore()
        _thread.running = running

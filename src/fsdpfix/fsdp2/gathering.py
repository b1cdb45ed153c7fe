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
from . import cpu, write_back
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
def gathered(step: Runtime) -> Iterator[None]:
    if step.in_gathered:
        yield
        return
    if not step.in_pass:
        step.recover()
        step.order.require_same_model()
    step.advance(Event.ENTER_GATHERED)
    with ExitStack() as stack:  # unwinds in reverse
        stack.callback(step.advance, Event.EXIT_GATHERED)
        needed = [group for group in step.groups if step.awaits_backward and group.is_cached]
        step.catch_up()
        for group in step.groups:
            group.make_all_active()
            if group not in needed:
                stack.callback(group.free)
            for param in group.params:
                stack.enter_context(param.given_to_user())
            stack.callback(group.to_sharded)
        stack.callback(step.replicated.restore, for_all=True)
        cpu.all_gather_large(step)
        for index, group in enumerate(step.groups):
            for ahead in step.groups[index : index + 2]:  # the next travels during this copy-out
                ahead.prefetch()
            group.unshard()
        with write_back.on_exit(step), fsdp_flag.cleared(step.model):
            yield


def run(step: Runtime, method: Callable[..., Any], call: Arguments) -> Any:
    """Call a method of the model inside the block."""
    running = getattr(_thread, "running", ())
    if step in running:
        return call.run(method)
    step.agreement.before_forward(call, in_gathered=True)
    write_back.refuse_edited_shards(step)
    if any(group.offloaded for group in step.groups):
        call.move(step.ranks.device)  # outside the block, `model.device` is the CPU
    _thread.running = (*running, step)
    step.replicated.use_casts(fresh=True)  # once, and not for each token
    try:
        return call.run(method)
    finally:
        step.replicated.restore()
        _thread.running = running

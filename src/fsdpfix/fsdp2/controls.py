"""The methods that a user calls on a unit: `FSDPModule`'s public ones, `to()` and `no_sync()`.

Under plain `fully_shard` an adapter belongs to its block, and the embedding and the head to the
root. fsdpfix's units differ, but callers have those in mind. So what is asked of a block also holds
for its adapters, and what is asked of the root also holds for the embedding and the head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from ..compat import fsdp2, modules
from ..engine import methods
from ..engine.arguments import Arguments
from .backward_pass import BackwardPass
from .forward_pass import ForwardPass
from .gradients import Gradients
from .group import ParamGroup
from .param import Param
from .param_index import ParamIndex
from .phases import PassState, Phase
from .reduction import REDUCTION_SETTERS, ReductionSettings
from .units import Units

_OTHER_SETTERS = """set_custom_all_gather set_allocate_memory_from_process_group_for_comm
    set_symm_mem_for_comm set_requires_gradient_sync set_requires_all_reduce
    set_reshard_after_backward set_reduce_scatter_unused_params set_keep_unsharded_storage"""


def install(
    units: Units,
    state: PassState,
    index: ParamIndex,
    settings: ReductionSettings,
    gradients: Gradients,
    forward: ForwardPass,
    backward: BackwardPass,
) -> None:
    model = units.model
    setters, by_hand = _Setters(units, settings), _ManualUnsharding(units, state, index)
    for unit in dict.fromkeys([model, *units.by_module]):
        for name in (*REDUCTION_SETTERS, *_OTHER_SETTERS.split()):
            methods.wrap(unit, name, partial(setters.set, name))
        methods.wrap(unit, "set_reshard_after_forward", setters.set_reshard_after_forward)
        methods.wrap(unit, "unshard", by_hand.unshard)
        methods.wrap(unit, "reshard", by_hand.reshard)
    for group in units.groups:
        vars(group.module)["_apply"] = partial(by_hand.apply, group)

    def reset_iter_state(*unused: Any) -> None:
        if state.forward:
            forward.abort()
        backward.discard()

    def finalize_backward(unit: nn.Module, method: Any, call: Arguments) -> Any:
        """Every backward pass finishes its own reductions, which leaves only the unsynced ones."""
        if gradients.unsynced and gradients.syncs:
            backward.reduce_pending()
        for group in units.groups:
            if group.reshards_after_backward and not state.awaits_backward:
                group.to_sharded()
                group.free()
        return fsdp2.api().GradientReductionHandle() if call.kwargs.get("async_op") else None

    @contextmanager
    def no_sync() -> Iterator[None]:
        """Accumulate gradients on each rank without reducing them, as DDP's `no_sync` does.

        Call `backward()` inside the block. The next backward pass outside it reduces the sum. If
        there is none, `fsdpfix.clip_grad_norm_` or `optimizer.step()` does.
        """
        with gradients.sync_set_to(False):
            yield

    methods.wrap(model, "reset_iter_state", reset_iter_state)
    methods.wrap(model, "set_manual_backward_finalization", lambda *unused: None)
    methods.wrap(model, "finalize_backward", finalize_backward)
    if not hasattr(type(model), "no_sync"):
        vars(model).setdefault("no_sync", no_sync)


def _following(units: Units, unit: nn.Module) -> list[ParamGroup]:
    """The other units for which a call on `unit` holds too."""
    return [*units.embeddings, *units.heads] if unit is units.model else []


class _Setters:
    def __init__(self, units: Units, settings: ReductionSettings) -> None:
        self._units, self._settings = units, settings
        self._called: set[tuple[nn.Module, str]] = set()

    def set(self, name: str, unit: nn.Module, method: Any, call: Arguments) -> Any:
        """An embedding or a head follows the root, unless the user has set its own value."""
        with self._settings.recording(name, unit, call):
            result = call.run(method)
        self._called.add((unit, name))
        for other in _following(self._units, unit):
            if (other.module, name) not in self._called:
                call.run(partial(getattr(type(other.module), name), other.module))
        return result

    def set_reshard_after_forward(self, unit: nn.Module, method: Any, call: Arguments) -> None:
        self.set("set_reshard_after_forward", unit, method, call)
        inside = modules.walk(unit) if call.get(1, "recurse") is not False else [unit]
        for group in (*map(self._units.by_module.get, inside), *_following(self._units, unit)):
            if group:
                group.holds.user_after_forward = not call.get(0, "reshard_after_forward")


class _ManualUnsharding:
    """`unshard()`, `reshard()` and `to()` between passes."""

    def __init__(self, units: Units, state: PassState, index: ParamIndex) -> None:
        self._units, self._state, self._index = units, state, index

    def unshard(self, unit: nn.Module, method: Any, call: Arguments) -> Any:
        model, root = self._units.model, self._units.root
        if self._state.phase is not Phase.IDLE:
            return call.run(method)
        self._index.find_enclosing_units()
        torch_unshard = fsdp2.api().FSDPModule.unshard
        for other in _following(self._units, unit):
            torch_unshard(other.module)
        self._state.unsharded_by_user.add(unit)
        if unit is model and root and root.holds.next_pass:
            root.unshard()  # from what an earlier call has cached
        if handle := call.run(method):
            handle.wait()  # a later wait would put every adapter on its module
        if root and not root.holds.next_pass and self._wanted_from_root():
            torch_unshard(model)
        self._show_wanted()
        return handle

    def reshard(self, unit: nn.Module, method: Any, call: Arguments) -> None:
        units, by_user = self._units, self._state.unsharded_by_user
        if self._state.phase is not Phase.IDLE:
            call.run(method)
            return
        was_shown = bool(self._wanted_from_root())
        by_user.discard(unit)
        groups = [other for other in _following(units, unit) if other.module not in by_user]
        if unit in units.by_module and unit is not units.model:
            groups.append(units.by_module[unit])
        if self._wanted_from_root():
            self._show_wanted()
        elif units.root and (was_shown or unit is units.model):
            groups.append(units.root)
        for group in groups:
            group.to_sharded()
            group.free()

    def apply(self, group: ParamGroup, *args: Any, **kwargs: Any) -> Any:
        """In the place of `Module._apply`, through which `to()` moves and casts."""
        if self._units.root and self._state.phase is Phase.IDLE:
            self._units.root.to_sharded()  # `unshard()` may have put some of its parameters here
        return group.apply(*args, **kwargs)

    def _wanted_from_root(self) -> list[Param]:
        """The root's parameters that plain FSDP2 would now have unsharded."""
        units, unsharded = self._units, set(self._state.unsharded_by_user)
        if not (unsharded and units.root):  # PEFT reshards every unit when it switches adapters
            return []
        if units.model in unsharded:
            unsharded.update(other.module for other in _following(units, units.model))
        return [p for p in units.root.params if self._index.enclosing_unit(p.shard) in unsharded]

    def _show_wanted(self) -> None:
        """The root's others stay shards, so that `zero_grad()` and a new optimizer find them."""
        if (root := self._units.root) and root.holds.next_pass:
            root.show(self._wanted_from_root())

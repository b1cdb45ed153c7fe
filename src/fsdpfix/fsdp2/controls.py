"""`FSDPModule`'s public methods, on units other than those that the user has in mind.

With plain `fully_shard` an adapter belongs to its block, and the embedding and the head to the
root. So what is asked of a block also holds for its adapters, and what is asked of the root also
holds for the embedding and the head.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..compat import fsdp2, modules
from ..engine import methods
from ..engine.arguments import Arguments
from .param import Param
from .param_group import ParamGroup
from .phases import Phase

if TYPE_CHECKING:
    from .runtime import Runtime

# How gradients are reduced, with the name of the argument that replicated parameters need.
_REDUCTION = {
    "set_gradient_divide_factor": "factor",
    "set_reduce_scatter_divide_factor": "factor",
    "set_all_reduce_hook": "hook",
    "set_force_sum_reduction_for_comms": None,
    "set_custom_reduce_scatter": None,
    "set_custom_all_reduce": None,
}
_OTHER_SETTERS = """set_custom_all_gather set_allocate_memory_from_process_group_for_comm
    set_symm_mem_for_comm set_requires_gradient_sync set_requires_all_reduce
    set_reshard_after_backward set_reduce_scatter_unused_params set_keep_unsharded_storage"""


class Controls:
    def __init__(self, step: "Runtime") -> None:
        self._step = step
        self._ends = [*step.by_kind["embedding"], *step.by_kind["head"]]
        self._called: set[tuple[nn.Module, str]] = set()
        self._arguments: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
        self._attributes: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # torch's
        self._homes: dict[int, nn.Module] = {}
        self._unsharded: set[nn.Module] = set()  # by the user
        for unit in dict.fromkeys([step.model, *step.by_module]):
            for name in (*_REDUCTION, *_OTHER_SETTERS.split()):
                methods.wrap(unit, name, partial(self._set, name))
            methods.wrap(unit, "set_reshard_after_forward", self._set_reshard_after_forward)
            methods.wrap(unit, "unshard", self._unshard)
            methods.wrap(unit, "reshard", self._reshard)
        methods.wrap(step.model, "reset_iter_state", self._reset_iter_state)
        # Every backward pass finishes its own reductions, which leaves only the unsynced ones.
        methods.wrap(step.model, "set_manual_backward_finalization", lambda *unused: None)
        methods.wrap(step.model, "finalize_backward", self._finalize_backward)

    def _following(self, unit: nn.Module) -> list[ParamGroup]:
        return self._ends if unit is self._step.model else []

    def _set(self, name: str, unit: nn.Module, method: Any, call: Arguments) -> Any:
        group = self._step.by_module.get(unit)
        before = dict(vars(group.inner)) if group and name in _REDUCTION else {}
        result = call.run(method)
        self._called.add((unit, name))
        for end in self._following(unit):
            if (end.module, name) not in self._called:
                call.run(partial(getattr(type(end.module), name), end.module))
        if argument := _REDUCTION.get(name):
            self._arguments[unit][argument] = call.get(0, argument)
        if group and before and group is not self._step.root:
            now = vars(group.inner)
            self._attributes[unit] |= {k: now[k] for k, old in before.items() if now[k] is not old}
        return result

    # Parameters that are not in the unit around them

    def find_homes(self) -> None:
        """The unit around each parameter. Call it while the modules hold the user's own."""
        model, self._homes = self._step.model, {}
        units = {unit: unit for unit in self._step.by_module}
        for param, home in modules.parameters_by_owner(model, units, model):
            # One that two blocks share would be the root's.
            self._homes[id(param)] = home if self._homes.get(id(param), home) is home else model

    def _home(self, param: Tensor) -> nn.Module:
        return self._homes.get(id(param), self._step.model)

    def factors_and_hooks(self, params: Sequence[Tensor]) -> list[tuple[Any, Any]]:
        if not (given := self._arguments):
            return [(None, None)] * len(params)
        found = (given[self._step.model] | given[self._home(param)] for param in params)
        return [(each.get("factor"), each.get("hook")) for each in found]

    @property
    def has_attributes(self) -> bool:
        return bool(self._attributes)

    def attributes(self, group: ParamGroup, shard: Tensor) -> tuple[tuple[str, Any], ...]:
        """What to set on torch's side of `group` while it reduces the gradient of `shard`."""
        if group is not self._step.root:
            return ()
        wanted, now = self._attributes[self._home(shard)], vars(group.inner)
        return tuple((key, wanted[key]) for key in sorted(wanted) if wanted[key] != now[key])

    @property
    def withholds_adapters(self) -> bool:
        """Whether sync is off for every block, and the root has nothing of its own to reduce."""
        step = self._step
        if not step.by_kind["block"] or any(
            block.reduction.communicates for block in step.by_kind["block"]
        ):
            return False
        shards = [param.shard for param in step.root.params] if step.root else []
        trained = (param for param in (*shards, *step.replicated.params) if param.requires_grad)
        return all(self._home(param) in step.block_numbers for param in trained)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for group in self._step.groups:
                stack.enter_context(group.reduction.syncing())
            yield

    # Unsharding by hand

    def _set_reshard_after_forward(self, unit: nn.Module, method: Any, call: Arguments) -> None:
        self._set("set_reshard_after_forward", unit, method, call)
        inside = modules.walk(unit) if call.get(1, "recurse") is not False else [unit]
        for group in (*map(self._step.by_module.get, inside), *self._following(unit)):
            if group:
                group.stays_after_forward = not call.get(0, "reshard_after_forward")

    def _unshard(self, unit: nn.Module, method: Any, call: Arguments) -> Any:
        step, unshard = self._step, fsdp2.api().FSDPModule.unshard
        if step.phase is not Phase.IDLE:
            return call.run(method)
        if not self._homes:
            self.find_homes()
        for end in self._following(unit):
            unshard(end.module)
        self._unsharded.add(unit)
        if unit is step.model and step.root and step.root.kept:
            step.root.unshard()  # from what an earlier call has cached
        if handle := call.run(method):
            handle.wait()  # a later wait would put every adapter on its module
        if step.root and not step.root.kept and self._in_unsharded_units():
            unshard(step.model)
        self._show_adapters()
        return handle

    def _in_unsharded_units(self) -> list[Param]:
        """The root's parameters that plain FSDP2 would now have unsharded."""
        step, homes = self._step, set(self._unsharded)
        if not (homes and step.root):  # PEFT reshards every unit when it switches adapters
            return []
        homes.update(end.module for end in self._ends if step.model in homes)
        return [param for param in step.root.params if self._home(param.shard) in homes]

    def _show_adapters(self) -> None:
        """The others stay shards, so that `zero_grad()` and a new optimizer find them."""
        if (root := self._step.root) and root.kept:
            root.show(self._in_unsharded_units())

    def _reshard(self, unit: nn.Module, method: Any, call: Arguments) -> None:
        step = self._step
        if step.phase is not Phase.IDLE:
            call.run(method)
            return
        was_shown = bool(self._in_unsharded_units())
        self._unsharded.discard(unit)
        groups = [end for end in self._following(unit) if end.module not in self._unsharded]
        groups += (
            [step.by_module[unit]] if unit in step.by_module and unit is not step.model else []
        )
        if self._in_unsharded_units():
            self._show_adapters()
        elif step.root and (was_shown or unit is step.model):
            groups.append(step.root)
        for group in groups:
            group.to_sharded()
            group.free()

    def begin_forward(self) -> None:
        self._unsharded.clear()

    def _reset_iter_state(self, model: nn.Module, method: Any, call: Arguments) -> None:
        self._step.reset()

    def _finalize_backward(self, model: nn.Module, method: Any, call: Arguments) -> Any:
        step = self._step
        if step.gradients.unsynced and step.gradients.syncs:
            step.reduce_pending()
        for group in step.groups:
            if group.reshards_after_backward and not step.awaits_backward:
                group.to_sharded()
                group.free()
        return fsdp2.api().GradientReductionHandle() if call.kwargs.get("async_op") else None

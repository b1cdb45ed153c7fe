"""What is done when the outermost call into the model begins, returns or raises."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tensors
from ..engine.arguments import Arguments
from ..engine.calls import Calls, may_continue_graph
from . import batched
from .backward_pass import BackwardPass
from .gradients import Gradients
from .group import ParamGroup
from .model_parallel.agreement import Agreement
from .param_index import ParamIndex
from .phases import Event, Forward, PassState
from .prefetch import Prefetcher
from .residency import Residency
from .root_state import RootState
from .submodule_calls import Needs, SubmoduleCalls
from .units import Units


class ForwardPass:
    """`compiled` is the model's `Compiled`, or None."""

    def __init__(
        self,
        units: Units,
        state: PassState,
        *,
        index: ParamIndex,
        root_state: RootState,
        residency: Residency,
        agreement: Agreement,
        gradients: Gradients,
        prefetcher: Prefetcher,
        submodule_calls: SubmoduleCalls,
        backward: BackwardPass,
        compiled: Any,
    ) -> None:
        self._units, self._state, self._index, self._root_state = units, state, index, root_state
        self._residency, self._agreement, self._gradients = residency, agreement, gradients
        self._prefetcher, self._submodule_calls = prefetcher, submodule_calls
        self._backward, self._compiled = backward, compiled
        self.calls = Calls(units.leaf_ids)
        self.require_input_grad: set[int] = set()  # the numbers of blocks

    def begin(
        self,
        root: object,
        call: Arguments,
        *,
        trains: bool = True,
        generates: bool = False,
        submodule: Any = None,
    ) -> None:
        """`root` is the hook or method call that will end the pass. `submodule` is the module that
        is called, if it has no block in it."""
        units, state = self._units, self._state
        builds_graph = trains and torch.is_grad_enabled()
        try:
            if submodule is None:
                self._agreement.before_forward(call, in_gathered=False)
                self.catch_up(budget=partial(self._auto_budget, call, generates))
            needs = None if submodule is None else self._catch_up_for(submodule, builds_graph)
            self._root_state.require_values()
            self._index.record_start_values()
            # A reference pass must not change what a pending backward pass will recompute.
            if builds_graph and self._index.trained_blocks:
                self.require_input_grad = self._index.trained_blocks
            if builds_graph or not state.awaits_backward:
                self._residency.hold_resident_blocks()
            if not builds_graph:  # a later double backward all-gathers again
                units.hold_for_double_backward(False)
            continues = builds_graph and state.awaits_backward and may_continue_graph(call)
            state.advance(Event.FORWARD_BEGINS)
            state.forward = Forward(
                root, builds_graph, generates, self.calls.begin(call), continues
            )
            state.root_is_unsharded, self._submodule_calls.running = needs is None, needs
            state.unsharded_by_user.clear()
            if builds_graph:
                state.thread = threading.get_ident()
            if self._compiled:
                self._compiled.blocks.begin_forward()
            units.replicated.use_casts(fresh=True)
            self._prefetcher.begin_forward(builds_graph, min(self.require_input_grad, default=0))
            if units.root and needs:
                units.root.only = needs.in_root
            self._root_state.pre_forward(call)
            if builds_graph:
                self._hook_root_gradients()
            if builds_graph and not needs:
                self._residency.watch_frozen_adapters()
        except BaseException:
            self.abort()
            raise

    def catch_up(
        self, needs: Needs | None = None, budget: Callable[[], int | None] = lambda: None
    ) -> None:
        """Take in whatever the user has done to the model since it last ran.

        With `needs`, what other calls have cached for a pending backward pass is left alone.
        `budget` gives a new one for the resident weights.
        """
        self._backward.recover()
        self._submodule_calls.forget(needs)
        spared = self._submodule_calls.spared_by(needs) if needs else ()
        with tensors.outside_inference_mode():
            for group in self._units.groups:
                group.to_sharded()
                group.reset_sharded_params(spared)
            if not self._state.awaits_backward:
                self._index.drop_deleted_adapters()
            self._check_kept_units()
            self._root_state.lazy_init()
            self._index.refresh()
            self._units.replicated.catch_up()
            self._gradients.obey_zero_grad()
            self._residency.refresh(budget())

    def _auto_budget(self, call: Arguments, generates: bool) -> int | None:
        if (auto := self._residency.auto) is None:
            return None
        if generates:  # `GenerationWeights` takes over, since the key-value cache will grow
            return auto.before_generate()
        trained, alone = self._index.trained_elements, not self._state.awaits_backward
        return auto.before_pass(call, torch.is_grad_enabled(), trained, alone)

    def _catch_up_for(self, submodule: nn.Module, builds_graph: bool) -> Needs | None:
        """Return what the submodule needs, if the pass will unshard only that."""
        self._backward.recover()
        awaits_backward = self._state.awaits_backward
        if awaits_backward and (cached := self._submodule_calls.find_cached(submodule)):
            self._units.replicated.catch_up()
            self._gradients.obey_zero_grad()
            return cached
        needs: Needs | None = self._submodule_calls.find(submodule)
        if needs and needs.in_root and builds_graph and not awaits_backward:
            needs = None  # its backward pass would all-gather the rest of the root anyway
        self.catch_up(needs)
        return needs

    def _check_kept_units(self) -> None:
        """A unit that was kept for this pass is all-gathered again if any rank has edited it."""
        kept = [group for group in self._units.groups if group.holds.next_pass]
        edited = self._units.ranks.shards().maximum([group.edited for group in kept])
        for group, is_edited in zip(kept, edited, strict=True):
            group.holds.next_pass = False
            if is_edited:
                group.invalidate()

    def _hook_root_gradients(self) -> None:
        """FSDP2 learns of a backward pass from hooks on the outputs, which it cannot find inside a
        custom object and loses when one is changed in place. A gradient cannot pass unseen here."""
        for param in batched.trained(self._units.root.active) if self._units.root else ():
            leaf = param.unsharded
            if param.hooked_leaf is not leaf and leaf is not None and leaf.requires_grad:
                param.hooked_leaf = leaf
                leaf.register_hook(self._backward.begin)

    def enter(self, module: nn.Module) -> None:
        """A module is called inside the pass."""
        needs = self._submodule_calls.running
        if needs and module not in needs.modules:
            self._submodule_calls.unshard_rest_of_root(fresh=True)

    def unshard_uncalled(self, group: ParamGroup) -> None:
        """Unshard an embedding or a head, whose weight the model may read without calling it."""
        group.unshard()
        if torch.is_grad_enabled():
            self._gradients.note_run(group)
            group.holds.read_without_call |= group in self._units.heads

    def end(self, output: Any) -> Any:
        """Return the output, hooked and cast."""
        state, forward = self._state, self._state.forward
        trains = bool(forward and forward.builds_graph)
        trains = trains and bool(self._index.trained_blocks or _needs_grad(output))
        try:
            if not self._submodule_calls.runs_from_cache:
                self._units.order.end_of_forward(trains and self._units.model.training)
            output = self._root_state.post_forward(output, forward.start if forward else 0)
        except BaseException:
            self.abort()
            raise
        if forward:
            self.calls.add("root", forward.start, self._backward.begin, forward.continues)
        state.awaits_backward |= trains
        needs = self._submodule_calls.running
        self._leave()
        if needs and state.awaits_backward:
            self._submodule_calls.remember(needs)
        if self._residency.auto and not state.awaits_backward:
            self._residency.auto.end_step()
        return output

    def abort(self) -> None:
        """End a pass that has raised, so that the caller may retry."""
        self._submodule_calls.forget()
        self._leave()
        self._prefetcher.end_backward()
        self._root_state.reset()
        self._units.order.reset()
        if self._residency.auto:
            self._residency.auto.forget_step()

    def _leave(self) -> None:
        self._backward.recover()  # of a backward pass inside this one
        self._submodule_calls.running = None
        if self._compiled:
            self._compiled.graphs.end_forward()
        self._units.end_pass(Event.FORWARD_ENDS)


def _needs_grad(output: Any) -> bool:
    """Whether `output` may lead to a backward pass. An object that hides its tensors may."""
    if isinstance(output, Tensor):
        return output.requires_grad
    if isinstance(output, dict | list | tuple):
        values = output.values() if isinstance(output, dict) else output
        return any(map(_needs_grad, values))
    return not isinstance(output, str | int | float | None)

"""What is done when a backward pass reaches the model, when it ends, and when it fails."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import tensors
from ..engine import backward
from .gradients import Gradients
from .group import ParamGroup
from .phases import Event, PassState
from .prefetch import Prefetcher
from .root_state import RootState
from .spare_memory import AutoBudget
from .submodule_calls import SubmoduleCalls
from .units import Units


class BackwardPass:
    """`cuda_graphs` is the model's `CudaGraphs`, if its blocks are captured."""

    def __init__(
        self,
        units: Units,
        state: PassState,
        root_state: RootState,
        gradients: Gradients,
        prefetcher: Prefetcher,
        submodule_calls: SubmoduleCalls,
        cuda_graphs: Any,
        auto: AutoBudget | None,
    ) -> None:
        self._units, self._state, self._root_state = units, state, root_state
        self._gradients, self._prefetcher = gradients, prefetcher
        self._submodule_calls, self._cuda_graphs = submodule_calls, cuda_graphs
        self._auto = auto
        self.count = 0  # of the passes that have reached the model
        self.creates_graph = False  # whether the running pass has `create_graph=True`
        self._waiting_heads: list[ParamGroup] | None = None  # None once heads may wait no longer
        self._is_reducing = False
        self._began_gradients = False  # the listener did not hear of this pass, so this ends them
        for group in units.groups:
            group.inner.post_backward = tensors.eager(partial(self._leave_unit, group))
        root_state.on_output_gradient(partial(self.enter_unit, units.model))

    def begin(self, *unused: Any) -> None:
        """Any gradient of the model may be the first, so every hook calls this."""
        units = self._units
        if self._state.in_backward:
            return
        self._state.advance(Event.BACKWARD_BEGINS)
        backward.when_it_ends(self._end, self.recover)
        self.count += 1
        self._waiting_heads = []
        self._submodule_calls.unshard_rest_of_root(fresh=False)
        if self.creates_graph:
            units.hold_for_double_backward(True)
        self._began_gradients = self._gradients.begin()
        units.replicated.use_casts(fresh=False)
        self._root_state.pre_backward()
        for group in units.groups:
            holds = group.holds
            has_no_hook = holds.read_without_call or holds.compiled
            if holds.resident or (has_no_hook and not group.is_cached):
                group.unshard()
            if holds.double_backward:
                self._gradients.note_run(group)

    def begin_double_backward(self, *unused: Any) -> None:
        """The nodes that `create_graph=True` made read the weights, and belong to no unit."""
        self.begin()
        self._units.hold_for_double_backward(True)
        for group in self._units.groups:
            self._gradients.note_run(group)
            if not group.is_cached:
                group.unshard()

    def enter_unit(self, module: nn.Module) -> None:
        """A gradient has reached the output of a unit."""
        self.begin()
        if module in self._units.block_numbers:
            self._finish_heads()
        if (group := self._units.by_module.get(module)) and not group.holds.resident:
            self._gradients.note_run(group)

    def _leave_unit(self, group: ParamGroup, *unused: Any) -> None:
        """In the place of torch's `post_backward`. A head may have been called on many chunks, so
        it stays unsharded until backward enters a block."""
        if self._waiting_heads is None or group not in self._units.heads:
            self._gradients.finish_unit(group)
        elif group not in self._waiting_heads and not group.holds.compiled:
            self._waiting_heads.append(group)

    def _finish_heads(self) -> None:
        while self._waiting_heads:
            self._gradients.finish_unit(self._waiting_heads.pop(0))

    @torch.no_grad()
    def _end(self) -> None:
        gradients = self._gradients
        self._finish_heads()
        self._waiting_heads = None
        self._units.order.end_of_backward()
        self._is_reducing = True
        unused = gradients.reduce()
        self._is_reducing = False
        if self._cuda_graphs and gradients.unsynced:
            gradients.copy_unreduced()
        self._prefetcher.end_backward()
        self._root_state.final_callback()
        # Hooks read `.grad` next, and the watch for `zero_grad()` writes to it.
        if gradients.unsynced or (gradients.aside and gradients.aside.has_hooks):
            self._root_state.wait_for_reductions()  # even after `set_is_last_backward(False)`
        for param in unused:
            param.shard.grad = None
        self._units.hold_for_double_backward(self.creates_graph)
        self._leave(Event.BACKWARD_ENDS)
        if self._began_gradients:
            gradients.end()
        if self._auto and self._state.forward is None:
            self._auto.end_step()

    def recover(self) -> None:
        """End a backward pass that has failed, if there is one.

        As in one process, the gradients that it has computed stay, and so do those of earlier
        micro-batches. Only a failure of the last reduction spoils them.
        """
        if not self._state.in_backward:
            return
        self._leave(Event.BACKWARD_FAILS)
        self._units.order.reset()
        if self._auto:
            self._auto.forget_step()
        self._root_state.wait_for_reductions()
        if self._is_reducing:
            self._is_reducing = False
            self._gradients.discard()
        with self._gradients.kept_through_reset():
            self._reset_torch()
        if self._cuda_graphs:
            self._gradients.copy_unreduced()

    def discard(self) -> None:
        """Forget the pass that is under way, and every gradient that is not yet reduced."""
        self.recover()
        self._gradients.discard()
        self._reset_torch()

    def reduce_pending(self) -> None:
        """Reduce, outside any backward pass, what earlier ones have left unreduced."""
        with self._gradients.collecting(), tensors.outside_inference_mode():
            unused = self._gradients.reduce()
            self._root_state.wait_for_reductions()
            for param in unused:
                param.shard.grad = None
            for group in self._units.groups:
                group.end_pass()

    def _leave(self, event: Event) -> None:
        self._state.awaits_backward, self._waiting_heads = False, None
        if self._cuda_graphs:
            self._cuda_graphs.end_forward()  # of a forward pass around this one
        self._units.end_pass(event)

    def _reset_torch(self) -> None:
        self._prefetcher.end_backward()
        self._root_state.reset_after_backward()

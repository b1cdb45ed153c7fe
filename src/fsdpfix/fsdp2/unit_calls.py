"""What is done around each call of a unit other than the root.

These are the steps of FSDP2's own hooks, which spend most of a short step's CPU time on walking
the arguments and on profiler ranges.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import fsdp2, tensors
from ..engine import backward, calls
from ..engine.arguments import Arguments
from .backward_pass import BackwardPass
from .generation_weights import GenerationWeights
from .gradients import Gradients
from .group import ParamGroup
from .prefetch import Prefetcher
from .root_state import RootState
from .units import Units


class _LeavesUnit(torch.autograd.Function):
    """Passes on a unit's inputs. Their gradients are the last that the unit computes."""

    @staticmethod
    def forward(ctx: Any, group: ParamGroup, *inputs: Tensor) -> Any:
        ctx.group = group
        ctx.set_materialize_grads(False)
        return inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        ctx.group.inner.post_backward()
        return None, *grads

    @staticmethod
    def jvp(ctx: Any, group: None, *tangents: Tensor) -> Any:
        return tangents


def _hook_inputs(group: ParamGroup, inputs: list[Tensor]) -> list[Tensor]:
    trained = list(filter(tensors.requires_grad, inputs))
    hooked = iter(_LeavesUnit.apply(group, *trained) if trained else ())
    return [next(hooked) if each.requires_grad else each for each in inputs]


class UnitCalls:
    def __init__(
        self,
        units: Units,
        root_state: RootState,
        gradients: Gradients,
        prefetcher: Prefetcher,
        backward_pass: BackwardPass,
        generation_weights: GenerationWeights,
    ) -> None:
        self._root_state, self._gradients = root_state, gradients
        self._prefetcher, self._backward_pass = prefetcher, backward_pass
        self._generation_weights = generation_weights
        self._states = {g: fsdp2.state_of(g.module) for g in units.groups if g is not units.root}
        self._hooks: dict[ParamGroup, Callable[[Any], Any]] = {}
        for group, state in self._states.items():
            reads_weights = group not in units.embeddings  # whose backward needs only the indices
            enter = partial(self._before_backward, group, reads_weights)
            self._hooks[group] = tensors.eager(lambda grads, enter=enter: enter())
            state._pre_backward = tensors.eager(lambda grad, enter=enter: enter() or grad)

    def backward_hook(self, group: ParamGroup) -> Callable[[Any], None]:
        """What runs when a gradient reaches an output of the unit."""
        return self._hooks[group]

    def before_forward(self, group: ParamGroup, call: Arguments) -> None:
        """Unshard the unit, and cast and hook its inputs."""
        inner = group.inner
        is_recomputed = inner._training_state is group.training.PRE_BACKWARD  # in its own backward
        if group.holds.resident or is_recomputed:
            group.unshard()
            self._root_state.cast_inputs(group.module, call)
            return
        if torch.is_grad_enabled():
            self._gradients.note_run(group)
        inner._training_state = group.training.FORWARD
        group.unshard(getattr(inner, "unshard_async_op", False))
        self._prefetcher.before_forward(group)
        hooks = torch.is_grad_enabled() and not tensors.in_functorch()
        floats: list[Tensor] = []

        def prepare(found: list[Tensor]) -> list[Tensor]:
            floats.extend(filter(Tensor.is_floating_point, found))
            found = self._root_state.cast_input_tensors(found)
            return _hook_inputs(group, found) if hooks and floats else found

        call.convert(prepare)
        if not (hooks and floats):  # the input may be inside a class that torch knows as a pytree
            call.args, call.kwargs = inner._register_post_backward_hook(call.args, call.kwargs)

    def after_forward(self, group: ParamGroup, output: Any, start: int) -> Any:
        """Reshard the unit, and hook its outputs. Its first node has the number `start`."""
        inner = group.inner
        if inner._training_state is group.training.FORWARD:
            if not tensors.in_backward():
                if not self._generation_weights.keeps(group):
                    inner.reshard()
                self._prefetcher.after_forward(group)
            inner._training_state = group.training.IDLE
        if tensors.in_functorch():
            output = self._states[group]._register_pre_backward_hook(output)
        elif torch.is_grad_enabled():
            calls.hook_outputs(backward.in_graph(output), start, self._hooks[group])
        return self._root_state.cast_output(group.module, output)

    def _before_backward(self, group: ParamGroup, reads_weights: bool) -> None:
        inner = group.inner
        self._backward_pass.enter_unit(group.module)
        if not reads_weights or group.holds.resident:
            return
        if inner._training_state is not group.training.PRE_BACKWARD:
            inner._training_state = group.training.PRE_BACKWARD
            group.unshard(getattr(inner, "unshard_async_op", False))
            self._prefetcher.before_backward(group)

"""What is done around each call of a unit other than the root, and what is prefetched.

These are the steps of FSDP2's own hooks, which spend most of a short step's host time on walking
the arguments and on profiler ranges.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..compat import fsdp2, tensors
from ..engine import backward, calls
from ..engine.arguments import Arguments
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .runtime import Runtime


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


class Schedule:
    def __init__(self, step: "Runtime") -> None:
        self._step = step
        self._blocks = step.by_kind["block"]
        self._numbers = {group: at for at, group in enumerate(self._blocks)}
        self._states = {g: fsdp2.state_of(g.module) for g in step.groups if g is not step.root}
        self._latest: int | None = None  # the block that this pass all-gathered last
        self._ended: ParamGroup | None = None  # the unit whose call ended last in this pass
        # For each call of a unit: the unit that ended before it, which its backward prefetches.
        self._earlier: dict[ParamGroup, list[ParamGroup | None]] = defaultdict(list)
        self._hooks: dict[ParamGroup, Callable[[Any], Any]] = {}
        for group, state in self._states.items():
            reads_weights = group not in step.by_kind["embedding"]  # in backward
            enter = partial(self._before_backward, group, reads_weights)
            self._hooks[group] = tensors.eager(lambda grads, enter=enter: enter())
            state._pre_backward = tensors.eager(lambda grad, enter=enter: enter() or grad)

    def backward_hook(self, group: ParamGroup) -> Callable[[Any], None]:
        """What runs when a gradient reaches an output of the unit."""
        return self._hooks[group]

    def begin_forward(self) -> None:
        self._latest = self._ended = None

    def end_backward(self) -> None:
        self._earlier.clear()

    def before_forward(self, group: ParamGroup, call: Arguments) -> None:
        """Unshard the unit, and cast and hook its inputs."""
        step, inner = self._step, group.inner
        is_recomputed = inner._training_state is group.training.PRE_BACKWARD  # in its own backward
        if group in step.unhooked or is_recomputed:
            group.unshard()
            step.root_state.cast_inputs(group.module, call)
            return
        step.note_run(group)
        inner._training_state = group.training.FORWARD
        group.unshard(getattr(inner, "unshard_async_op", False))
        for following in self._chosen(group, "_states_to_forward_prefetch") or ():
            following.prefetch()
        hooks = torch.is_grad_enabled() and not tensors.in_functorch()
        floats: list[Tensor] = []

        def prepare(found: list[Tensor]) -> list[Tensor]:
            floats.extend(filter(Tensor.is_floating_point, found))
            found = step.root_state.cast_input_tensors(found)
            return _hook_inputs(group, found) if hooks and floats else found

        call.convert(prepare)
        if not (hooks and floats):  # the input may be inside a class that torch knows as a pytree
            call.args, call.kwargs = inner._register_post_backward_hook(call.args, call.kwargs)

    def after_forward(self, group: ParamGroup, output: Any, start: int) -> Any:
        """Reshard the unit, and hook its outputs. Its first node has the number `start`."""
        step, inner = self._step, group.inner
        if inner._training_state is group.training.FORWARD:
            if not tensors.in_backward():
                inner.reshard()
                self._note_end(group)
            inner._training_state = group.training.IDLE
        if tensors.in_functorch():
            output = self._states[group]._register_pre_backward_hook(output)
        elif torch.is_grad_enabled():
            calls.hook_outputs(backward.in_graph(output), start, self._hooks[group])
        return step.root_state.cast_output(group.module, output)

    def _note_end(self, group: ParamGroup) -> None:
        # While ranks join each other, they run units in orders that backward must not follow.
        if group.prefetchable and group is not self._ended and not self._step.order.is_joining:
            self._earlier[group].append(self._ended)
            self._ended = group

    def _before_backward(self, group: ParamGroup, reads_weights: bool) -> None:
        step, inner = self._step, group.inner
        step.pre_backward(group.module)
        if not reads_weights or group in step.unhooked:
            return
        if inner._training_state is not group.training.PRE_BACKWARD:
            inner._training_state = group.training.PRE_BACKWARD
            group.unshard(getattr(inner, "unshard_async_op", False))
            earlier = self._earlier[group].pop() if self._earlier[group] else None
            chosen = self._chosen(group, "_states_to_backward_prefetch")
            for following in chosen or filter(None, [earlier]):
                following.prefetch(for_backward=True)

    def _chosen(self, group: ParamGroup, setting: str) -> list[ParamGroup] | None:
        """The units that the user has asked this one to prefetch."""
        if not (states := getattr(self._states[group], setting, None)):
            return None
        return [each for state in states for each, own in self._states.items() if own is state]

    def after_all_gather(self, group: ParamGroup) -> None:
        """Prefetch the block that came next in the last step on which all ranks agreed.

        This goes by all-gathers and not by calls, since ranks need to agree only on those.
        Debugging names the unit that a rank is about to run, and so prefetches nothing.
        """
        index, order, forward = self._numbers.get(group), self._step.order, self._step.forward
        if index is None or not forward or order.is_joining or order.debug or tensors.in_backward():
            return
        # A step back is a loop, as in `generate`, and each loop has a last turn.
        if self._latest is not None and self._latest < index:
            order.note_pair(self._latest, index)
        self._latest = index
        if (following := order.following(index, checked=forward.builds_graph)) is not None:
            self._blocks[following].prefetch()

"""FSDP2's own hooks on the root, called by fsdpfix instead of by the module and by autograd."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp2, tensors
from ..engine import backward, calls, materializing
from ..engine.arguments import Arguments, converted
from .units import Units


class RootState:
    """Wraps the root's `FSDPState`, and those of the units under it."""

    def __init__(self, units: Units) -> None:
        self._groups, self._model = units.groups, units.model
        self._states = {unit: fsdp2.state_of(unit) for unit in (units.model, *units.by_module)}
        self._state = self._states[units.model]
        self._torch, self._has_values = type(self._state), False
        if units.root:  # it reduces once, when backward ends, whether or not its inputs need grad
            units.root.inner._register_post_backward_hook = lambda args, kwargs: (args, kwargs)
        for each in self._states.values():
            each._pre_forward_hook_handle.remove()
            each._post_forward_hook_handle.remove()
            each._root_post_backward_final_callback = lambda: None  # see `final_callback`

    def on_output_gradient(self, hook: Callable[[], None]) -> None:
        """Call `hook` when a gradient reaches an output of the model."""
        self._node_hook = enter = tensors.eager(lambda grads: hook())
        self._state._pre_backward = lambda grad: enter(grad) or grad

    def around_forward_methods(self, unit: nn.Module, before: Any, after: Any) -> None:
        """Give `register_fsdp_forward_method` our forward hooks to call."""
        vars(self._states[unit]).update(_pre_forward=before, _post_forward=after)

    def lazy_init(self) -> None:
        """FSDP2's set-up, which waits for first use because the model may start on meta."""
        if self._state._is_root is None:
            materializing.compute_buffers(self._model)
            self._state._lazy_init()

    def require_values(self) -> None:
        """Call it before a forward pass. Until the first, the user may still be loading."""
        if not self._has_values:
            materializing.require_values(self._model)
            self._has_values = True

    def pre_forward(self, call: Arguments) -> None:
        """Unshard the root, and move and cast its inputs."""
        self.cast_inputs(self._model, call)
        # Older torch cannot move an empty tuple.
        self._torch._pre_forward(self._state, self._model, (None,), {})

    def post_forward(self, output: Any, start: int) -> Any:
        """Hook and cast the output. `start` is from `Calls.begin`."""
        state, model = self._state, self._model
        no_cast = dataclasses.replace(state._mp_policy, output_dtype=None)
        with fsdp2.setting(state, _mp_policy=no_cast):  # torch's would copy a key-value cache
            if tensors.in_functorch():
                output = self._torch._post_forward(state, model, (), output)
            else:  # torch's hook on logits would make `compile` compute them
                self._torch._post_forward(state, model, (), None)
                calls.hook_outputs(backward.in_graph(output), start, self._node_hook)
        return self.cast_output(model, output)

    def cast_inputs(self, module: nn.Module, call: Arguments) -> None:
        """Move and cast the inputs of `module` as FSDP2's hook would."""
        policy, device = self._state._mp_policy, self._state._device
        if module is self._model and device.type != "cpu":
            call.move(device)
        if policy.param_dtype and module in self._states:
            call.convert(self.cast_input_tensors)

    def cast_input_tensors(self, found: list[Tensor]) -> list[Tensor]:
        policy = self._state._mp_policy
        casts = policy.param_dtype and policy.cast_forward_inputs
        return _cast(policy.param_dtype, found) if casts else found

    def casts_any(self, inputs: Iterable[Any]) -> bool:
        """Whether the mixed-precision policy may cast these inputs of a unit, or its output."""
        policy = self._state._mp_policy
        dtype = policy.param_dtype if policy.cast_forward_inputs else None
        for each in inputs if dtype is not None else ():
            if not isinstance(each, Tensor) or (each.is_floating_point() and each.dtype != dtype):
                return True
        return policy.output_dtype is not None

    def cast_output(self, module: nn.Module, output: Any) -> Any:
        dtype = self._state._mp_policy.output_dtype
        casts = dtype and module in self._states
        return converted(partial(_cast, dtype), output) if casts else output

    def pre_backward(self) -> None:
        self._torch._pre_backward(self._state, None)

    def final_callback(self) -> None:
        """torch's end of a backward pass, which waits for the reductions."""
        for group in self._groups:
            group.drop_prefetch()
            if group.holds.resident and not group.active:  # so that torch skips `post_backward`
                group.inner._training_state = type(group.inner._training_state).POST_BACKWARD
        self._torch._root_post_backward_final_callback(self._state)

    def reset(self) -> None:
        """Forget a pass that an exception cut short. Every unit must be sharded.

        torch's `reset_iter_state` would also drop what earlier micro-batches have accumulated.
        """
        if not hasattr(self._state._comm_ctx, "post_forward_order"):
            return  # no pass has begun
        for state in self._states.values():
            state._training_state = type(state._training_state).IDLE
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        self.free_all_gather_buffer()

    def wait_for_reductions(self) -> None:
        """Make whatever reads or writes `.grad` next wait for the reductions in flight."""
        comm, device = self._state._comm_ctx, self._state._device
        if device.type != "cpu":
            for stream in comm.reduce_scatter_stream, comm.all_reduce_stream:
                getattr(torch, device.type).current_stream().wait_stream(stream)
        for group in self._groups:
            group.inner.finalize_backward()  # waits for gradients on their way to the CPU

    def reset_after_backward(self) -> None:
        """Like `reset`, and drop the unreduced and half-reduced gradients too."""
        if self._state._is_root is None:
            return  # no pass has begun
        self.wait_for_reductions()
        groups = self._groups
        if reset_iter_state := getattr(type(self._model), "reset_iter_state", None):
            grads = [(param.shard, param.shard.grad) for group in groups for param in group.params]
            reset_iter_state(self._model)
            for shard, grad in grads:  # from torch 2.16 it clears these, which are the user's
                shard.grad = grad
            return
        self.reset()
        for group in groups:
            group.take_partial_grad()

    def free_all_gather_buffer(self) -> None:
        """FSDP2 holds the last all-gather's buffer until it has made the next. Free it now."""
        comm = self._state._comm_ctx
        pending, comm.all_gather_state = comm.all_gather_state, None
        if pending and pending.event is not None:
            comm.all_gather_copy_in_stream.wait_event(pending.event)
            comm.all_gather_stream.wait_event(pending.event)


def _cast(dtype: torch.dtype, found: list[Tensor]) -> list[Tensor]:
    return [t.to(dtype) if t.dtype is not dtype and t.is_floating_point() else t for t in found]

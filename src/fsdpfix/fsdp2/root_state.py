"""The root of an FSDP2 model, driven by fsdpfix instead of by its own hooks."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common.arguments import Arguments, converted
from ..compat import fsdp2, tensors
from ..errors import FsdpFixError
from .param_group import setting


class Root:
    """Starts and ends FSDP2's forward and backward passes on request."""

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[nn.Module],
        lookups: Sequence[nn.Module],
        on_backward: Callable[[nn.Module], None],
    ) -> None:
        """`on_backward(unit)` runs whenever a gradient reaches the output of one of `units`.

        Those in `lookups` are embeddings, whose backward needs no weights and gathers none.
        """
        self.model = model
        self._state = state = fsdp2.state_of(model)
        self._torch = type(state)
        self._states = {unit: fsdp2.state_of(unit) for unit in units}
        self._groups = [g for each in self._states.values() for g in fsdp2.groups_of(each)]
        # `register_fsdp_forward_method` calls these two. Our doors do its job.
        state._pre_forward = lambda module, args, kwargs: (args, kwargs)
        state._post_forward = lambda module, args, output: output
        for group in fsdp2.groups_of(state):
            # The root reduces once, when backward ends, whether or not its inputs need gradients.
            group._register_post_backward_hook = lambda args, kwargs: (args, kwargs)
        for unit, each in self._states.items():
            each._pre_forward_hook_handle.remove()
            each._post_forward_hook_handle.remove()
            gathers = unit is not model and unit not in lookups
            each._pre_backward = self._backward_hook(unit, each if gathers else None, on_backward)
            each._root_post_backward_final_callback = lambda: None  # see `end_backward`

    def _backward_hook(self, unit: nn.Module, state: Any, notify: Any) -> Callable[[Tensor], Any]:
        def hook(grad: Tensor) -> Any:
            notify(unit)
            return grad if state is None else self._torch._pre_backward(state, grad)

        return tensors.eager(hook)

    @property
    def device(self) -> torch.device:
        return self._state._device

    def prepare(self) -> None:
        """FSDP2's set-up, which waits for first use because the model may start on meta."""
        if self._state._is_root is not None:
            return
        for name, param in self.model.named_parameters():
            if param.is_meta:
                raise FsdpFixError(
                    f"{name} is still on the meta device. Call model.to_empty(device=...) and "
                    "load the weights first, or build the model with fsdpfix.from_pretrained."
                )
        self._state._lazy_init()

    def begin_forward(self, unit: nn.Module, call: Arguments) -> None:
        """FSDP2's hook before `unit`. It gathers, and moves, casts and hooks the inputs."""
        hook = partial(self._torch._pre_forward, self._states[unit], unit)
        if unit is self.model:
            self.cast_inputs(unit, call)
            hook((None,), {})  # older torch cannot move an empty tuple
        elif call.has_float:
            call.convert(lambda found: hook(tuple(found), {})[0])
        else:  # the input may be inside a class that torch knows as a pytree
            call.args, call.kwargs = hook(call.args, call.kwargs)

    def end_forward(self, unit: nn.Module, output: Any) -> Any:
        """FSDP2's hook after `unit`."""
        state = self._states[unit]
        if state._mp_policy.output_dtype is None:
            return self._torch._post_forward(state, unit, (), output)
        # torch's cast would copy a cache.
        with setting(state, _mp_policy=dataclasses.replace(state._mp_policy, output_dtype=None)):
            return self.cast_output(unit, self._torch._post_forward(state, unit, (), output))

    def cast_inputs(self, module: nn.Module, call: Arguments) -> None:
        """Move and cast the inputs of `module` as FSDP2's hook would."""
        policy = self._state._mp_policy
        if module is self.model and self.device.type != "cpu":
            call.move(self.device)
        if policy.param_dtype and policy.cast_forward_inputs and module in self._states:
            call.convert(partial(_cast, policy.param_dtype))

    def cast_output(self, module: nn.Module, output: Any) -> Any:
        dtype = self._state._mp_policy.output_dtype
        casts = dtype and module in self._states
        return converted(partial(_cast, dtype), output) if casts else output

    def begin_backward(self) -> None:
        self._torch._pre_backward(self._state, None)

    def end_backward(self) -> None:
        self._torch._root_post_backward_final_callback(self._state)

    def reset(self) -> None:
        """Forget a pass that an exception cut short. The groups must be parked."""
        if not hasattr(self._state._comm_ctx, "post_forward_order"):
            return  # no pass has begun
        for state in self._states.values():
            state._training_state = type(state._training_state).IDLE
        for group in self._groups:
            group._post_forward_indices.clear()
        self._state._comm_ctx.post_forward_order.clear()
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        self.free_gather_buffer()

    def forget_half_reduced(self) -> None:
        """After a failed backward. What the caller does to `.grad` must follow the reductions."""
        comm = self._state._comm_ctx
        if self.device.type != "cpu":
            current = getattr(torch, self.device.type).current_stream()
            for stream in comm.reduce_scatter_stream, comm.all_reduce_stream:
                current.wait_stream(stream)
        for group in self._groups:
            group.finalize_backward()  # waits for gradients on their way to the CPU
            group._partial_reduce_output = None
            getattr(group, "_partial_reduce_output_layout", {}).clear()

    def free_gather_buffer(self) -> None:
        """FSDP2 holds the last gather's buffer until it has made the next. Free it now."""
        comm = self._state._comm_ctx
        if pending := getattr(comm, "all_gather_state", None):
            if pending.event is not None:
                comm.all_gather_copy_in_stream.wait_event(pending.event)
                comm.all_gather_stream.wait_event(pending.event)
            comm.all_gather_state = None


def _cast(dtype: torch.dtype, found: list[Tensor]) -> list[Tensor]:
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in found]


# What this package relies on, as attributes of a fresh unit's state, group and parameter.
_NEEDED = (
    "_pre_forward _post_forward _pre_backward _root_post_backward_final_callback _lazy_init "
    "_pre_forward_hook_handle _post_forward_hook_handle _training_state _state_ctx _comm_ctx "
    "_is_root _device _mp_policy",
    "fsdp_params unshard wait_for_unshard post_backward _to_sharded _init_mp_dtypes "
    "_record_post_forward _register_post_backward_hook _sharded_state _training_state "
    "_post_forward_indices reduce_grads all_reduce_grads is_sharded is_unsharded "
    "_all_gather_result finalize_backward use_training_state comm_ctx",
    "sharded_param sharded_state padded_sharded_param_size all_gather_outputs to_unsharded "
    "free_unsharded_param reset_sharded_param _module_info _setattr_on_modules "
    "_sharded_param_data _post_load_hook_handle init_all_gather_outputs "
    "alloc_all_gather_outputs init_unsharded_param offload_to_cpu sharded_size "
    "to_sharded_dtensor",
)


def rehearse(kwargs: dict[str, Any]) -> None:
    """Shard a scrap module, so that bad arguments and an unknown torch fail before the model."""
    scrap = nn.Linear(1, 1, bias=False, device="meta")
    try:
        fsdp2.api().fully_shard(scrap, **kwargs)
    except (ValueError, TypeError, AssertionError, AttributeError, NotImplementedError) as error:
        raise FsdpFixError(f"fully_shard rejects fsdp_kwargs: {error}. Correct them.") from error
    try:
        state = fsdp2.state_of(scrap)
        group = fsdp2.groups_of(state)[0]
        for target, names in zip((state, group, group.fsdp_params[0]), _NEEDED, strict=True):
            for name in names.split():
                getattr(target, name)
    except AttributeError as error:
        raise FsdpFixError(
            f"torch {torch.__version__} lacks a private name that fsdpfix needs: {error}. "
            "Upgrade fsdpfix, or use a torch that its README lists."
        ) from error

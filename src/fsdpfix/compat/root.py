"""The root of an FSDP2 model, driven by fsdpfix instead of by its own hooks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FsdpFixError
from . import fsdp2, tensors

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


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
        self._states = [fsdp2.state_of(unit) for unit in units]
        self._groups = [group for each in self._states for group in fsdp2.groups_of(each)]
        state._pre_forward_hook_handle.remove()
        state._post_forward_hook_handle.remove()
        # `register_fsdp_forward_method` calls these two. Our doors do its job.
        state._pre_forward = lambda module, args, kwargs: (args, kwargs)
        state._post_forward = lambda module, args, output: output
        for group in fsdp2.groups_of(state):
            # The root reduces once, when backward ends, whether or not its inputs need gradients.
            group._register_post_backward_hook = lambda args, kwargs: (args, kwargs)
        for unit, each in zip(units, self._states, strict=True):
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

    def begin_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        return self._torch._pre_forward(self._state, self.model, args, kwargs)

    def end_forward(self, output: Any) -> Any:
        return self._torch._post_forward(self._state, self.model, (), output)

    def skip_hooks_while(self, unit: nn.Module, condition: Callable[[], bool]) -> None:
        """Turn FSDP2's forward hooks on `unit` off whenever `condition()` holds."""

        def unless(hook: Any) -> Any:
            return tensors.eager(lambda *args: None if condition() else hook(*args))

        state = fsdp2.state_of(unit)
        for table, handle in (
            (unit._forward_pre_hooks, state._pre_forward_hook_handle),
            (unit._forward_hooks, state._post_forward_hook_handle),
        ):
            table[handle.id] = unless(table[handle.id])

    def cast_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs:
        """What FSDP2's hooks would do to the inputs of `module`, were they on."""
        policy = self._state._mp_policy
        if module is self.model and self.device.type != "cpu":
            args, kwargs = _map_tensors(lambda tensor: tensor.to(self.device), (args, kwargs))
        if policy.param_dtype and policy.cast_forward_inputs and fsdp2.is_unit(module):
            return _cast((args, kwargs), policy.param_dtype)
        return args, kwargs

    def cast_output(self, module: nn.Module, output: Any) -> Any:
        dtype = self._state._mp_policy.output_dtype
        return _cast(output, dtype) if dtype and fsdp2.is_unit(module) else output

    def begin_backward(self) -> None:
        self._torch._pre_backward(self._state, None)

    def end_backward(self) -> None:
        self._torch._root_post_backward_final_callback(self._state)

    def reset(self) -> None:
        """Forget a pass that an exception cut short. The groups must be parked."""
        if not hasattr(self._state._comm_ctx, "post_forward_order"):
            return  # no pass has begun
        for state in self._states:
            state._training_state = type(state._training_state).IDLE
        for group in self._groups:
            group._post_forward_indices.clear()
        self._state._comm_ctx.post_forward_order.clear()
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        self.free_gather_buffer()

    def forget_half_reduced(self) -> None:
        for group in self._groups:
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


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return _map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


# What this package relies on, as attributes of a fresh unit's state, group and parameter.
_NEEDED = (
    "_pre_forward _post_forward _pre_backward _root_post_backward_final_callback _lazy_init "
    "_pre_forward_hook_handle _post_forward_hook_handle _training_state _state_ctx _comm_ctx "
    "_is_root _device",
    "fsdp_params unshard wait_for_unshard post_backward _to_sharded _init_mp_dtypes "
    "_record_post_forward _register_post_backward_hook _sharded_state _training_state "
    "_post_forward_indices reduce_grads all_reduce_grads is_sharded is_unsharded "
    "_all_gather_result",
    "sharded_param sharded_state padded_sharded_param_size all_gather_outputs to_unsharded "
    "free_unsharded_param reset_sharded_param _module_info _setattr_on_modules "
    "_sharded_param_data _post_load_hook_handle init_all_gather_outputs "
    "alloc_all_gather_outputs init_unsharded_param offload_to_cpu sharded_size to_sharded_dtensor",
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

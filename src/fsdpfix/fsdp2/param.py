"""One parameter of an FSDP2 unit: its shard, its gathered copy and its unreduced gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tensors, watching


def _never() -> bool:
    return False


class Slot:
    """A stable face on torch's `FSDPParam`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.packed = tensors.is_packed(inner.sharded_param)
        self.held = False  # the gathered copy is in memory and current
        self.kept = False  # resharding leaves the copy in memory
        self.edited: Callable[[], watching.Answer] = _never  # since a kept copy was gathered
        self._was_lent = False  # the user may have views of a kept copy
        tensors.honour_data_assignment(self.shard)

    @property
    def shard(self) -> nn.Parameter:
        return self.inner.sharded_param

    @property
    def copy(self) -> nn.Parameter | None:
        """The gathered parameter. Its storage is empty while the unit is resharded."""
        return getattr(self.inner, "_unsharded_param", None)

    @property
    def buffer(self) -> Tensor:
        """The copy's memory."""
        return self.inner.all_gather_outputs[0]

    @property
    def shown(self) -> Any:
        """What the module holds under this parameter's name now."""
        place = self.inner._module_info
        return place.module._parameters.get(place.param_name)

    @property
    def copy_dtype(self) -> torch.dtype:
        return self.inner.param_dtype or self.shard.dtype

    @property
    def copy_bytes(self) -> int:
        """Memory of the gathered copy, padding included."""
        shard: Any = self.shard
        elements = self.inner.padded_sharded_param_size.numel() * shard.device_mesh.size(-1)
        return elements * self.copy_dtype.itemsize

    @property
    def can_carry_flag(self) -> bool:
        """Whether a NaN in the gathered copy can only be a signal or a fault."""
        return self.shard.is_floating_point() and self.shard.numel() > 0 and not self.packed

    @property
    def reduce_dtypes(self) -> tuple[torch.dtype, torch.dtype | None]:
        return self.inner.orig_dtype, self.inner.reduce_dtype

    @property
    def allocated(self) -> bool:
        return any(each.untyped_storage().size() for each in self.inner.all_gather_outputs)

    def fill(self, whole: nn.Parameter) -> None:
        """Give a shard on meta its part of `whole`. No other part is read or moved."""
        inner = self.inner
        home = "cpu" if inner.offload_to_cpu else inner.device
        mine = torch.empty(inner.sharded_size, dtype=whole.dtype, device=home)
        if mine.numel():
            mine.copy_(tensors.local_slice(whole.data, self.shard))
        real = nn.Parameter(inner.to_sharded_dtensor(mine), whole.requires_grad)
        vars(real).update(vars(self.shard))
        torch.utils.swap_tensors(self.shard, real)
        inner.reset_sharded_param()  # pads and pins it
        tensors.move_scales(whole, inner.device)

    def watch_shard(self) -> None:
        """Make `edited` tell whether the shard was written to or replaced since now."""
        data = self.inner._sharded_param_data
        written = watching.watch(data)
        self.edited = lambda: (
            not tensors.shares_storage(self.inner._sharded_param_data, data) or written()
        )

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Give the user a copy whose tensors stay valid afterwards. Enter and leave it parked.

        FSDP2 frees a copy by shrinking its storage, under whoever still has a view of it.
        """
        own, shared = vars(self.inner), self.kept and not self.shard.requires_grad
        names = "all_gather_outputs", "_unsharded_param", "_unsharded_inner_tensors"
        before = {name: own[name] for name in names if name in own}
        state = self.held and self.kept, self.edited
        if not shared:
            self.forget()
        own["reset_sharded_param"] = lambda: None  # a load would take the copy for the shard
        try:
            yield
        finally:
            del own["reset_sharded_param"]
            if not shared:
                self.forget()
                own.update(before)
                self.held, self.edited = state
            elif self.copy is not None and tensors.shares_storage(self.copy, self.buffer):
                self._was_lent = True
                watching.unwatch(self.buffer)
            else:  # after `.data = ...`
                self.forget()

    @property
    def copy_replaced(self) -> bool:
        """Whether the module shows something other than FSDP's buffer, as after `.data = ...`."""
        return not tensors.shares_storage(self.shown, self.buffer)

    @property
    def is_plain(self) -> bool:
        """Whether the copy is just the shards laid end to end."""
        shard: Any = self.shard
        extended = hasattr(tensors.local(shard), "fsdp_pre_all_gather")
        return shard.placements[-1].is_shard(0) and not extended

    def open_copy(self) -> tuple[Tensor, Tensor]:
        """This rank's shard, as it is sent, and the memory of the copy, for the caller to fill."""
        (mine,) = self.inner.all_gather_inputs
        self._describe_copy(mine)
        self.inner.alloc_all_gather_outputs()
        self.inner.init_unsharded_param()
        # `.data` has a version of its own, so a pending backward sees no change.
        return mine, self.buffer.data

    def as_bytes(self) -> dict[str, Tensor]:
        """Attributes that make torch gather a packed weight as bytes.

        CUDA's `_foreach_copy_` passes 16-bit floats through float32, which turns every bit pattern
        that is a NaN into one and the same. About one packed word in a thousand is such.
        """
        self._describe_copy(self.inner._sharded_param_data)
        own, names = vars(self.inner), ("_sharded_param_data", "_sharded_post_forward_param_data")
        return {name: own[name].view(torch.uint8) for name in names if own.get(name) is not None}

    def _describe_copy(self, mine: Tensor) -> None:
        shard: Any = self.shard
        shards, device = shard.device_mesh.size(-1), self.inner.device
        self.inner.init_all_gather_outputs([mine.numel()], [mine.dtype], shards, device)

    def show_shard(self) -> None:
        self.inner._setattr_on_modules(self.inner.sharded_param)
        self.inner.sharded_state = type(self.inner.sharded_state).SHARDED

    def resume_half_gathered(self) -> None:
        self.inner.sharded_state = type(self.inner.sharded_state).SHARDED_POST_FORWARD

    def free(self) -> None:
        self.inner._sharded_post_forward_param = self.inner._sharded_post_forward_param_data = None
        if self._was_lent and not getattr(self.copy, "requires_grad", False):
            self.forget()
        self.inner.free_unsharded_param()
        self.held, self.edited = False, _never  # the watch would keep a moved shard's old memory

    def forget(self) -> None:
        """Make the next gather build a new copy, as after a change of dtype."""
        self._was_lent = False
        self.held, self.edited = False, _never
        self.inner.all_gather_outputs = []
        vars(self.inner).pop("_unsharded_param", None)

    def follow(self) -> bool:
        """Re-read a shard that was moved, cast or replaced. Return whether it was cast."""
        inner, shown = self.inner, self.shown
        place = inner._module_info
        for at in reversed(range(len(place.shared_modules))):
            other = place.shared_modules[at]._parameters.get(place.shared_param_names[at])
            if not tensors.is_dtensor(other):  # untied by the user; torch would tie it again
                del place.shared_modules[at], place.shared_param_names[at]
        if shown is not inner.sharded_param or not tensors.shares_storage(
            shown._local_tensor, inner._sharded_param_data
        ):
            inner.reset_sharded_param()
            self.free()
        if "_fsdpfix_shard" not in vars(shown):  # `.to()` swaps the attributes away
            tensors.honour_data_assignment(shown)
        if getattr(inner, "orig_dtype", shown.dtype) == shown.dtype:
            return False
        self.forget()
        return True

    def has_grad(self) -> bool:
        copy = self.copy
        summed = vars(self.inner).get("unsharded_accumulated_grad")
        return summed is not None or (copy is not None and copy.grad is not None)

    def take_grad(self) -> Tensor | None:
        """Remove and return the gradient that awaits reduction."""
        copy, grad = self.copy, None
        if copy is not None:
            grad, copy.grad = copy.grad, None
        summed = vars(self.inner).get("unsharded_accumulated_grad")
        if summed is None:
            return grad
        self.inner.unsharded_accumulated_grad = None
        return summed if grad is None else summed.add_(grad)

    def put_grad(self, grad: Tensor) -> None:
        if "unsharded_accumulated_grad" in vars(self.inner):
            self.inner.unsharded_accumulated_grad = grad
        else:
            copy = self.inner._unsharded_param
            copy.grad = grad.to(copy.grad_dtype or grad.dtype)

    def zero_grad(self) -> Tensor:
        return torch.zeros(self.shard.shape, dtype=self.copy_dtype, device=self.inner.device)

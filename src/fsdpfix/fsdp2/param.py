"""One parameter of an FSDP2 unit: its shard, its unsharded value and its unreduced gradient."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..compat import fsdp2, subclasses, tensors, watching
from ..engine import copies, replaced
from ..errors import FsdpFixError
from ..quantization import packing
from .buffers import Buffer


def _never_edited() -> bool:
    return False


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return subclasses.any_pair(tensors.shares_storage, tensors.local(one), other)


class _Freed(nn.Parameter):
    """The class of a block's unsharded weight while it has no memory, when a read would crash."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = subclasses.function_name(func)
        is_harmless = name in ("grad", "requires_grad_", "untyped_storage", "data_ptr")
        if not (is_harmless or subclasses.reads_no_values(name)):
            raise FsdpFixError(
                "A block's weight was used after the block had run, through a reference that was "
                "taken during the call. FSDP has freed it by then. Keep a clone() instead, or read "
                "it inside `with fsdpfix.gathered(model):`."
            )
        return subclasses.call_plainly(func, *args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<freed weight of shape {tuple(self.shape)}>"


class Output(NamedTuple):
    """Views of an unsharded parameter's memory. A write to them moves no version counter."""

    shaped: Tensor  # in the parameter's shape, whatever has since been assigned to its `.data`
    flat: Tensor  # with its padding
    rows: Tensor  # one row for each rank's shard
    strided: Tensor | None  # likewise, if it is sharded along another dimension than the first
    storage: Any
    nbytes: int


class Param:
    """Wraps torch's `FSDPParam`, which is `inner`."""

    def __init__(self, inner: Any, number: int = 0) -> None:
        self.number = number  # in its unit
        self.inner, place = inner, inner._module_info
        self.module, self.name = place.module, place.param_name
        plain_setattr = type(self.module).__setattr__ is nn.Module.__setattr__
        # One entry of `module._parameters` holds it, so swapping it is one assignment to that dict.
        self.has_one_place = plain_setattr and not place.shared_modules
        # It is a tensor subclass that has FSDP2's extensions for the all-gather.
        self.extended = hasattr(tensors.local(self.shard), "fsdp_pre_all_gather")
        self.packing = packing.of(self.shard)  # with one, it is never cast, and travels as bytes
        # The unsharded parameter is more than the shards' elements laid together.
        self.is_opaque = self.extended or bool(self.packing and not self.packing.is_plain)
        vars(inner)["init_unsharded_param"] = self._init_unsharded_param
        self.count, self.dim = inner.mesh_info.shard_mesh_size, fsdp2.dim_of(inner)
        self.shape = inner._orig_size  # of what tensor or expert parallelism has left to this rank
        self.is_model_parallel = inner.is_dtensor  # so the unsharded parameter is a DTensor too
        # `reshard_after_forward=<int>` can reshard it over fewer ranks.
        self.has_larger_shards = fsdp2.takes(self.shard.dtype, inner.mesh_info.mesh) and not (
            self.extended or self.is_model_parallel
        )
        self.is_adapter = False
        self.is_frozen_base = False  # `resident=` may keep it
        self.hooked_leaf: Tensor | None = None  # the unsharded one whose hook begins backward
        self.has_fixed_address = False  # its memory is never freed, for a CUDA graph's sake
        self.cached = False  # the unsharded parameter is in memory, and up to date
        self.resident = False  # resharding does not free it
        # Whether the shard has been edited since `watch_shard`.
        self.edited: Callable[[], watching.Answer] = _never_edited
        self._user_has_views = False  # of a resident unsharded parameter
        self.output: Output | None = None
        self.shared_buffer: Buffer | None = None  # of a block; see Note [Lent memory]
        tensors.mark_our_shard(self.shard)
        copies.link(self)

    @property
    def shard(self) -> Any:
        return self.inner.sharded_param

    @property
    def unsharded(self) -> nn.Parameter | None:
        """None before the first all-gather. Its storage is empty unless it is in use or cached."""
        return getattr(self.inner, "_unsharded_param", None)

    @property
    def twins(self) -> tuple[Tensor | None, ...]:
        return self.shard, self.unsharded, replaced.predecessor(self.module, self.name)

    @property
    def buffer(self) -> Tensor:
        """The memory of the unsharded parameter."""
        return self.inner.all_gather_outputs[0]

    @property
    def registered(self) -> Any:
        """What the module holds under this parameter's name now."""
        return self.module._parameters.get(self.name)

    def is_in(self, modules: Container[nn.Module]) -> bool:
        if self.module in modules or self.has_one_place:
            return self.module in modules
        return any(module in modules for module in self.inner._module_info.shared_modules)

    @property
    def keeps_ties(self) -> bool:
        """Whether every module that shared this parameter still holds its shard."""
        place = self.inner._module_info
        others = zip(place.shared_modules, place.shared_param_names, strict=True)
        return all(module._parameters.get(name) is self.shard for module, name in others)

    @property
    def unsharded_dtype(self) -> torch.dtype:
        return self.inner.param_dtype or self.shard.dtype

    @property
    def unsharded_bytes(self) -> int:
        """The size of the unsharded parameter, with its padding."""
        if self.extended:
            return subclasses.nbytes(tensors.local(self.shard)) * self.count
        elements = self.inner.padded_sharded_param_size.numel() * self.count
        return elements * self.unsharded_dtype.itemsize

    @property
    def allocated(self) -> bool:
        return any(each.untyped_storage().size() for each in self.inner.all_gather_outputs)

    def fill(self, full: Any) -> None:
        """Give a shard on meta its slice of `full`. No other slice is read or moved.

        If `full` is a DTensor with the shard's placements, the shard takes over its memory.
        """
        inner = self.inner
        device = "cpu" if inner.offload_to_cpu else inner.device
        if tensors.is_dtensor(full) and tensors.have_same_placements(full, self.shard):
            mine = tensors.local(full).detach().reshape(inner.sharded_size)
            mine = mine.to(device, copy=mine.storage_offset() > 0)  # torch could not deep-copy it
        else:
            mine = torch.empty(inner.sharded_size, dtype=full.dtype, device=device)
            if (values := self.slice_of(full)).numel():
                mine.copy_(values)
        real = nn.Parameter(tensors.with_local(self.shard, mine), self.shard.requires_grad)
        vars(real).update(vars(self.shard))
        torch.utils.swap_tensors(self.shard, real)
        inner.reset_sharded_param()  # pads and pins it

    def slice_of(self, value: Any) -> Tensor:
        """This rank's slice of `value`, a tensor or a DTensor in the parameter's shape."""
        if self.is_model_parallel and getattr(value, "device_mesh", None) == fsdp2.model_mesh(
            self.inner
        ):
            return self.local_slice(value)
        full = tensors.full_tensor(value) if tensors.is_dtensor(value) else value
        return tensors.local_slice(full, self.shard)

    def _init_unsharded_param(self) -> None:
        inner, is_new = self.inner, self.unsharded is None
        how = self.packing if self.packing and not self.packing.is_plain else None
        if is_new or how is None:
            type(inner).init_unsharded_param(inner)
        if is_new:
            if how is not None:
                inner._unsharded_param = how.restore(inner._unsharded_param)
            copies.link(self)

    def refresh_unsplit_leaves(self) -> None:
        """Share a subclass's unsharded inner tensors, such as a scale, with the unsharded
        parameter again. Its own extensions do that only at the first all-gather."""
        full, mine = self.unsharded, tensors.local(self.shard)
        if full is not None and type(full) is type(mine):
            subclasses.share_unsharded(mine, full)

    def make_output(self, *, allocated: bool = True) -> Output:
        """Make the unsharded parameter, if that has not been done. A new one has memory only if it
        is to be `allocated`."""
        keeps_memory = allocated or self.allocated
        inner, count, dim = self.inner, self.count, self.dim
        self.permit_reads()
        with tensors.outside_inference_mode():
            self._init_output(inner._sharded_param_data.numel(), self.unsharded_dtype)
            inner.alloc_all_gather_outputs()
            inner.init_unsharded_param()
            flat = self.buffer.data
            shaped, rows = (
                flat[: self.shape.numel()].view(self.shape),
                flat.view(count, len(flat) // count),
            )
            strided = shaped.unflatten(dim, (count, -1)).movedim(dim, 0) if dim else None
        self.output = Output(shaped, flat, rows, strided, flat.untyped_storage(), flat.nbytes)
        if not keeps_memory:
            self.output.storage.resize_(0)
        return self.output

    def allocate(self) -> Output:
        """Give the unsharded parameter memory, unless it has some."""
        output = self.output or self.make_output()
        if output.storage.nbytes() != output.nbytes:
            output.storage.resize_(output.nbytes)
        return output

    @property
    def is_even(self) -> bool:
        """Whether all ranks' shards have one size, once dimension 0 is padded."""
        return not (self.dim and self.shape[self.dim] % self.count)

    def local_slices(self) -> tuple[Tensor, Tensor]:
        """The shard's local tensor, and the slice of the unsharded parameter that it stands for."""
        return tensors.local(self.shard), self.local_slice(self.inner._unsharded_param)

    def local_slice(self, unsharded: Tensor) -> Tensor:
        return fsdp2.local_slice(self.inner, tensors.local(unsharded).data)

    def watch_shard(self) -> None:
        """Make `edited` tell whether the shard was written to or replaced since now."""
        self.edited = self.new_watch()

    def mark_shard(self) -> bool:
        """Mark the shard copy-on-write, which hides earlier edits. Return whether that worked, so
        that it can be watched without being read."""
        return watching.mark(self.inner._sharded_param_data)

    def new_watch(self) -> Callable[[], watching.Answer]:
        data, local = self.inner._sharded_param_data, self.shard._local_tensor
        written, version = watching.watch(data), watching.version(local)

        def edited() -> watching.Answer:
            if not tensors.shares_storage(self.inner._sharded_param_data, data):
                return True
            now = self.shard._local_tensor  # `to()` may have made an alias, which counts from 0
            bumped = now is not local and watching.version(now) not in (0, version)
            return bumped or watching.version(local) != version or written()

        return edited

    @property
    def was_only_read(self) -> bool:
        """Whether a cached parameter's shard only seems edited: `numpy()` has taken its
        copy-on-write mark off, and its values are as they were."""
        if self.is_opaque or self.inner._sharded_param_data.untyped_storage().resizable():
            return False
        return not self.differs_from_shard()

    @property
    def relies_on_mark(self) -> bool:
        """Whether `edited` takes the shard's copy-on-write mark as proof, and does not read it."""
        return not self.extended and watching.is_marked(self.inner._sharded_param_data)

    def differs_from_shard(self) -> Tensor:
        if self.is_opaque and not self.extended:  # compare the bytes that it was restored from
            shard = tensors.local(self.shard)
            copy = self.local_slice(self.buffer[: self.shape.numel()].view(self.shape))
        else:
            shard, copy = self.local_slices()
        # A copy from pageable memory needs no wait: it has read its source when it returns.
        shard = shard.to(copy.device, copy.dtype, non_blocking=not self.inner.pin_memory)
        return watching.differ(shard, copy)

    @contextmanager
    def edited_only_if_changed(self) -> Iterator[None]:
        """Inside, a copy of the unsharded parameter to the shard is an edit only if they differ.

        A parametrisation, or bitsandbytes' cast of a bias, writes the values that were there.
        """
        changed = self.differs_from_shard() | self.edited()
        yield
        since = self.new_watch()
        self.edited = lambda: changed | since()

    @contextmanager
    def given_to_user(self) -> Iterator[None]:
        """Inside, unsharding gives tensors that stay valid afterwards. Enter and leave it sharded.

        FSDP2 frees a parameter by shrinking its storage, under whoever still has a view of it. So
        the user gets new memory, unless the parameter is a resident one of the base.
        """
        own = vars(self.inner)
        shared = self.resident and not (self.shard.requires_grad or self.is_adapter)
        names = "all_gather_outputs", "_unsharded_param", "_unsharded_inner_tensors"
        before = {name: own[name] for name in names if name in own}
        state = self.cached and self.resident, self.edited, self.output
        if not shared:
            self._disown_unsharded()
        own["reset_sharded_param"] = lambda: None  # a load would take the full one for a shard
        try:
            yield
        finally:
            del own["reset_sharded_param"]
            if not shared:
                self._disown_unsharded()
                own.update(before)
                self.cached, self.edited, self.output = state
            elif self.unsharded is not None and _shares_memory(self.unsharded, self.buffer):
                self._user_has_views = True
                watching.unwatch(self.buffer)
            else:  # after `.data = ...`
                self._disown_unsharded()

    def as_bytes(self) -> dict[str, Tensor]:
        """Attributes that make torch all-gather a packed weight as bytes.

        CUDA's `_foreach_copy_` passes 16-bit floats through float32, which turns every bit pattern
        that is a NaN into one and the same. About one packed word in a thousand is such.
        """
        self._init_output(self.inner._sharded_param_data.numel(), self.shard.dtype)
        own, names = vars(self.inner), ("_sharded_param_data", "_sharded_post_forward_param_data")
        return {name: own[name].view(torch.uint8) for name in names if own.get(name) is not None}

    def _init_output(self, numel: int, dtype: torch.dtype) -> None:
        self.inner.init_all_gather_outputs([numel], [dtype], self.count, self.inner.device)

    @property
    def keeps_storage(self) -> bool:
        by_user = getattr(self.inner, "keep_unsharded_storage", False)  # from torch 2.16
        return by_user or self.has_fixed_address

    def permit_reads(self) -> None:
        """Undo `_Freed`. Call it when the unsharded parameter is about to have memory again."""
        full: Any = self.inner.__dict__.get("_unsharded_param")
        if type(full) is _Freed:
            cast(Any, full).__class__ = nn.Parameter

    def free(self) -> None:
        self.inner._sharded_post_forward_param = self.inner._sharded_post_forward_param_data = None
        if self._user_has_views and not getattr(self.unsharded, "requires_grad", False):
            self._disown_unsharded()
        if self.output is None or self.extended:
            self.inner.free_unsharded_param()
        elif self.output.storage.nbytes():
            if not (self.shared_buffer and self.shared_buffer.take_back(self.output.storage)):
                self.output.storage.resize_(0)
            full = self.inner._unsharded_param
            if self.shared_buffer and type(full) is nn.Parameter and not full.requires_grad:
                full.__class__ = _Freed
        self.cached, self.edited = False, _never_edited  # a watch keeps the shard's old memory

    def _disown_unsharded(self) -> None:
        """Leave its memory to whoever refers to it. The next all-gather makes a new parameter."""
        self._user_has_views, self.output = False, None
        self.cached, self.edited = False, _never_edited
        self.inner.all_gather_outputs, self.inner._unsharded_inner_tensors = [], []
        vars(self.inner).pop("_unsharded_param", None)

    def reset_sharded_param(self) -> bool:
        """Re-read a shard that was moved, cast or replaced. Return whether it was cast."""
        inner, shard = self.inner, self.registered
        place = inner._module_info
        for at in reversed(range(len(place.shared_modules))):
            other = place.shared_modules[at]._parameters.get(place.shared_param_names[at])
            if not tensors.is_dtensor(other):  # untied by the user; torch would tie it again
                del place.shared_modules[at], place.shared_param_names[at]
        if shard is not inner.sharded_param or not _shares_memory(
            shard._local_tensor, inner._sharded_param_data
        ):
            inner.reset_sharded_param()
            self.free()
        tensors.mark_our_shard(shard)  # `.to()` swaps the attributes away
        copies.link(self)
        if self.packing and tensors.PACKING not in vars(shard):
            self.packing.attach(shard)
        if getattr(inner, "orig_dtype", shard.dtype) == shard.dtype:  # unset before the first pass
            return False
        self.free()
        self._disown_unsharded()
        return True

    def has_grad(self) -> bool:
        summed = getattr(self.inner, "unsharded_accumulated_grad", None)
        return summed is not None or getattr(self.unsharded, "grad", None) is not None

    def take_grad(self) -> Tensor | None:
        """Remove and return the gradient that awaits reduction."""
        unsharded, grad = self.unsharded, None
        if unsharded is not None:
            grad, unsharded.grad = unsharded.grad, None
        summed = vars(self.inner).get("unsharded_accumulated_grad")
        if summed is None:
            return grad
        self.inner.unsharded_accumulated_grad = None
        return summed if grad is None else summed.add_(grad)

    def put_grad(self, grad: Tensor) -> None:
        if "unsharded_accumulated_grad" in vars(self.inner):
            self.inner.unsharded_accumulated_grad = grad
        else:
            unsharded = self.inner._unsharded_param
            unsharded.grad = grad.to(unsharded.grad_dtype or grad.dtype)

    def put_zeros(self) -> None:
        """Give it a gradient of zeros, for a reduction in which other ranks have a real one."""
        zeros = torch.zeros(self.shape, dtype=self.unsharded_dtype, device=self.inner.device)
        self.put_grad(
            tensors.with_local(self.unsharded, zeros) if self.is_model_parallel else zeros
        )

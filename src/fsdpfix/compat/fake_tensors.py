"""torch's fake tensors and fake process group, and a count of the memory that tensors hold.

A fake tensor has a shape, a dtype and a storage of the right size, and no data. torch's own
`MemTracker` is not used: it needs the hooks of stock FSDP2, which fsdpfix replaces.
"""

import importlib
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import modules, tensors, watching
from .fsdp2 import setting

# What a fake tensor raises when a program asks for its values.
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
_MARKING = "mark", "unwatch", "is_marked", "are_marked"
_INDEX_DTYPES = torch.int64, torch.int32, torch.bool
_MOST_REAL_ELEMENTS = 2**25


@contextmanager
def fake_ranks(world_size: int) -> Iterator[None]:
    """Be the first of `world_size` ranks, in a process group whose collectives move no data."""
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    dist.init_process_group("fake", store=store, rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        # DTensor's cache would give a later, equal mesh the groups that were just destroyed.
        debug = importlib.import_module("torch.distributed.tensor.debug")
        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()


@contextmanager
def faked(model: nn.Module) -> Iterator[None]:
    """Replace the meta tensors of a sharded `model` with fake CPU tensors. Inside the block, new
    tensors are fake too."""
    made: dict[Tensor, nn.Parameter] = {}  # tied parameters stay tied
    with (
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        # It logs a traceback for each error that it raises.
        setting(logging.getLogger(fake_tensor.__name__), disabled=True),
        # A fake parameter is no subclass of `Parameter`, whose `set_` the engine replaces.
        setting(fake_tensor.FakeTensor, set_=lambda *args: nn.Parameter.set_(*args)),
        setting(fake_tensor.FakeTensor, as_subclass=lambda tensor, cls: tensor),  # torch refuses
        # Fake storages take no copy-on-write mark. Let it seem to be on, as in a step that writes
        # to no weight.
        setting(watching, **dict.fromkeys(_MARKING, lambda tensor: True)),
    ):
        for module in modules.walk(model):
            for name, param in module.named_parameters(recurse=False):
                if param not in made:
                    data = torch.empty(tensors.local(param).shape, dtype=param.dtype)
                    data = tensors.with_local(param, data) if tensors.is_dtensor(param) else data
                    made[param] = nn.Parameter(data, param.requires_grad)
                    vars(made[param]).update(vars(param) | vars(made[param]))
                setattr(module, name, made[param])
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        yield


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Allocations(TorchDispatchMode):
    """Calls `changed(key, size)` whenever a storage is made, resized or freed, for real tensors and
    for fake ones. A freed storage has the size None, and its key may be used again."""

    def __init__(self, changed: Callable[[int, int | None], None]) -> None:
        super().__init__()
        self._changed, self._known = changed, set[int]()

    def add(self, storage: Any) -> None:
        if (key := storage._cdata) not in self._known:
            self._known.add(key)
            weakref.finalize(storage, self._forget, key)
        self._changed(key, storage.size())

    def _forget(self, key: int) -> None:
        self._known.remove(key)
        self._changed(key, None)

    def __enter__(self) -> Any:
        # FSDP frees and allocates by resizing a storage, which is no operator.
        self._resize = resize = torch.UntypedStorage.resize_

        def resize_and_add(storage: Any, size: int) -> None:
            resize(storage, size)
            self.add(storage)

        torch.UntypedStorage.resize_ = resize_and_add  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "from_local") for kind in types):
            return NotImplemented  # let DTensor turn the call into plain ones first
        kwargs = kwargs or {}
        inputs = _tensors_in((args, *kwargs.values()))
        result = self.run(func, args, kwargs, inputs)
        if outputs := _tensors_in(result):
            given = set(map(tensors.storage_key, inputs))
            for output in outputs:
                if tensors.storage_key(output) not in given and not output.is_meta:
                    self.add(output.untyped_storage())
        return result

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        return func(*args, **kwargs)


class FakeAllocations(Allocations):
    """`Allocations` for use inside `faked`, where it keeps indices, masks and scalars real.

    A model reads those to choose its path: whether it needs an attention mask, and which tokens go
    to which expert. `topk` has no scores to go by, so it chooses each index in turn.
    """

    def __init__(self, changed: Callable[[int, int | None], None]) -> None:
        super().__init__(changed)
        self.has_routed = False  # whether `topk` has been called
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()  # real storages given fake values

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if func is torch.ops.aten.topk.default:
            return self._choose_evenly(func, args, kwargs)
        if func.name() == "aten::_grouped_mm":
            return _grouped_mm(func, args, kwargs)
        writes = func._schema.is_mutable or func.namespace == "c10d"
        if not all(map(self._has_values, inputs)):
            written = filter(self._has_values, _tensors_in(args[0]) if writes else ())
            self._stale.update(tensor.untyped_storage() for tensor in written)
            return func(*args, **kwargs)
        if not (writes or func.is_view):
            with suppress(*NEEDS_VALUES):
                result = func(*args, **kwargs)
                if not all(map(_is_worth_computing, _tensors_in(result))):
                    return result
        with fake_tensor.unset_fake_temporarily():
            if func is torch.ops.aten.rand.default:
                return torch.ones(())  # LayerDrop drops no block
            if func.name() == "c10d::alltoall_base_" and args[0].shape == args[1].shape:
                args[0].copy_(args[1])  # every rank routes alike, so it receives what it sends
            return func(*args, **kwargs)

    def _has_values(self, tensor: Tensor) -> bool:
        is_real = not (isinstance(tensor, fake_tensor.FakeTensor) or tensor.is_meta)
        return is_real and tensor.untyped_storage() not in self._stale

    def _choose_evenly(self, topk: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
        self.has_routed = True
        values, indices = topk(*args, **kwargs)
        if _is_worth_computing(indices):
            choices = args[0].size(args[2] if len(args) > 2 else -1)
            with fake_tensor.unset_fake_temporarily():
                indices = torch.arange(indices.numel()).view(indices.shape) % choices
        return values, indices


def _is_worth_computing(fake: Tensor) -> bool:
    is_index = fake.dtype in _INDEX_DTYPES and fake.numel() <= _MOST_REAL_ELEMENTS
    return (is_index or fake.ndim == 0) and not fake.is_meta


def _grouped_mm(func: Any, args: Any, kwargs: Any) -> Tensor:
    """The fake kernel takes only bfloat16, where the real ones take any float."""
    return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)

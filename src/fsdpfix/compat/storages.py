"""Giving a storage the same address each time that it is filled, while its views stay valid."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# `swap(one, other)` exchanges the memory of two storages. It is None on older torch.
swap: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def slice_of(storage: Any, start: int, size: int) -> Any:
    """A storage over `size` bytes of `storage`, from `start`. It keeps `storage` alive."""
    if storage.device.type == "meta":  # a fake tensor's storage, which cannot be sliced
        return torch.UntypedStorage(size, device="meta")
    return storage[start : start + size]


def private_pool(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Return a function that makes a context in which CUDA allocates from one private pool, so that
    equal requests get equal addresses. The context does nothing on other devices, or if the
    allocator has no such pools."""
    if device.type != "cuda" or not hasattr(torch.cuda, "use_mem_pool"):
        return nullcontext
    try:
        in_pool = functools.partial(torch.cuda.use_mem_pool, torch.cuda.MemPool())
        with in_pool():
            torch.empty(1, device=device)
    except RuntimeError:
        return nullcontext
    return in_pool

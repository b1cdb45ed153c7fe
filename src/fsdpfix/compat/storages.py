"""Giving a storage the same memory each time, while every view of it stays valid."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# `swap(one, other)` exchanges the memory of two storages. Older torch has None.
swap: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def part(storage: Any, start: int, size: int) -> Any:
    """A storage for some of the bytes of another, which it keeps alive."""
    if storage.device.type == "meta":  # that of a fake tensor, which cannot be sliced
        return torch.UntypedStorage(size, device="meta")
    return storage[start : start + size]


def private_pool(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """A context in which CUDA allocates from a pool of its own, so equal requests get equal
    addresses. It does nothing on other devices, or if the allocator has no such pools."""
    if device.type != "cuda" or not hasattr(torch.cuda, "use_mem_pool"):
        return nullcontext
    try:
        in_pool = functools.partial(torch.cuda.use_mem_pool, torch.cuda.MemPool())
        with in_pool():
            torch.empty(1, device=device)
    except RuntimeError:
        return nullcontext
    return in_pool

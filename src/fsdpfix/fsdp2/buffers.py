"""The buffers that the blocks take in turn for their frozen weights.

Note [Lent memory]
~~~~~~~~~~~~~~~~~~
A block's weights have the same addresses in every pass, which a CUDA graph needs. But no parameter
is a view of a buffer. Each has a storage of its own, which borrows a range of the buffer while the
block is unsharded and is empty otherwise, as in plain FSDP2. So a view that autograd or the user
has kept can never show another block's weights.

A block whose buffer is taken, as in a double backward, gets new memory instead.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch

from ..compat import storages, tensors

TURNS = 2  # one block computes while the next arrives
_ALIGNMENT = 512  # that of CUDA's allocator


class Buffer:
    """Lending needs a torch that can swap the memory of two storages. On another, each block
    allocates anew: from a private pool if `pooled`, which keeps the addresses fixed."""

    def __init__(self, device: torch.device, pooled: bool) -> None:
        self._device, self._pooled = device, pooled
        self._memory: Any = None
        self._ranges: dict[tuple[int, ...], list[Any]] = {}  # by the sizes of a block's weights
        self._lent: dict[int, Any] = {}  # each pair of swapped storages, by the borrower's `id`
        self._in_pool: Any = None
        self.last_use: Any = None  # an event that a write to the buffer must wait for

    def lend(self, empty: Sequence[Any], sizes: tuple[int, ...]) -> bool:
        """Give each of the `empty` storages its size in bytes, unless the buffer is taken. Return
        whether the memory is the buffer's own, and so was last used at `last_use`."""
        if self._lent:
            return False
        if storages.swap is None:
            self._allocate_from_pool(empty, sizes)
            return False
        ranges = self._ranges.get(sizes) or self._divide(sizes)
        for storage, lent in zip(empty, ranges, strict=True):
            storages.swap(storage, lent)
            self._lent[id(storage)] = storage, lent
        return True

    def take_back(self, storage: Any) -> bool:
        """Leave `storage` empty, if it has borrowed from this buffer."""
        if (pair := self._lent.pop(id(storage), None)) is None:
            return False
        storages.swap(*pair)
        if not self._lent:
            self._note_use()
        return True

    def release(self) -> None:
        """Give the memory back to the allocator, once no block has it."""
        self._memory, self._ranges, self._in_pool = None, {}, None

    def _divide(self, sizes: tuple[int, ...]) -> list[Any]:
        *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        if self._memory is None or self._memory.nbytes() < total:
            self.release()
            memory = torch.empty(total, dtype=torch.uint8, device=self._device)
            self._memory = memory.untyped_storage()
            self._note_use()  # the allocator's last client may not have finished
        ranges = [
            storages.slice_of(self._memory, *each) for each in zip(starts, sizes, strict=True)
        ]
        return self._ranges.setdefault(sizes, ranges)

    def _note_use(self) -> None:
        if self._device.type != "cpu":
            self.last_use = tensors.current_stream(self._device).record_event(self.last_use)

    def _allocate_from_pool(self, empty: Sequence[Any], sizes: tuple[int, ...]) -> None:
        if self._in_pool is None:
            self._in_pool = storages.private_pool(self._device) if self._pooled else nullcontext
        with self._in_pool():
            # A pool gives the same addresses each time only once it has grown to its full size.
            if self._pooled and sizes not in self._ranges:
                trial = [torch.UntypedStorage(size, device=self._device) for size in sizes]
                self._ranges[sizes] = []
                del trial
            for storage, size in zip(empty, sizes, strict=True):
                storage.resize_(size)

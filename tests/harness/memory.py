"""Bytes of live tensors, exactly, for real tensors and for fake ones."""

import time
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from fsdpfix.compat import tensors
from fsdpfix.fsdp2.runtime import runtimes_in


class track_memory(TorchDispatchMode):
    """`now` and `peak`, counting `existing` and every storage that is made or resized inside.

    Each of gloo's two threads lets go of a collective's buffers a moment after it has ended. So
    `peak` may include those of two collectives, and `now` is exact only through `settled`.
    """

    def __init__(self, existing=()):
        super().__init__()
        self.peak = self._made = 0
        self._sizes, self._freed = {}, []
        for tensor in existing:
            self._see(tensors.local(tensor).untyped_storage())

    @property
    def now(self):
        while self._freed:
            self._made -= self._freed.pop()
        return self._made

    def settled(self, expected):
        """`now`, once it has fallen to `expected` or has had time to."""
        deadline = time.monotonic() + 5
        while self.now > expected and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.now

    def _see(self, storage):
        key = storage._cdata
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._made += storage.size() - self._sizes.get(key, 0)
        self._sizes[key] = storage.size()
        self.peak = max(self.peak, self.now)

    def _forget(self, key):
        self._freed.append(self._sizes.pop(key))  # this may run on another thread

    def __enter__(self):
        # FSDP frees and allocates by resizing, which is no operator.
        self._resize = resize = torch.UntypedStorage.resize_

        def tracked(storage, size):
            resize(storage, size)
            self._see(storage)

        torch.UntypedStorage.resize_ = tracked
        return super().__enter__()

    def __exit__(self, *exception):
        torch.UntypedStorage.resize_ = self._resize
        return super().__exit__(*exception)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "from_local") for kind in types):
            return NotImplemented  # let DTensor turn the call into plain ones first
        result = func(*args, **(kwargs or {}))
        given = {storage._cdata for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage._cdata not in given:
                self._see(storage)
        return result


def shared_buffer_bytes(model):
    """Of the buffers that the blocks take in turn, which stay from step to step."""
    buffers = {group._buffer for each in runtimes_in(model) for group in each.units.blocks}
    return sum(each._memory.nbytes() for each in buffers if each._memory is not None)


def _storages(tree):
    found = (value for value in tree_flatten(tree)[0] if isinstance(value, torch.Tensor))
    return [value.untyped_storage() for value in found if not value.is_meta]

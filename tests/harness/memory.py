"""Bytes of live tensors, exactly, for real tensors and for fake ones."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from fsdpfix.compat import tensors


class track_memory(TorchDispatchMode):
    """`now` and `peak`, counting `existing` and every storage that is made or resized inside."""

    def __init__(self, existing=()):
        super().__init__()
        self.now = self.peak = 0
        self._sizes = {}
        for tensor in existing:
            self._see(tensors.local(tensor).untyped_storage())

    def _see(self, storage):
        key = storage._cdata
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.size() - self._sizes.get(key, 0)
        self._sizes[key] = storage.size()
        self.peak = max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self._sizes.pop(key)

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


def _storages(tree):
    found = (value for value in tree_flatten(tree)[0] if isinstance(value, torch.Tensor))
    return [value.untyped_storage() for value in found if not value.is_meta]

"""Bytes of live tensors, exactly, for real tensors and for fake ones."""

import time

from fsdpfix.compat import tensors
from fsdpfix.compat.fake_tensors import Allocations
from fsdpfix.fsdp2.runtime import runtimes_in


class track_memory(Allocations):
    """`now` and `peak`, counting `existing` and every storage that is made or resized inside.

    Each of gloo's two threads lets go of a collective's buffers a moment after it has ended. So
    `peak` may include those of two collectives, and `now` is exact only through `settled`.
    """

    def __init__(self, existing=()):
        super().__init__(self._change)
        self.peak = self._made = 0
        self._sizes, self._freed = {}, []
        for tensor in existing:
            self.add(tensors.local(tensor).untyped_storage())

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

    def _change(self, key, size):
        if size is None:
            self._freed.append(self._sizes.pop(key))  # this may run on another thread
            return
        self._made += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.now)


def shared_buffer_bytes(model):
    """Of the buffers that the blocks take in turn, which stay from step to step."""
    buffers = {group._buffer for each in runtimes_in(model) for group in each.units.blocks}
    return sum(each._memory.nbytes() for each in buffers if each._memory is not None)

"""Finding what a forward pass writes to its weights, so that the shards can be given it.

Constrained OFT and CPT project their weights in the forward pass, and cuDNN's RNNs move theirs to
memory of their own. Under FSDP such a write goes to a copy that is about to be freed: see Note [The
module and the optimizer hold different tensors] in copies.py, and Note [How writes are noticed] in
compat/watching.py.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress, count, filterfalse
from operator import ne
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..compat import tensors, watching

_WATCHING: "WeakSet[Writes]" = WeakSet()


def note_alias(param: Tensor, alias: Tensor) -> None:
    """Watch `alias`, the `.data` of `param`, if `param` is watched. An alias has a version counter
    of its own, which starts at zero."""
    for writes in _WATCHING or ():
        if id(param) in writes.indices:
            writes.aliases.append((writes.indices[id(param)], alias))


def ignore_version_step(param: Tensor) -> None:
    """Record that the version counter of `param` has just moved without a write."""
    for writes in _WATCHING or ():
        if id(param) in writes.indices:
            writes.versions[writes.indices[id(param)]] += 1


class Writes:
    """Watches the `copies` that a forward pass computes with, from now until `finish`.

    `buffers` has the memory of each copy, which must not be freed before `finish`. With
    `tensor_parallel`, a copy may be a DTensor, and its buffer is then that of its local tensor.

    Every copy's version counter is compared. Only trainable copies are also marked copy-on-write,
    which catches a write through a raw pointer. Some kernels clear the mark without writing, and
    acting on that for the whole frozen base would cost too much.
    """

    def __init__(
        self, copies: Sequence[Tensor], buffers: Sequence[Tensor], tensor_parallel: bool = False
    ) -> None:
        self._copies, self._buffers = copies, buffers
        self._locals = list(map(tensors.local, copies)) if tensor_parallel else copies
        for at in self._moved():  # since the last `finish`, as in a recomputation
            if copies[at].shape == buffers[at].shape:
                copies[at].data = buffers[at]
        self.versions = list(map(tensors.version, copies))
        self.aliases: list[tuple[int, Tensor]] = []  # (index of a copy, its `.data`)
        self._trained = list(compress(count(), map(tensors.requires_grad, copies)))
        self._marked: list[Tensor] = []  # one buffer for each storage that was marked here
        self._suspects: set[int] = set()  # indices of the copies that have lost their mark
        for buffer in filterfalse(watching.is_marked, map(buffers.__getitem__, self._trained)):
            watching.mark(buffer)
            self._marked.append(buffer)
        self.resume()

    def resume(self) -> None:
        """Go on watching after `finish`."""
        _WATCHING.add(self)

    @cached_property
    def indices(self) -> dict[int, int]:
        """The position of each copy, by its `id`."""
        return {id(copy): at for at, copy in enumerate(self._copies)}

    def check_marks(self) -> None:
        """Record which marks are gone. Call it before code that clears marks without writing."""
        if not watching.are_marked(self._marked):
            self._suspects.update(
                at for at in self._trained if not watching.is_marked(self._buffers[at])
            )

    def mark_again(self) -> None:
        """Restore the marks after the code that `check_marks` was called for."""
        for buffer in filterfalse(watching.is_marked, self._marked):
            watching.mark(buffer)

    def _moved(self) -> list[int]:
        """The indices of the copies that no longer use their buffers, as after `.data = ...`."""
        stayed = list(map(tensors.shares_storage, self._locals, self._buffers))
        return [] if all(stayed) else [at for at, stays in enumerate(stayed) if not stays]

    def finish(self, number: Callable[[int], int] = int) -> tuple[list[int], list[int]]:
        """Stop watching, and move each copy whose `.data` was assigned back into its buffer.

        Return two lists. The first has the indices of the copies that may have been written to. The
        second is for the order check, since all ranks must make the same writes: it has
        `number(index)` for each certain write, and checksums of those copies that are not DTensors.
        """
        copies, buffers = self._copies, self._buffers
        _WATCHING.discard(self)
        self.check_marks()
        maybe, self._suspects = self._suspects, set()
        for buffer in self._marked:
            watching.unwatch(buffer)
        surely = set(compress(count(), map(ne, map(tensors.version, copies), self.versions)))
        surely.update(at for at, alias in self.aliases if watching.version(alias))
        self.aliases = []
        for at in self._moved():
            surely.discard(at)
            if (copy := copies[at]).shape != buffers[at].shape:
                maybe.discard(at)
                continue
            # cuDNN and bitsandbytes assign to `.data` only to move or cast a weight, and not on
            # every rank. So only new values count as a certain write.
            if copy.dtype == buffers[at].dtype and watching.differ(copy.data, buffers[at]):
                surely.add(at)
            copy.data = buffers[at].copy_(copy.data)  # later all-gathers fill the buffer
            maybe.add(at)
        full = [buffers[at] for at in sorted(surely) if copies[at] is self._locals[at]]
        return sorted(maybe | surely), [*map(number, sorted(surely)), *watching.checksums(full)]


@torch.no_grad()
def merge(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Write each `(original, copy)` pair's copy to its original.

    Where the copy is a cast, only the elements that were changed are taken, so that the others keep
    the original's precision.
    """
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for original, copy in pairs:
        if original.numel():
            batches[original.dtype, copy.dtype, original.device].append((original.data, copy.data))
    for (dtype, cast, device), batch in batches.items():
        originals, values = map(list, zip(*batch, strict=True))
        if dtype != cast:
            old = torch.cat([tensor.reshape(-1) for tensor in originals])
            new = torch.cat([tensor.reshape(-1) for tensor in values]).to(device)
            merged = torch.where(new == old.to(cast), old, new.to(dtype))
            slices = merged.split([tensor.numel() for tensor in originals])
            values = [flat.view(like.shape) for flat, like in zip(slices, originals, strict=True)]
        tensors.copy_each(originals, values)

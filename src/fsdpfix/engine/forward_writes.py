"""Keeping what a forward pass writes to the weights that it computes with.

Those are copies: an unsharded parameter, or a cast of a replicated one. Constrained OFT and CPT
project their weights in the forward pass, and cuDNN's RNNs move theirs to a buffer of their own.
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
    """`alias` is the `.data` of any parameter. It counts its writes apart, from zero."""
    for writes in _WATCHING or ():
        if id(param) in writes.indices:
            writes.aliases.append((writes.indices[id(param)], alias))


def excuse_version(param: Tensor) -> None:
    """The last step of the version counter of `param` was no write."""
    for writes in _WATCHING or ():
        if id(param) in writes.indices:
            writes.versions[writes.indices[id(param)]] += 1


class Writes:
    """Watches `copies` until `finish`, which must come before their memory, `homes`, is freed.

    Only a trained copy is also marked copy-on-write, which sees a write through a raw pointer. Some
    kernels clear that mark without writing, and comparing a whole base would cost too much.
    """

    def __init__(
        self, copies: Sequence[Tensor], homes: Sequence[Tensor], cut: bool = False
    ) -> None:
        """If they may be `cut` by model parallelism, a home is that of the local tensor."""
        self._copies, self._homes = copies, homes
        self._locals = list(map(tensors.local, copies)) if cut else copies
        for at in self._moved():
            if copies[at].shape == homes[at].shape:
                copies[at].data = homes[at]
        self.versions = list(map(tensors.version, copies))
        self.aliases: list[tuple[int, Tensor]] = []  # each with the index of its copy
        self._trained = list(compress(count(), map(tensors.requires_grad, copies)))
        self._marked: list[Tensor] = []  # one for each storage
        self._suspects: set[int] = set()
        for home in filterfalse(watching.is_marked, map(homes.__getitem__, self._trained)):
            watching.mark(home)
            self._marked.append(home)
        self.resume()

    def resume(self) -> None:
        """Go on watching after `finish`."""
        _WATCHING.add(self)

    @cached_property
    def indices(self) -> dict[int, int]:
        return {id(copy): at for at, copy in enumerate(self._copies)}

    def check_marks(self) -> None:
        """Note the writes so far. Call it before code that clears marks and writes nothing."""
        if not watching.are_marked(self._marked):
            homes = self._homes
            self._suspects.update(at for at in self._trained if not watching.is_marked(homes[at]))

    def mark_again(self) -> None:
        """Call it after such code."""
        for home in filterfalse(watching.is_marked, self._marked):
            watching.mark(home)

    def _moved(self) -> list[int]:
        """Those that have left their homes, as in a recomputation that assigns to `.data`."""
        at_home = list(map(tensors.shares_storage, self._locals, self._homes))
        return [] if all(at_home) else [at for at, stays in enumerate(at_home) if not stays]

    def finish(self, number: Callable[[int], int] = int) -> tuple[list[int], list[int]]:
        """The indices of those that may have been written to, and numbers that describe the sure
        writes, for the order check. `number` gives that of an index."""
        copies, homes = self._copies, self._homes
        _WATCHING.discard(self)
        self.check_marks()
        maybe, self._suspects = self._suspects, set()
        for home in self._marked:
            watching.unwatch(home)
        surely = set(compress(count(), map(ne, map(tensors.version, copies), self.versions)))
        surely.update(at for at, alias in self.aliases if watching.version(alias))
        self.aliases = []
        for at in self._moved():
            surely.discard(at)
            if (copy := copies[at]).shape != homes[at].shape:
                maybe.discard(at)
                continue
            # cuDNN and bitsandbytes only move or cast a weight, and not on every rank.
            if copy.dtype == homes[at].dtype and watching.differ(copy.data, homes[at]):
                surely.add(at)
            copy.data = homes[at].copy_(copy.data)  # or later all-gathers would not reach it
            maybe.add(at)
        whole = [homes[at] for at in sorted(surely) if copies[at] is self._locals[at]]
        return sorted(maybe | surely), [*map(number, sorted(surely)), *watching.checksums(whole)]


@torch.no_grad()
def merge(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """For each (original, copy), take the elements that differ from a cast of the original."""
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for original, copy in pairs:
        if original.numel():
            batches[original.dtype, copy.dtype, original.device].append((original.data, copy.data))
    for (dtype, cast, device), batch in batches.items():
        originals, values = map(list, zip(*batch, strict=True))
        if dtype != cast:
            old = torch.cat([each.reshape(-1) for each in originals])
            new = torch.cat([each.reshape(-1) for each in values]).to(device)
            merged = torch.where(new == old.to(cast), old, new.to(dtype))
            parts = merged.split([each.numel() for each in originals])
            values = [part.view(each.shape) for part, each in zip(parts, originals, strict=True)]
        tensors.copy_each(originals, values)

"""Keeping what a forward pass writes to the weights that it computes with.

Those are copies: an unsharded parameter, or a cast of a replicated one. Constrained OFT and CPT
project their weights in the forward pass, and cuDNN's RNNs move theirs to a buffer of their own.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors, watching


class Writes:
    """Watches `copies` until `finish`, which must come before their memory, `homes`, is freed.

    Only a trained copy is marked copy-on-write, which sees a write through `.data` too. Some
    kernels clear that mark without writing, and comparing a whole base would cost too much.
    """

    def __init__(self, copies: Sequence[Tensor], homes: Sequence[Tensor]) -> None:
        self._copies, self._homes = copies, homes
        for copy, home in zip(copies, homes, strict=True):
            if not tensors.shares_storage(copy, home) and copy.shape == home.shape:
                copy.data = home  # a recomputation has moved it
        self._versions = list(map(tensors.version, copies))
        self._trained = [at for at, copy in enumerate(copies) if copy.requires_grad]
        for at in self._trained:
            watching.mark(self._homes[at])

    def finish(self) -> tuple[list[int], list[int]]:
        """The indices of those that may have been written to, and numbers that describe the sure
        writes, for the order check."""
        copies, homes = self._copies, self._homes
        maybe = {at for at in self._trained if not watching.is_marked(homes[at])}
        for at in self._trained:
            watching.unwatch(homes[at])
        surely = []
        for at, (copy, home, version) in enumerate(zip(copies, homes, self._versions, strict=True)):
            if tensors.shares_storage(copy, home):
                surely += [at] * (tensors.version(copy) != version)
            elif copy.shape == home.shape:
                copy.data = home.copy_(copy.data)  # or later all-gathers would not reach it
                maybe.add(at)
            else:
                maybe.discard(at)
        trained = [homes[at].reshape(-1) for at in surely if copies[at].requires_grad]
        values = [watching.checksum(torch.cat(trained))] if trained else []
        return sorted(maybe.union(surely)), [*surely, *values]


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

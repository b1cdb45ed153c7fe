"""Count collectives and their bytes, exactly."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_KINDS = ("allgather", "reducescatter", "allreduce", "broadcast", "alltoall", "gather", "scatter")


class count_collectives(TorchDispatchMode):
    """`calls` and `bytes` by kind. A collective's bytes are those of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    @property
    def total(self):
        return sum(self.calls.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "from_local") for kind in types):
            return NotImplemented  # let DTensor turn the call into plain ones first
        result = func(*args, **(kwargs or {}))
        space, _, name = str(func).partition(".")
        kind = next((kind for kind in _KINDS if kind in name.replace("_", "")), None)
        if "c10d" in space and kind:
            found = [t for t in tree_flatten((args, result))[0] if isinstance(t, torch.Tensor)]
            self.calls[kind] += 1
            self.bytes[kind] += max(t.numel() * t.element_size() for t in found)
        return result

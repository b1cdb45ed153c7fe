"""Count collectives and their bytes, exactly."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_KINDS = ("allgather", "reducescatter", "allreduce", "broadcast", "alltoall", "gather", "scatter")


def _bytes(argument):
    found = (t for t in tree_flatten(argument)[0] if isinstance(t, torch.Tensor))
    return sum(t.numel() * t.element_size() for t in found)


class count_collectives(TorchDispatchMode):
    """`calls` and `bytes` by kind. A collective's bytes are those of its largest argument."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()
        self.dtypes = []  # of each, in order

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
            self.calls[kind] += 1
            self.dtypes += [t.dtype for t in tree_flatten(args)[0] if torch.is_tensor(t)][:1]
            self.bytes[kind] += max(map(_bytes, args if space == "c10d" else (*args, result)))
        return result

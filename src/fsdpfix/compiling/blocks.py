"""Compiling the `forward` of each block. Its hooks, and so FSDP's work, stay outside the graph."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..engine.forward_writes import Writes
from . import cache, recomputation
from .cuda_graphs import CudaGraphs
from .function import Compiler


class Blocks:
    """Wraps the `forward` of each block. The blocks of one class share their compiled code.

    `is_active()` says whether the present call should be compiled at all. `writes_near(block)`
    returns the `Writes` that are watching the trainable weights which that block may read.
    """

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        device: torch.device,
        graphs: CudaGraphs,
        is_active: Callable[[], bool],
        writes_near: Callable[[nn.Module], list[Writes]],
    ) -> None:
        self._graphs, self._is_active, self._writes_near = graphs, is_active, writes_near
        # A block that the user has compiled is left alone.
        blocks = [b for b in blocks if modules.IN_COMPILE not in modules.own_children(b)]
        self.all = blocks  # whose `forward` is wrapped below
        self._checkpointed = list(filter(recomputation.is_around_call, blocks))
        for cls in dict.fromkeys(map(type, blocks)):
            same = [block for block in blocks if type(block) is cls]
            name = type(modules.peel(same[0])).__name__.removeprefix("FSDP")
            hook = tensors.eager(partial(self._forward, Compiler(name, device)))
            for block in same:
                methods.wrap(block, "forward", hook)

    def __deepcopy__(self, memo: Any) -> "Blocks":
        return self  # a copied block brings its wrapped `forward` along

    def begin_forward(self) -> None:
        self._graphs.begin_forward()
        for block in self._checkpointed:
            recomputation.postpone(block)

    def _forward(self, code: Compiler, block: nn.Module, method: Any, call: Arguments) -> Any:
        args, kwargs, method = call.args, call.kwargs, recomputation.around_forward(block, method)
        if not self._is_active():
            return method(*args, **kwargs)
        if (kv_cache := cache.among(call)) is not None:
            if torch.is_grad_enabled():
                code.say_why(f"it is given a {type(kv_cache).__name__}; pass use_cache=False")
            return method(*args, **kwargs)
        shapes = _shapes((*args, *kwargs.values()))
        # Compiled kernels clear the weights' copy-on-write marks, although a graph that writes to a
        # weight is never compiled. See Note [How writes are noticed] in compat/watching.py.
        for writes in (watching := self._writes_near(block)):
            writes.check_marks()
        copy_out = self._graphs.copy_out if self._graphs.admits(block, shapes) else None
        output, compiled = code.run(method, args, kwargs, block, shapes, copy_out)
        for writes in watching if compiled else ():
            writes.mark_again()
        return output


def _shapes(value: Any) -> Hashable:
    """The shapes and integers in a call's arguments: all that dynamic shapes would let vary."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, tuple | list):
        return tuple([_shapes(item) for item in value if item is not None])
    return value if type(value) is int else None

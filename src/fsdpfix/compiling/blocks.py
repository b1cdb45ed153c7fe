"""Compiling each block's own `forward`. Its hooks, and so FSDP's work, stay outside the graph."""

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
    """`is_active` tells whether a call should be compiled at all. `writes_near` gives what watches
    a block's trained weights for writes."""

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        device: torch.device,
        graphs: CudaGraphs,
        is_active: Callable[[], bool],
        writes_near: Callable[[nn.Module], list[Writes]],
    ) -> None:
        self._graphs, self._is_active, self._writes_near = graphs, is_active, writes_near
        blocks = [b for b in blocks if modules.IN_COMPILE not in modules.own_children(b)]
        self._checkpointed = list(filter(recomputation.is_around_call, blocks))
        for cls in dict.fromkeys(map(type, blocks)):
            same = [block for block in blocks if type(block) is cls]
            name = type(modules.peel(same[0])).__name__.removeprefix("FSDP")
            hook = tensors.eager(partial(self._forward, Compiler(name, device)))
            for block in same:
                methods.wrap(block, "forward", hook)

    def __deepcopy__(self, memo: Any) -> "Blocks":
        return self

    def begin_forward(self) -> None:
        self._graphs.begin_forward()
        for block in self._checkpointed:
            recomputation.postpone(block)

    def _forward(self, code: Compiler, block: nn.Module, method: Any, call: Arguments) -> Any:
        args, kwargs, method = call.args, call.kwargs, recomputation.around_forward(block, method)
        if not self._is_active():
            return method(*args, **kwargs)
        if (given := cache.among(call)) is not None:
            if torch.is_grad_enabled():
                code.say_why(f"it is given a {type(given).__name__}; pass use_cache=False")
            return method(*args, **kwargs)
        shapes = _shapes((*args, *kwargs.values()))
        # Compiled kernels clear the marks that tell of a write, though a graph writes to no weight.
        for writes in (watching := self._writes_near(block)):
            writes.check_marks()
        copy_out = self._graphs.copy_out if self._graphs.admits(block, shapes) else None
        output, compiled = code.run(method, args, kwargs, block, shapes, copy_out)
        for writes in watching if compiled else ():
            writes.mark_again()
        return output


def _shapes(value: Any) -> Hashable:
    """All in the arguments that dynamic shapes would cover."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, tuple | list):
        return tuple([_shapes(each) for each in value if each is not None])
    return value if type(value) is int else None

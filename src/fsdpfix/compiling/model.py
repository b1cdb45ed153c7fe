"""What `compile=` changes in a model: its blocks, its head, and the calls that reach them."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import modules
from ..engine import methods
from ..engine.arguments import Arguments
from ..engine.forward_writes import Writes
from . import cache, cuda_graphs, dora
from .blocks import Blocks
from .function import Compiler
from .head import Head


class Compiled:
    """Wraps the methods of `model` that `compile=` changes. `blocks` are the names of its blocks,
    and `is_active` and `writes_near` are as for `Blocks`."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Iterable[str],
        device: torch.device,
        wants_graphs: bool,
        is_active: Callable[[], bool],
        writes_near: Callable[[nn.Module], list[Writes]],
    ) -> None:
        blocks = list(blocks)
        self.graphs = cuda_graphs.CudaGraphs(wants_graphs and cuda_graphs.are_available(device))
        self.blocks = Blocks(
            map(model.get_submodule, blocks), device, self.graphs, is_active, writes_near
        )
        dora.make_traceable()
        self.head = Head(model, Compiler("the loss", device), is_active)
        for module in modules.above(model, blocks):
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if "labels" in names:
                methods.wrap(module, "forward", partial(self._note_labels, names.index("labels")))
            if cache.is_optional(names):
                methods.wrap(module, "forward", partial(cache.call_without, is_active, names))

    def __deepcopy__(self, memo: Any) -> "Compiled":
        return self  # a copied layer brings its wrapped methods along

    def _note_labels(self, position: int, module: nn.Module, method: Any, call: Arguments) -> Any:
        """Only a call with labels is likely to need no more of the logits than the loss."""
        with self.head.without_logits(call.get(position, "labels") is not None):
            return call.run(method)

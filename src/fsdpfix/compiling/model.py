"""What `compile=` changes in a model: its blocks, its head, and the calls that reach them."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..engine.forward_writes import Writes
from ..planning import embeddings, tree
from . import cache, cuda_graphs, dora, logits
from .blocks import Blocks
from .function import Compiler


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
        self._is_active, self._has_labels, blocks = is_active, False, list(blocks)
        self.graphs = cuda_graphs.CudaGraphs(wants_graphs and cuda_graphs.are_available(device))
        self.blocks = Blocks(
            map(model.get_submodule, blocks), device, self.graphs, is_active, writes_near
        )
        dora.make_traceable()
        self._loss = Compiler("the loss", device)
        for layer in _output_layers(model):
            methods.wrap(layer, "forward", tensors.eager(self._head))
        for module in modules.above(model, blocks):
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if "labels" in names:
                methods.wrap(module, "forward", partial(self._note_labels, names.index("labels")))
            if cache.is_optional(names):
                methods.wrap(module, "forward", partial(cache.call_without, is_active, names))

    def __deepcopy__(self, memo: Any) -> "Compiled":
        return self  # a copied layer brings its wrapped methods along

    def _note_labels(self, position: int, module: nn.Module, method: Any, call: Arguments) -> Any:
        """Record, for `_head`, whether this call or one around it was given labels."""
        before, self._has_labels = self._has_labels, call.get(position, "labels") is not None
        self._has_labels |= before
        try:
            return call.run(method)
        finally:
            self._has_labels = before

    def _head(self, layer: nn.Linear, method: Any, call: Arguments) -> Any:
        """Return a `Logits` if the model was called with labels, since only such a call is likely
        to need no more than the loss."""
        hidden, weight = call.get(0, "input"), layer.weight
        is_wanted = self._has_labels and self._is_active() and not tensors.in_functorch()
        if not (is_wanted and _is_dense(hidden) and _is_dense(weight)):
            return call.run(method)
        return logits.of_linear(self._loss, hidden, weight, layer.bias)


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain matrix or a batch of them: not quantised, a DTensor or nested."""
    is_special = tensors.is_dtensor(tensor) or subclasses.is_wrapper(tensor) or tensor.is_nested
    return not is_special and tensors.holds_values(tensor) and tensor.ndim > 1


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """The plain linear layers that produce logits: the head, and the last factor of any adapter on
    it, such as `lora_B`."""
    root = tree.build(model)
    layers = []
    for head in embeddings.find_heads(root, embeddings.find_embeddings(root)):
        width = getattr(tree.base_layer(head.core), "out_features", None)
        layers += [
            layer
            for layer in modules.walk(head.module)
            if type(layer).forward is nn.Linear.forward
            and layer.out_features == width
            and "forward" not in vars(layer)
        ]
    return layers

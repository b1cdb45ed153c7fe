"""Making a language model's head return a `Logits`, which computes no more than is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..planning import embeddings, tree
from . import logits
from .function import Compiler


class Head:
    """Wraps the layers of `model` that produce logits. `code` compiles the loss, unless it is None.
    `is_active()` says whether a pass is running."""

    def __init__(
        self, model: nn.Module, code: Compiler | None, is_active: Callable[[], bool]
    ) -> None:
        self._code, self._is_active, self._is_wanted = code, is_active, False
        for layer in _output_layers(model):
            methods.wrap(layer, "forward", tensors.eager(self._forward))

    def __deepcopy__(self, memo: Any) -> "Head":
        return self  # a copied layer brings its wrapped methods along

    @contextmanager
    def without_logits(self, wanted: bool = True) -> Iterator[None]:
        """Inside, the head returns a `Logits` if that is `wanted` here or further out."""
        before, self._is_wanted = self._is_wanted, self._is_wanted or wanted
        try:
            yield
        finally:
            self._is_wanted = before

    def _forward(self, layer: nn.Linear, method: Any, call: Arguments) -> Any:
        hidden, weight = call.get(0, "input"), layer.weight
        is_wanted = self._is_wanted and self._is_active() and not tensors.in_functorch()
        if not (is_wanted and _is_dense(hidden) and _is_dense(weight)):
            return call.run(method)
        return logits.of_linear(self._code, hidden, weight, layer.bias)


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

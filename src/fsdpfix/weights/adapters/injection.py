"""Letting PEFT add an adapter to a model whose weights are already sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from ...compat import modules
from ...distributed.ranks import Ranks
from ...engine import methods
from ...engine.arguments import Arguments
from ...fsdp2 import full_layer
from .. import malloc

_INJECT = "_create_and_replace"  # in which each of PEFT's tuners builds one layer's adapter


def reads_embedding(config: Any) -> bool:
    keys = "is_prompt_learning", "trainable_token_indices"
    return any(getattr(config, key, None) for key in keys)


@contextmanager
def full_layers(
    model: Any, config: Any, ranks: Ranks, wanted: Callable[[Tensor], bool]
) -> Iterator[None]:
    """Inside, PEFT sees the `wanted` shards of each layer of `model` whole while it adapts that."""

    @contextmanager
    def whole(layer: nn.Module) -> Iterator[None]:
        unsharded = full_layer.unsharded(layer, ranks, wanted)
        with unsharded, ranks.raise_on_all_ranks("add the adapter"):
            yield

    def inject(tuner: nn.Module, method: Any, call: Arguments) -> Any:
        malloc.trim()
        with whole(call.get(2, "target")):
            return call.run(method)

    def on_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        # A tuner takes in the model, and injects before its constructor returns.
        if parent not in tuners and methods.wrap(parent, _INJECT, inject):
            tuners.append(parent)

    tuners = [each for each in modules.walk(model) if methods.wrap(each, _INJECT, inject)]
    # Prompt learning and trainable tokens read the embedding, outside any tuner's injection.
    ends = [model.get_input_embeddings()] if reads_embedding(config) else []
    ends += filter(None, [model.get_output_embeddings()] if ends else [])
    try:
        hook = nn.modules.module.register_module_module_registration_hook(on_child)
        with hook, whole(nn.ModuleList(ends)) if ends else nullcontext():
            yield
    finally:
        for tuner in tuners:
            del vars(tuner)[_INJECT]

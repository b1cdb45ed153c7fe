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

_INJECT = "_create_and_replace"  # the method in which each of PEFT's tuners adapts one layer


def reads_embedding(config: Any) -> bool:
    """Whether PEFT reads the embedding's values when it adds an adapter with this config."""
    keys = "is_prompt_learning", "trainable_token_indices"
    return any(getattr(config, key, None) for key in keys)


@contextmanager
def full_layers(
    model: Any, config: Any, ranks: Ranks, wanted: Callable[[Tensor], bool]
) -> Iterator[None]:
    """Inside, each layer's `wanted` shards are all-gathered while PEFT adapts that layer.

    Every rank must enter this, and add the same adapter.
    """

    @contextmanager
    def gathered(layer: nn.Module) -> Iterator[None]:
        unsharded = full_layer.unsharded(layer, ranks, wanted)
        with unsharded, ranks.raise_on_all_ranks("add the adapter"):
            yield

    def inject(tuner: nn.Module, method: Any, call: Arguments) -> Any:
        malloc.trim()
        with gathered(call.get(2, "target")):
            return call.run(method)

    def on_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        # A new tuner adapts the layers inside its constructor. The only chance to wrap its method
        # is just before, when it registers the model as its child.
        if parent not in tuners and methods.wrap(parent, _INJECT, inject):
            tuners.append(parent)

    tuners = [each for each in modules.walk(model) if methods.wrap(each, _INJECT, inject)]
    # Prompt learning and trainable tokens read the embedding, outside any tuner's injection.
    embeddings = [model.get_input_embeddings()] if reads_embedding(config) else []
    embeddings += filter(None, [model.get_output_embeddings()] if embeddings else [])
    try:
        hook = nn.modules.module.register_module_module_registration_hook(on_child)
        with hook, gathered(nn.ModuleList(embeddings)) if embeddings else nullcontext():
            yield
    finally:
        for tuner in tuners:
            del vars(tuner)[_INJECT]

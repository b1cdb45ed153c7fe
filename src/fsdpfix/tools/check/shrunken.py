"""Finding the smallest version of a model that still runs, which `check` trains in its place."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ...errors import FsdpFixError
from ..models import diffusion
from ..models.building import Recipe
from . import diffusion_samples, diffusion_shrinking, samples, shrinking

MOST_PARAMETERS = 200_000_000  # every rank holds the shrunken model a few times over


def smallest(full: Recipe, tp: int = 1, ep: int = 1) -> tuple[Recipe, samples.Batches]:
    """The smallest version of the model that runs, and batches for it."""
    failure: FsdpFixError | None = None
    second_best = None
    maker = diffusion_samples if full.is_diffusers else samples
    for config in _candidates(full, tp, ep):
        recipe = replace(full, config=config, adapter=_for_fewer_layers(full.adapter))
        try:
            with torch.device("meta"):
                empty = recipe.base()
            numel = sum(each.numel() for each in (*empty.parameters(), *empty.buffers()))
            if numel > MOST_PARAMETERS:
                raise failure or FsdpFixError(
                    f"Cannot shrink this model below {numel:,} parameters, and the limit is "
                    f"{MOST_PARAMETERS:,}. Give a smaller config, or call fsdpfix.verify."
                )
            torch.manual_seed(0)
            batches = maker.make_batches(recipe.base().train())
            if not batches.missed:
                return recipe, batches
            second_best = second_best or (recipe, batches)
        except FsdpFixError as error:
            failure = failure or error
    if second_best is None:
        raise failure or FsdpFixError("Cannot shrink this model.")
    return second_best


def _for_fewer_layers(adapter: Any) -> Any:
    """A copy of the adapter's config whose block and token numbers fit a shrunken model."""
    adapter = copy.deepcopy(adapter)
    if getattr(adapter, "layers_to_transform", None) is not None:
        adapter.layers_to_transform = [1]
    if isinstance(getattr(adapter, "trainable_token_indices", None), list):
        adapter.trainable_token_indices = [3, 4, 5]
    if getattr(adapter, "is_prompt_learning", False):  # PEFT fills these in from the model
        vars(adapter).update(dict.fromkeys(["token_dim", "num_layers", "num_attention_heads"]))
    return adapter


def _candidates(full: Recipe, tp: int, ep: int) -> Iterator[Any]:
    if not full.is_diffusers:
        return shrinking.candidates(full.config, tp, ep)
    with torch.device("meta"):
        model: Any = full.base()  # it fills in defaults, and replaces a class that is outdated
    found = diffusion_shrinking.candidates(model.config)
    return (diffusion.Config(type(model), values) for values in found)

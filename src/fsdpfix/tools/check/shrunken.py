"""The small model that stands for a large one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...errors import FsdpFixError
from ..models import diffusion
from ..models.building import Recipe, for_fewer_layers
from . import diffusion_samples, diffusion_shrinking, samples, shrinking

MOST_PARAMETERS = 200_000_000  # every rank holds the shrunken model a few times over


def smallest(full: Recipe, tp: int = 1, ep: int = 1) -> tuple[Recipe, samples.Batches]:
    """The smallest version of the model that runs, and batches for it."""
    failure: FsdpFixError | None = None
    second_best = None
    maker = diffusion_samples if full.is_diffusers else samples
    for config in _candidates(full, tp, ep):
        recipe = replace(full, config=config, adapter=for_fewer_layers(full.adapter))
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


def _candidates(full: Recipe, tp: int, ep: int) -> Iterator[Any]:
    if not full.is_diffusers:
        return shrinking.candidates(full.config, tp, ep)
    with torch.device("meta"):
        model: Any = full.base()  # it fills in defaults, and replaces a class that is outdated
    found = diffusion_shrinking.candidates(model.config)
    return (diffusion.Config(type(model), values) for values in found)


def token_shares(full: Recipe, model: nn.Module) -> dict[nn.Module, float]:
    """The share of the tokens that each layer of a diffusers model sees, as in the shrunken one.

    A modulation sees one vector a sample, and each level of a UNet a quarter of the one above.
    """
    recipe, _ = smallest(replace(full, dtype=torch.float32))
    small = recipe.base()
    rows = diffusion_samples.first_that_runs(small).rows
    shares, most = {}, max(rows.values())

    def visit(module: nn.Module, twin: nn.Module) -> None:
        twins = dict(twin.named_children())
        if not twins:
            shares[module] = rows.get(twin, 0) / most
        for key, child in module.named_children() if twins else ():
            visit(child, twins.get(key, [*twins.values()][-1]))

    visit(model, small)
    return shares

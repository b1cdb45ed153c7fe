"""Keeping LayerDrop on, which transformers' audio models turn off when they see FSDP."""

import warnings

from torch import nn

from ..compat import modules
from ..planning import Plan, towers, tree


def modules_to_unmark(model: nn.Module, plan: Plan) -> list[nn.Module]:
    """The modules that must not look sharded. Call this before wrapping."""
    blocks = {unit.name for unit in plan.units if unit.kind == "block"}
    stacks = {node.parent for node in tree.build(model).walk() if node.name in blocks}
    owners = [s.parent for s in stacks if s and s.parent and isinstance(s.core, tree.LISTS)]
    named = [owner for owner in owners if towers.drops_layers(owner)]
    if named:
        warnings.warn(
            f"The config makes units of the layers of {named[0].name or 'the model'}, which has "
            "LayerDrop on. Ranks that drop different layers will stop or hang. Set layerdrop to 0, "
            "seed all ranks alike, or leave the class out of the config.",
            stacklevel=3,
        )
    return [*modules.around(model, plan.towers), *(owner.core for owner in named)]

"""The attribute from which transformers decides that a module is sharded.

Where it is set, `generate` keeps the ranks in step with one collective for each token, and audio
models turn LayerDrop off.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..compat import modules
from ..errors import warn
from ..planning import Plan, towers, tree

_FLAG = "_is_fsdp_managed_module"


@contextmanager
def cleared(model: nn.Module) -> Iterator[None]:
    """Clear the flag inside the block, so that each rank can `generate` without the others."""
    flagged = [attributes for attributes in map(vars, modules.walk(model)) if attributes.get(_FLAG)]
    for attributes in flagged:
        attributes[_FLAG] = False
    try:
        yield
    finally:
        for attributes in flagged:
            attributes[_FLAG] = True


def remove(unsharded: Iterable[nn.Module]) -> None:
    """Take the flag off these modules for good, except those that have a `generate` method."""
    for module in unsharded:
        if not hasattr(module, "generate"):
            vars(module).pop(_FLAG, None)


def modules_to_unmark(model: nn.Module, plan: Plan) -> list[nn.Module]:
    """The modules that must not look sharded, or transformers would turn their LayerDrop off.

    They are the towers, with what is above and inside them, and the modules with LayerDrop whose
    layers the plan shards anyway. The latter get a warning. Call this before sharding.
    """
    blocks = {unit.name for unit in plan.units if unit.kind == "block"}
    stacks = {node.parent for node in tree.build(model).walk() if node.name in blocks}
    owners = [s.parent for s in stacks if s and s.parent and isinstance(s.core, tree.LISTS)]
    dropping = [owner for owner in owners if towers.drops_layers(owner)]
    if dropping:
        warn(
            f"The config makes units of the layers of {dropping[0].name or 'the model'}, which has "
            "LayerDrop on. Ranks that drop different layers will stop or hang. Set layerdrop to 0, "
            "seed all ranks alike, or leave the class out of the config."
        )
    return [*modules.around(model, plan.towers), *(owner.core for owner in dropping)]

"""The flag from which transformers decides that a module is sharded.

Seeing it, `generate` keeps ranks in step at one collective a token, and audio models turn
LayerDrop off.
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
    """Let ranks go their own ways for the length of the block."""
    flagged = [own for own in map(vars, modules.walk(model)) if own.get(_FLAG)]
    for own in flagged:
        own[_FLAG] = False
    try:
        yield
    finally:
        for own in flagged:
            own[_FLAG] = True


def remove(unsharded: Iterable[nn.Module]) -> None:
    """Take the flag off those of `unsharded` that do not generate."""
    for module in unsharded:
        if not hasattr(module, "generate"):
            vars(module).pop(_FLAG, None)


def modules_to_unmark(model: nn.Module, plan: Plan) -> list[nn.Module]:
    """The modules that must not look sharded. Call this before wrapping."""
    blocks = {unit.name for unit in plan.units if unit.kind == "block"}
    stacks = {node.parent for node in tree.build(model).walk() if node.name in blocks}
    owners = [s.parent for s in stacks if s and s.parent and isinstance(s.core, tree.LISTS)]
    named = [owner for owner in owners if towers.drops_layers(owner)]
    if named:
        warn(
            f"The config makes units of the layers of {named[0].name or 'the model'}, which has "
            "LayerDrop on. Ranks that drop different layers will stop or hang. Set layerdrop to 0, "
            "seed all ranks alike, or leave the class out of the config."
        )
    return [*modules.around(model, plan.towers), *(owner.core for owner in named)]

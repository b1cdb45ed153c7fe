"""Which blocks a backward pass must reach on every rank.

Backward stops at the first adapter that a rank used. Ranks that used different adapters would stop
in different blocks, and those that go on would hang in an all-gather. So every rank goes back to
the first block at which any rank's graph could begin.
"""

from collections.abc import Container, Iterable

from torch import nn

from ..compat import modules
from .plan import Plan


def blocks_that_start_graph(
    params: Iterable[tuple[nn.Parameter, int | None]], adapters: Container[int], has_towers: bool
) -> set[int]:
    """The numbers of the blocks at which some rank's autograd graph may begin.

    `params` is in tree order, each with the number of the block around it, or None. A parameter
    outside the blocks counts for the block after it, which is one past the last if there is none.
    `adapters` has the `id` of each adapter parameter. Those count even while they are frozen, since
    another rank may train them.
    """
    starting: set[int] = set()
    following = count = 0
    trains_outside_blocks = False
    for param, block in params:
        if block is not None:
            following = block + 1
            count = max(count, following)
        if param.requires_grad or id(param) in adapters:
            starting.add(following if block is None else block)
            trains_outside_blocks |= block is None
    # A tower may feed any block, wherever it is in the tree.
    return starting | set(range(count)) if has_towers and trains_outside_blocks else starting


def units_that_start_graph(model: nn.Module, plan: Plan) -> set[str]:
    """`blocks_that_start_graph` by name, for a model that is not yet sharded. It includes the
    embeddings and heads that are trained or have adapters."""
    named = dict(modules.named_parameters(model))
    adapters = {id(named[name]) for name in plan.adapters}
    blocks = [unit.name for unit in plan.units if unit.kind == "block"]
    numbers = {model.get_submodule(name): at for at, name in enumerate(blocks)}
    params = modules.parameters_by_owner(model, numbers)
    starts = blocks_that_start_graph(params, adapters, bool(plan.towers))
    starting = {name for at, name in enumerate(blocks) if at in starts}
    for name in {unit.name for unit in plan.units[1:]} - {*blocks}:
        inside = model.get_submodule(name).parameters()
        if any(param.requires_grad or id(param) in adapters for param in inside):
            starting.add(name)
    return starting

"""Which blocks a backward pass must reach on every rank."""

from collections.abc import Container, Iterable

from torch import nn

from ..compat import modules
from .plan import Plan


def blocks_that_start_graph(
    params: Iterable[tuple[nn.Parameter, int | None]], adapters: Container[int], has_towers: bool
) -> set[int]:
    """The numbers of the blocks at which some rank's autograd graph may begin.

    `params` is in tree order, each with the number of the block around it. `adapters` holds ids:
    an adapter counts while it is frozen, since another rank may train it. The number after the
    last block's stands for what follows them all.
    """
    found: set[int] = set()
    following = count = 0
    outside = False
    for param, block in params:
        if block is not None:
            following = block + 1
            count = max(count, following)
        if param.requires_grad or id(param) in adapters:
            found.add(following if block is None else block)
            outside |= block is None
    # A tower may feed any block, wherever it is in the tree.
    return found | set(range(count)) if has_towers and outside else found


def units_that_start_graph(model: nn.Module, plan: Plan) -> set[str]:
    """The same by name, for a model that is not yet sharded. It includes embeddings and heads."""
    named = dict(modules.named_parameters(model))
    adapters = {id(named[name]) for name in plan.adapters}
    blocks = [unit.name for unit in plan.units if unit.kind == "block"]
    numbers = {model.get_submodule(name): at for at, name in enumerate(blocks)}
    params = modules.parameters_by_owner(model, numbers)
    starts = blocks_that_start_graph(params, adapters, bool(plan.towers))
    found = {name for at, name in enumerate(blocks) if at in starts}
    for name in {unit.name for unit in plan.units[1:]} - {*blocks}:
        inside = model.get_submodule(name).parameters()
        if any(param.requires_grad or id(param) in adapters for param in inside):
            found.add(name)
    return found

"""Fast and exact access to a module tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import is_, methodcaller
from typing import Any

from torch import nn

# The child under which a checkpoint, offload or compile wrapper keeps the user's module.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. A value may be None."""
    return module._parameters


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_children`, but a child held under two names comes twice."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def peel(module: nn.Module) -> nn.Module:
    """The module inside any checkpoint and compile wrappers."""
    for name in _WRAPPED:
        if (inner := module._modules.get(name)) is not None:
            return peel(inner)
    return module


def parameters_by_owner(
    module: nn.Module, owners: Mapping[nn.Module, Any], owner: Any = None
) -> Iterator[tuple[nn.Parameter, Any]]:
    """Each parameter in tree order, with the value in `owners` of its nearest ancestor there."""
    owner = owners.get(module, owner)
    yield from ((param, owner) for param in module._parameters.values() if param is not None)
    for _, child in children(module):
        yield from parameters_by_owner(child, owners, owner)


def watch_tree(model: nn.Module) -> Callable[[], bool]:
    """Return a function, quick enough for every step, that tells if a module or parameter came,
    went or was replaced since now."""
    tables = [table for each in model.modules() for table in (each._modules, each._parameters)]

    def entries() -> list[Any]:
        return list(chain.from_iterable(map(methodcaller("values"), tables)))

    before = entries()
    return lambda: len(now := entries()) != len(before) or not all(map(is_, now, before))


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """With each name's true path: a checkpoint wrapper's own method leaves itself out."""
    return nn.Module.named_parameters(model)


def before_load(module: nn.Module, hook: Callable[[nn.Module, dict[str, Any], str], None]) -> None:
    """Call `hook(module, state_dict, prefix)` whenever a state dict is about to be loaded."""
    module._register_load_state_dict_pre_hook(lambda *args: hook(*args[:3]), with_module=True)


def around(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """The modules called `names`, with all that are above them or inside them."""
    found: list[nn.Module] = []
    for name in names:
        path = name.split(".")
        found += [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        found += model.get_submodule(name).modules()
    return found

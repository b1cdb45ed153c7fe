"""Fast and exact access to a module tree."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

# The child under which each of torch's wrappers keeps the user's module.
IN_FSDP1 = "_fsdp_wrapped_module"
IN_CHECKPOINT = "_checkpoint_wrapped_module"
IN_COMPILE = "_orig_mod"
HOLDER = "fsdpfix_held"  # begins the name of a child that keeps other modules' parameters


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. A value may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers. A value may be None."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. A value may be None."""
    return module._modules


def is_persistent(module: nn.Module, key: str) -> bool:
    return key not in module._non_persistent_buffers_set


def stored_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own buffers that belong in a state dict."""
    for key, buffer in module._buffers.items():
        if buffer is not None and is_persistent(module, key):
            yield key, buffer


def walk(model: nn.Module, skipping: Container[nn.Module] = ()) -> list[nn.Module]:
    """`list(model.modules())`, several times as fast."""
    found: dict[int, nn.Module] = {}
    waiting: list[Any] = [model]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in found and module not in skipping:
            found[id(module)] = module
            waiting += reversed(module._modules.values())
    return list(found.values())


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_children`, but a child held under two names comes twice."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def peel(module: nn.Module) -> nn.Module:
    """The module inside any checkpoint and compile wrappers."""
    for name in IN_CHECKPOINT, IN_COMPILE:
        if (inner := module._modules.get(name)) is not None:
            return peel(inner)
    return module


def plain_name(name: str) -> str:
    """A parameter's name without the steps that wrappers add."""
    *path, last = name.split(".")
    added = IN_FSDP1, IN_CHECKPOINT, IN_COMPILE
    return ".".join([*(step for step in path if step not in added), last])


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
    tables = [table for each in walk(model) for table in (each._modules, each._parameters)]
    empty, views = [t for t in tables if not t], [t.values() for t in tables if t]
    before = list(chain.from_iterable(views))

    def changed() -> bool:
        now = list(chain.from_iterable(views))
        return any(empty) or len(now) != len(before) or not all(map(is_, now, before))

    return changed


def forward_hooks(module: nn.Module) -> set[int]:
    """The ids of its forward hooks and pre-hooks."""
    return {*module._forward_hooks, *module._forward_pre_hooks}


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's live table."""
    return module._forward_pre_hooks


def dtensor_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Those of its forward pre-hooks, and of its forward hooks, that `parallelize_module` added."""

    def theirs(hooks: Mapping[int, Any]) -> list[Any]:
        home = "torch.distributed.tensor"
        return [hook for hook in hooks.values() if getattr(hook, "__module__", "").startswith(home)]

    return theirs(module._forward_pre_hooks), theirs(module._forward_hooks)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """With each name's true path: a checkpoint wrapper's own method leaves itself out."""
    return nn.Module.named_parameters(model)


def before_load(module: nn.Module, hook: Callable[[nn.Module, dict[str, Any], str], None]) -> None:
    """Call `hook(module, state_dict, prefix)` whenever a state dict is about to be loaded."""
    if register := getattr(module, "register_load_state_dict_pre_hook", None):  # from torch 2.5
        register(lambda *args: hook(*args[:3]))
    else:
        module._register_load_state_dict_pre_hook(lambda *args: hook(*args[:3]), with_module=True)


def around(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """The modules called `names`, with all that are above them or inside them."""
    found: list[nn.Module] = []
    for name in names:
        path = name.split(".")
        found += [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        found += model.get_submodule(name).modules()
    return found


def above_and_beside(
    model: nn.Module, names: Iterable[str]
) -> tuple[list[nn.Module], list[nn.Module]]:
    """`model` and the modules above those called `names`; then their children that have weights."""
    found = above(model, names)
    beside = dict.fromkeys(child for module in found for child in _callable_children(module))
    return found, list(beside)


def above(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    paths = [name.split(".") for name in names]
    found = {".".join(path[:depth]) for path in paths for depth in range(len(path))} | {""}
    return list(dict.fromkeys(model.get_submodule(name) for name in sorted(found)))


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        elif next(child.parameters(), None) is not None:
            yield child


def places(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Each parameter, with the live table that holds it and its name there."""
    tables = (module._parameters for module in walk(model))
    return [(table, name, p) for table in tables for name, p in table.items() if p is not None]


@contextmanager
def exposing_only(model: nn.Module, wanted: Callable[[nn.Parameter], bool]) -> Iterator[None]:
    """Hide the other parameters for the length of the block. Their order is kept."""
    hidden = [place for place in places(model) if not wanted(place[2])]
    for table, name, _ in hidden:
        table[name] = None
    try:
        yield
    finally:
        for table, name, param in hidden:
            table[name] = param


def allocate(model: nn.Module, device_of: Callable[[Tensor], torch.device]) -> None:
    """Like `to_empty`, but what is not on meta keeps its values."""
    model._apply(lambda t: torch.empty_like(t, device=device_of(t)) if t.is_meta else t)

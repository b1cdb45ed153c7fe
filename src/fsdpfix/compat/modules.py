"""Reading and changing a module tree through `nn.Module`'s private dicts.

The public iterators are several times as slow, skip None, and hide a second name for one object.
"""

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
HOLDER = "fsdpfix_held"  # name prefix of the children that fsdp1/uncalled.py adds


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict of the module's direct parameters, and not a copy. A value may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dict of the module's direct buffers, and not a copy. A value may be None."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The dict of the module's children, and not a copy. A value may be None."""
    return module._modules


def is_persistent(module: nn.Module, key: str) -> bool:
    return key not in module._non_persistent_buffers_set


def stored_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own buffers that belong in a state dict."""
    for key, buffer in module._buffers.items():
        if buffer is not None and is_persistent(module, key):
            yield key, buffer


def walk(model: nn.Module, skipping: Container[nn.Module] = ()) -> list[nn.Module]:
    """`list(model.modules())`, several times as fast. It does not enter the modules in
    `skipping`."""
    seen: dict[int, nn.Module] = {}
    waiting: list[Any] = [model]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen and module not in skipping:
            seen[id(module)] = module
            waiting += reversed(module._modules.values())
    return list(seen.values())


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
    """Return a function that tells whether a module or parameter has been added, removed or
    replaced since this call. It is quick enough for every step."""
    tables = [table for module in walk(model) for table in (module._modules, module._parameters)]
    empty, views = [t for t in tables if not t], [t.values() for t in tables if t]
    before = list(chain.from_iterable(views))

    def changed() -> bool:
        now = list(chain.from_iterable(views))
        return any(empty) or len(now) != len(before) or not all(map(is_, now, before))

    return changed


def forward_hooks(module: nn.Module) -> set[int]:
    """The ids of its forward hooks and pre-hooks."""
    return {*module._forward_hooks, *module._forward_pre_hooks}


def has_own_call(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`: it has a hook, or a wrapper."""
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(hooks or module._backward_hooks or module._backward_pre_hooks) or (
        "forward" in vars(module)
    )


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The dict of the module's forward pre-hooks, and not a copy."""
    return module._forward_pre_hooks


def dtensor_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """The module's forward pre-hooks and forward hooks that `parallelize_module` added."""

    def theirs(hooks: Mapping[int, Any]) -> list[Any]:
        package = "torch.distributed.tensor"
        return [
            hook for hook in hooks.values() if getattr(hook, "__module__", "").startswith(package)
        ]

    return theirs(module._forward_pre_hooks), theirs(module._forward_hooks)


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """`named_parameters()` with the true path of each. A checkpoint wrapper overrides that method
    to leave itself out of the names."""
    return nn.Module.named_parameters(model)


def before_load(module: nn.Module, hook: Callable[[nn.Module, dict[str, Any], str], None]) -> None:
    """Call `hook(module, state_dict, prefix)` whenever a state dict is about to be loaded."""
    if register := getattr(module, "register_load_state_dict_pre_hook", None):  # from torch 2.5
        register(lambda *args: hook(*args[:3]))
    else:
        module._register_load_state_dict_pre_hook(lambda *args: hook(*args[:3]), with_module=True)


def around(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """The modules called `names`, with their ancestors and descendants."""
    result: list[nn.Module] = []
    for name in names:
        path = name.split(".")
        result += [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        result += model.get_submodule(name).modules()
    return result


def above_and_beside(
    model: nn.Module, names: Iterable[str]
) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that `above` returns, and those of their children that have parameters. A
    `ModuleList` or `ModuleDict` cannot be called, so its children count in its place."""
    ancestors = above(model, names)
    beside = dict.fromkeys(child for module in ancestors for child in _callable_children(module))
    return ancestors, list(beside)


def above(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """`model`, and the ancestors of the modules called `names`."""
    paths = [name.split(".") for name in names]
    ancestors = {".".join(path[:depth]) for path in paths for depth in range(len(path))} | {""}
    return list(dict.fromkeys(model.get_submodule(name) for name in sorted(ancestors)))


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        elif next(child.parameters(), None) is not None:
            yield child


def places(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """`(dict, name, parameter)` for each place in `model` where a parameter is registered."""
    tables = (module._parameters for module in walk(model))
    return [(table, name, p) for table in tables for name, p in table.items() if p is not None]


@contextmanager
def exposing_only(model: nn.Module, wanted: Callable[[nn.Parameter], bool]) -> Iterator[None]:
    """Hide all but the `wanted` parameters inside the block. Their order is kept."""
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

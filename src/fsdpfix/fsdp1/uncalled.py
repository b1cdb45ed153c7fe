"""Units that the model never calls, for the auto-wrap policies.

FSDP1 unshards a unit when it is called. But LoRA on an embedding keeps its weights in a
`ParameterDict`, and a trainable bias sits in the same module as its frozen weight. Such a unit is
attached to a caller: a module whose forward pass is made to run inside the unit's, where the
weights are unsharded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..compat import fsdp1, modules, wrappers

Place = tuple[nn.Module, str]  # a module, and the name of one of its parameters


class _Function(nn.Module):
    """Takes the place of a wrapper's module for one call, so that the wrapper runs `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def unshard_during(caller: nn.Module, parent: nn.Module, name: str) -> None:
    """Have the child `name` of `parent` unsharded while `caller` runs."""
    attached = functools.partial(_run_inside, caller.forward, parent, name)
    vars(caller)["forward"] = functools.update_wrapper(attached, caller.forward, updated=())


def _run_inside(forward: Any, parent: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    unit = dict(modules.children(parent)).get(name)
    if unit is None:  # its adapter was deleted
        return forward(*args, **kwargs)
    inner = wrappers.layers(unit)[-1]

    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(inner, _Holder):
            inner.set_on_modules()
        with wrappers.child_replaced(parent, name, inner):
            return forward(*args, **kwargs)

    if not fsdp1.is_unit(unit):
        return run(*args, **kwargs)
    with wrappers.holding(unit, _Function(run)):
        return unit(*args, **kwargs)


class _Holder(nn.Module):
    """Holds parameters that were taken from other modules, so that FSDP1 can wrap them apart.

    Those modules get them back as plain attributes, and state dicts keep the old keys.
    """

    def __init__(self, caller: nn.Module, name: str, places: Sequence[Place]) -> None:
        super().__init__()
        self.name = name
        self.keys: dict[Place, str] = {}  # the parameter's name here, for each place that had it
        taken: dict[int, str] = {}  # the same by `id`, so that a shared parameter is held once
        held: dict[nn.Module, list[str]] = {}
        for module, attribute in dict.fromkeys(places):
            param = modules.own_parameters(module).pop(attribute)
            is_free = attribute not in modules.own_parameters(self)
            key = attribute if is_free else f"{attribute}{len(taken)}"
            self.keys[module, attribute] = key = taken.setdefault(id(param), key)
            self.register_parameter(key, param)
            held.setdefault(module, []).append(attribute)
        self.old_keys = {  # the same by the old key in the state dict of `caller`
            f"{path}.{attribute}".lstrip("."): self.keys[module, attribute]
            for path, module in caller.named_modules(remove_duplicate=False)
            for attribute in held.get(module, ())
        }
        self.set_on_modules()

    def set_on_modules(self) -> None:
        for (module, attribute), key in self.keys.items():
            vars(module)[attribute] = getattr(self, key)

    def after_save(self, state: dict[str, Any], prefix: str) -> None:
        keys = {key: f"{prefix}{self.name}.{key}" for key in self.keys.values()}
        values = {key: state.pop(path) for key, path in keys.items() if path in state}
        for old, key in self.old_keys.items():
            if key in values:
                state[prefix + fsdp1.clean(old)] = values[key]

    def before_load(self, caller: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for old, key in self.old_keys.items():
            if (path := prefix + fsdp1.clean(old)) in state:
                state[f"{prefix}{self.name}.{key}"] = state.pop(path)


def move_out(caller: nn.Module, places: Sequence[Place]) -> nn.Module:
    """Move the parameters in `places` to a new child of `caller`, attach that, and return it."""
    count = sum(isinstance(child, _Holder) for child in caller.children())
    holder = _Holder(caller, f"{modules.HOLDER}{count}", places)
    caller.add_module(holder.name, holder)
    fsdp1.after_state_dict(caller, holder.after_save)
    modules.before_load(caller, holder.before_load)
    unshard_during(caller, caller, holder.name)
    return holder

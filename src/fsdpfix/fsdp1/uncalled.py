"""Units that nobody calls.

FSDP1 gathers a unit when it is called. But LoRA on an embedding keeps its weights in a
`ParameterDict`, and a trainable bias sits in the same module as its frozen weight. Such a unit is
lent to a host: the host's forward pass runs inside the unit's, so the weights are there throughout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..compat import fsdp1, modules, wrappers

Place = tuple[nn.Module, str]


class _Function(nn.Module):
    """Takes the place of a wrapper's module for one call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def unshard_during(host: nn.Module, parent: nn.Module, name: str) -> None:
    """Have the child `name` of `parent` gathered while `host` runs."""
    attached = functools.partial(_run_inside, host.forward, parent, name)
    vars(host)["forward"] = functools.update_wrapper(attached, host.forward, updated=())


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
    """Keeps parameters for the modules that use them. State dicts show them in their old places."""

    def __init__(self, host: nn.Module, name: str, slots: Sequence[Place]) -> None:
        super().__init__()
        self.name = name
        self.keys: dict[Place, str] = {}
        taken: dict[int, str] = {}
        for module, attribute in dict.fromkeys(slots):
            param = modules.own_parameters(module).pop(attribute)
            key = attribute if attribute not in self.keys.values() else f"{attribute}{len(taken)}"
            self.keys[module, attribute] = key = taken.setdefault(id(param), key)
            self.register_parameter(key, param)
        self.old_keys = {
            f"{path}.{attribute}".lstrip("."): key
            for path, each in host.named_modules(remove_duplicate=False)
            for (module, attribute), key in self.keys.items()
            if module is each
        }
        self.set_on_modules()

    def set_on_modules(self) -> None:
        for (module, attribute), key in self.keys.items():
            vars(module)[attribute] = getattr(self, key)

    def saved(self, state: dict[str, Any], prefix: str) -> None:
        keys = {key: f"{prefix}{self.name}.{key}" for key in self.keys.values()}
        values = {key: state.pop(full) for key, full in keys.items() if full in state}
        for old, key in self.old_keys.items():
            if key in values:
                state[prefix + fsdp1.clean(old)] = values[key]

    def loading(self, host: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for old, key in self.old_keys.items():
            if (full := prefix + fsdp1.clean(old)) in state:
                state[f"{prefix}{self.name}.{key}"] = state.pop(full)


def move_out(host: nn.Module, slots: Sequence[Place]) -> nn.Module:
    """Move the parameters in `slots` to a new child of `host`, lend that, and return it."""
    count = sum(isinstance(child, _Holder) for child in host.children())
    holder = _Holder(host, f"fsdpfix_held{count}", slots)
    host.add_module(holder.name, holder)
    fsdp1.after_state_dict(host, holder.saved)
    modules.before_load(host, holder.loading)
    unshard_during(host, host, holder.name)
    return holder

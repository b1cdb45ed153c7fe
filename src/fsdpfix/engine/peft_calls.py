"""Refusing those of PEFT's methods that need full adapters outside a forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ..compat import modules
from ..errors import FsdpFixError
from ..planning import tree
from . import methods
from .arguments import Arguments

IsSharded = Callable[[nn.Module], bool]

# What each method does, for the error message.
_PURPOSES = {
    "update_and_allocate": "ranks and prunes full adapters",  # AdaLoRA, AdaMSS
    "_get_kasa_loss": "computes a penalty from full adapters",
    "get_variational_loss": "computes a penalty from full adapters",  # MonteCLoRA's samplers
}


def refuse_on_shards(model: nn.Module, is_sharded: IsSharded, remedy: str) -> None:
    """Make each such method raise, with `remedy`, if it is called while `is_sharded(module)`. Call
    this again after adding modules."""
    for module in filter(tree.holds_adapters, modules.walk(model)):
        configs = vars(module).get("peft_config", {}).values()
        has_kasa = any(getattr(config, "kasa_config", None) for config in configs)
        for name in _PURPOSES:
            if has_kasa or "kasa" not in name:
                check = partial(_check, name, is_sharded, remedy)
                methods.wrap_once(module, name, check, "refuses")


def _check(
    name: str, is_sharded: IsSharded, remedy: str, module: Any, method: Any, call: Arguments
) -> Any:
    if is_sharded(module):
        raise FsdpFixError(f"PEFT's {name}() {_PURPOSES[name]}, and these are sharded. {remedy}")
    return call.run(method)

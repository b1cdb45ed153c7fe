"""PEFT's methods that compute with whole adapters outside a forward pass."""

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

_PURPOSES = {
    "update_and_allocate": "ranks and prunes whole adapters",  # AdaLoRA, AdaMSS
    "_get_kasa_loss": "computes a penalty from whole adapters",
    "get_variational_loss": "computes a penalty from whole adapters",  # MonteCLoRA's samplers
}


def refuse_on_shards(model: nn.Module, is_sharded: IsSharded, remedy: str) -> None:
    """Calling it again takes in new modules."""
    for module in filter(tree.holds_adapters, modules.walk(model)):
        configs = vars(module).get("peft_config", {}).values()
        has_kasa = any(getattr(config, "kasa_config", None) for config in configs)
        for name in _PURPOSES:
            if has_kasa or "kasa" not in name:
                methods.wrap_once(
                    module, name, partial(_check, name, is_sharded, remedy), "refuses"
                )


def _check(
    name: str, is_sharded: IsSharded, remedy: str, module: Any, method: Any, call: Arguments
) -> Any:
    if is_sharded(module):
        raise FsdpFixError(f"PEFT's {name}() {_PURPOSES[name]}, and these are sharded. {remedy}")
    return call.run(method)

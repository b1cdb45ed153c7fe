"""Parameters that a plain optimizer would mishandle. One hook before each step looks for them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import tensors
from ..errors import FsdpFixError

_REPLICATED = "_fsdpfix_replicated"  # an attribute, since a weak reference would break `.to()`
_COPIES = WeakIdKeyDictionary()


def note_replicated(param: Tensor) -> None:
    """`foreach` kernels, an optimizer's default on a GPU, refuse plain tensors among DTensors."""
    vars(param)[_REPLICATED] = True
    _install()


def note_copy(param: Tensor) -> None:
    """`gathered` shows `param` in the place of a shard, so it never has the real gradient."""
    _COPIES[param] = True
    _install()


def forget_copy(param: Tensor) -> None:
    _COPIES.pop(param, None)


def refuse_copies(params: Iterable[Tensor], user: str) -> None:
    if _COPIES and any(param in _COPIES for param in params):
        raise FsdpFixError(
            f"{user} was given the whole weights that gathered() shows, which have no gradients. "
            "Build the optimizer, clip and step outside that block."
        )


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
    for group in optimizer.param_groups:
        refuse_copies(group["params"], "The optimizer")
        params = group["params"] if group.get("foreach", False) is not False else []
        live = [param for param in params if param.grad is not None]
        if any(_REPLICATED in vars(p) for p in live) and any(map(tensors.is_dtensor, live)):
            group["foreach"] = False

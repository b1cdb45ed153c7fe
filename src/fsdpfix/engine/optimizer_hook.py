"""A hook before an optimizer's step, which finishes its gradients or refuses it.

Keep `HOOK` for each sharded model, and for each unsharded parameter that `gathered` gives out. An
optimizer that holds none of fsdpfix's tensors is left alone.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import tensors
from ..errors import FsdpFixError
from . import optimizer_views, replaced, start_values
from .process import Patch


class Trained(Protocol):
    """A sharded model."""

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        """If some of `params` are its own, reduce what has accumulated without sync."""

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        """Refuse an optimizer that would be wrong on those of `params` that are its shards, or
        else prepare for its step."""

    def mean_loss(self, loss: Any, params: Sequence[Tensor]) -> Any:
        """The mean of `loss` over the ranks, if some of `params` are its own."""


def _install() -> Callable[[], bool]:
    eager = tensors.eager(_before_step)
    handle: Any = register_optimizer_step_pre_hook(
        lambda optimizer, args, kwargs: eager(optimizer, args, kwargs, tensors.is_compiling())
    )

    def remove() -> bool:
        # The garbage collector may call this while torch is looping over other libraries' hooks.
        if alone := len(handle.hooks_dict_ref()) <= 1:
            handle.remove()
        return alone

    return remove


HOOK = Patch(_install)


def refuse_unsharded(params: Iterable[Tensor], user: str) -> None:
    if any(map(HOOK.is_kept_for, params)):
        raise FsdpFixError(
            f"{user} was given the unsharded parameters of gathered(), which have no gradients. "
            "Build the optimizer, clip and step outside that block."
        )


def _models() -> list[Trained]:
    return [owner for owner in HOOK.owners() if not isinstance(owner, Tensor)]


def finish_reductions(params: Sequence[Tensor]) -> None:
    for model in _models():
        model.finish_reductions(params)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any, compiled: bool) -> Any:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    refuse_unsharded(params, "The optimizer")
    replaced.refuse_stale(params, "The optimizer")
    start_values.note_step(params)
    for model in _models():
        model.check_optimizer(optimizer, params)
    if callable(closure := kwargs.get("closure")):
        kwargs = kwargs | {"closure": _finishing(closure, optimizer, params)}
    elif len(args) > 1 and callable(args[1]):
        args = (optimizer, _finishing(args[1], optimizer, params), *args[2:])
    else:
        finish_reductions(params)
    if (stand_in := optimizer_views.stand_in(optimizer, params, compiled)) is not optimizer:
        args = (stand_in, *args[1:])
    return args, kwargs


def _finishing(closure: Callable[[], Any], optimizer: Any, params: list[Tensor]) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        finish_reductions(params)
        # It decides by the loss how far to go, and ranks must decide alike.
        for model in _models() if isinstance(optimizer, torch.optim.LBFGS) else ():
            loss = model.mean_loss(loss, params)
        return loss

    return run

"""The global hook that runs before each `optimizer.step()`.

It refuses an optimizer that would be silently wrong, reduces the gradients that have accumulated
without sync, and has the step run on a stand-in where DTensors would break it or slow it down. An
optimizer that holds none of fsdpfix's tensors is left alone.

`HOOK` has two kinds of owner. Each sharded model is one, and is asked as a `Trained`. Each
unsharded parameter that `gathered` gives out is one too, which is how it is recognised and refused.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partialmethod
from itertools import filterfalse
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import tensors
from ..errors import FsdpFixError
from . import replaced, start_values
from .process import Patch

_IS_STAND_IN = "fsdpfix_is_stand_in"


class Trained(Protocol):
    """A sharded model. It is shown every optimizer's `params`, which may be another model's."""

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        """If it owns any of `params`, reduce the gradients that have accumulated without sync."""

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        """Refuse an optimizer that would be wrong on this model's shards among `params`. Otherwise
        prepare for its step."""

    def mean_over_ranks(self, value: Any, params: Sequence[Tensor]) -> Any:
        """The mean of `value` over the ranks, or `value` if the model owns none of `params`."""


def _install() -> Callable[[], bool]:
    eager = tensors.eager(_before_step)
    handle: Any = register_optimizer_step_pre_hook(
        lambda optimizer, args, kwargs: eager(optimizer, args, kwargs, tensors.is_compiling())
    )

    def remove() -> bool:
        # The garbage collector may call this while torch is looping over the global hooks. Removing
        # ours would break that loop, so it stays if another library has a hook too.
        if alone := len(handle.hooks_dict_ref()) <= 1:
            handle.remove()
        return alone

    return remove


HOOK = Patch(_install)


def refuse_unsharded(params: Iterable[Tensor], user: str) -> None:
    """Raise if any of `params` came from `gathered`. `user` names who was given them."""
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


def mean_over_ranks(value: Any, params: Sequence[Tensor]) -> Any:
    """The mean over the ranks that train `params`. It is `value` itself if no model owns any."""
    for model in _models():
        value = model.mean_over_ranks(value, params)
    return value


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any, compiled: bool) -> Any:
    """Return the `(args, kwargs)` that the step is to run with. `args[0]` is its `self`."""
    if hasattr(type(optimizer), _IS_STAND_IN):  # its step calls that of a base class
        return None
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
    if (stand_in := _stand_in(optimizer, params, compiled)) is not optimizer:
        args = (stand_in, *args[1:])
    return args, kwargs


def _finishing(closure: Callable[[], Any], optimizer: Any, params: list[Tensor]) -> Any:
    """Wrap the step's closure. It runs the backward pass, so the reductions must follow it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        finish_reductions(params)
        # LBFGS chooses its steps by the loss, and all ranks must choose the same.
        return mean_over_ranks(loss, params) if isinstance(optimizer, torch.optim.LBFGS) else loss

    return run


def _stand_in(optimizer: Any, params: Sequence[Tensor], compiled: bool) -> Any:
    """The object that the step runs on: the optimizer, or a subclass that shares its `__dict__`.

    A stand-in is needed in two cases:

    - `foreach` and fused kernels refuse a group that mixes shards with plain tensors, such as
      replicated parameters. The stand-in shows the step such a group as two.
    - torch's Adam and AdamW are given the shards' local tensors. DTensor would reach the same
      kernels, but its first step takes time that is quadratic in the number of tensors, and later
      steps take half as long again.
    """
    cls: Any = type(optimizer)
    is_adam = cls in (torch.optim.Adam, torch.optim.AdamW)
    is_adam = is_adam and any(map(tensors.is_our_shard, params)) and not compiled
    if not (is_adam or any(map(_is_mixed, optimizer.param_groups))):
        return optimizer
    stand_in = object.__new__(_subclass(cls, is_adam))
    stand_in.__dict__ = vars(optimizer)
    return stand_in


@lru_cache(maxsize=16)
def _subclass(cls: Any, is_adam: bool) -> Any:
    groups = property(lambda self: list(_unmixed_groups(cls, vars(self)["param_groups"])))
    methods = {"_init_group": partialmethod(_init_group_on_locals, cls)} if is_adam else {}
    return type(cls.__name__, (cls,), {"param_groups": groups, _IS_STAND_IN: True, **methods})


def _is_mixed(group: Any) -> bool:
    """Whether the group may give shards and plain tensors to one `foreach` or fused kernel."""
    if group.get("foreach", False) is False and not group.get("fused"):
        return False
    if len(set(map(type, group["params"]))) < 2:
        return False
    params = [param for param in group["params"] if param.requires_grad or param.grad is not None]
    return any(map(tensors.is_our_shard, params)) and not all(map(tensors.is_dtensor, params))


def _unmixed_groups(cls: Any, groups: Sequence[Any]) -> Iterator[Any]:
    for group in groups:
        if not _is_mixed(group):
            yield group
        elif cls.step.__module__.startswith("torch.optim"):
            yield _GroupView({"params": [*filter(tensors.is_dtensor, group["params"])]}, group)
            yield _GroupView({"params": [*filterfalse(tensors.is_dtensor, group["params"])]}, group)
        else:  # another library's may keep a count or a norm for each group, so do not split it
            yield _GroupView({"foreach": False}, group)


class _GroupView(ChainMap[str, Any]):
    """A parameter group with some entries overridden for reading. Writes reach the real group."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value


def _init_group_on_locals(optimizer: Any, cls: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Adam's `_init_group` fills the lists that its kernels take. Put local tensors in them."""
    result = cls._init_group(optimizer, group, *args, **kwargs)
    # The lists of parameters, gradients and moments. The last has the step counts, which are plain.
    lists = [arg for arg in args[:-1] if isinstance(arg, list) and arg]
    if not (kwargs or group["differentiable"]) and _are_laid_out_alike(lists):
        for batch in lists:
            batch[:] = map(attrgetter("_local_tensor"), batch)
    return result


def _are_laid_out_alike(lists: list[list[Any]]) -> bool:
    """Whether all are DTensors, with the same mesh and placements at each position of the lists."""
    layout_of = attrgetter("_spec.mesh", "_spec.placements")
    try:
        layouts = [list(map(layout_of, batch)) for batch in lists]
    except AttributeError:  # a plain tensor
        return False
    return all(layout == layouts[0] for layout in layouts)

"""A hook before an optimizer's step, for two kinds of parameter that it would mishandle.

Keep `HOOK` for each unsharded parameter that `gathered` gives out, and for each model that trains
replicated parameters. An optimizer that holds none of fsdpfix's tensors is left alone.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import tensors
from ..errors import FsdpFixError
from .process import Patch


def _install() -> Callable[[], bool]:
    handle: Any = register_optimizer_step_pre_hook(_before_step)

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


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """`foreach` and fused kernels refuse plain tensors among DTensors.

    So the step runs on a stand-in that sees other groups, and shares all else with the optimizer.
    """
    for group in optimizer.param_groups:
        refuse_unsharded(group["params"], "The optimizer")
    if not any(map(_is_mixed, optimizer.param_groups)):
        return None
    cls = type(optimizer)
    groups = property(lambda _: list(_unmixed_groups(optimizer)))
    subclass: Any = type(cls.__name__, (cls,), {"param_groups": groups})
    stand_in = object.__new__(subclass)
    stand_in.__dict__ = vars(optimizer)
    return (stand_in, *args[1:]), kwargs


def _is_mixed(group: Any) -> bool:
    params = (
        group["params"] if group.get("foreach", False) is not False or group.get("fused") else ()
    )
    return any(map(tensors.is_our_shard, params)) and not all(map(tensors.is_dtensor, params))


def _unmixed_groups(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        if not _is_mixed(group):
            yield group
        elif type(optimizer).step.__module__.startswith("torch.optim"):
            yield _GroupView({"params": [*filter(tensors.is_dtensor, group["params"])]}, group)
            yield _GroupView({"params": [*filterfalse(tensors.is_dtensor, group["params"])]}, group)
        else:  # it may keep a count or a norm for each group, so the group stays in one piece
            yield _GroupView({"foreach": False}, group)


class _GroupView(ChainMap[str, Any]):
    """A group, read with some entries replaced. Writes reach the group."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value

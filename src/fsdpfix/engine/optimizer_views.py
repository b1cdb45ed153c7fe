"""A stand-in on which an optimizer's step runs. It shares all its state with the optimizer.

`foreach` and fused kernels refuse plain tensors among DTensors, so it sees such a group as two.
And torch's Adam gets the local tensors. DTensor would reach the same kernels, but its first step
takes time that is quadratic in the number of tensors, and later ones half as long again.
"""

import functools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from ..compat import dtensor, tensors


def stand_in(optimizer: Any, params: Sequence[Tensor], compiled: bool) -> Any:
    """The optimizer itself, if it needs none."""
    cls: Any = type(optimizer)
    is_adam = cls in (torch.optim.Adam, torch.optim.AdamW)
    is_adam = is_adam and any(map(tensors.is_our_shard, params)) and not compiled
    if not (is_adam or any(map(_is_mixed, optimizer.param_groups))):
        return optimizer
    found = object.__new__(_subclass(cls, is_adam))
    found.__dict__ = vars(optimizer)
    return found


@functools.lru_cache(maxsize=16)
def _subclass(cls: Any, is_adam: bool) -> Any:
    groups = property(lambda self: list(_unmixed_groups(cls, vars(self)["param_groups"])))
    methods = dtensor.adam_on_locals(cls) if is_adam else {}
    return type(cls.__name__, (cls,), {"param_groups": groups, **methods})


def _is_mixed(group: Any) -> bool:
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
        else:  # it may keep a count or a norm for each group, so the group stays in one piece
            yield _GroupView({"foreach": False}, group)


class _GroupView(ChainMap[str, Any]):
    """A group, read with some entries replaced. Writes reach the group."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value

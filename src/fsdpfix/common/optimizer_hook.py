"""A hook before an optimizer's step, for two kinds of parameter that it would mishandle.

Keep `HOOK` for each unsharded parameter that `gathered` gives out, and for each model that trains
replicated parameters. An optimizer that holds none of fsdpfix's tensors is left alone.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import tensors
from ..errors import FsdpFixError
from .process import Patch

HOOK = Patch(lambda: register_optimizer_step_pre_hook(_before_step).remove)


def refuse_unsharded(params: Iterable[Tensor], user: str) -> None:
    if any(map(HOOK.is_kept_for, params)):
        raise FsdpFixError(
            f"{user} was given the unsharded parameters of gathered(), which have no gradients. "
            "Build the optimizer, clip and step outside that block."
        )


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """`foreach` and fused kernels refuse plain tensors among DTensors.

    So the step runs on a stand-in that has each kind in a group of its own, and shares all else.
    """
    groups = []
    for group in optimizer.param_groups:
        refuse_unsharded(group["params"], "The optimizer")
        groups += _by_kind(group)
    if len(groups) == len(optimizer.param_groups):
        return None
    cls = type(optimizer)
    split: Any = type(cls.__name__, (cls,), {"param_groups": property(lambda _: groups)})
    stand_in = object.__new__(split)
    stand_in.__dict__ = vars(optimizer)
    return (stand_in, *args[1:]), kwargs


def _by_kind(group: dict[str, Any]) -> list[dict[str, Any]]:
    batched = group.get("foreach", False) is not False or group.get("fused")
    if not batched or not any(map(tensors.is_our_shard, group["params"])):
        return [group]
    plain = [param for param in group["params"] if not tensors.is_dtensor(param)]
    sharded = [param for param in group["params"] if tensors.is_dtensor(param)]
    return [_Subgroup(group, sharded), _Subgroup(group, plain)] if plain else [group]


class _Subgroup(dict[str, Any]):
    """Some optimizers keep counters in a group. Both halves count alike, and the group follows."""

    def __init__(self, group: dict[str, Any], params: list[Tensor]) -> None:
        super().__init__(group, params=params)
        self._group = group

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._group[key] = value

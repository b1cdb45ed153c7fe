"""An optimizer's state by parameter name, in a form that does not depend on the sharding."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...compat import purge_fsdp, tensors
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard
from ...errors import REPLICATE, FsdpFixError, listed
from ..shards import pickling
from ..shards.transfer import CPU
from ..shards.view import View


@dataclass(frozen=True)
class State:
    """One rank's state. Under FSDP1 a rank has no state for a parameter that it holds none of."""

    kind: str  # the name of the optimizer's class
    groups: list[dict[str, Any]]  # `param_groups`, with parameter names in "params"
    replicated: dict[str, dict[str, Any]]  # by parameter: state that is not sharded, such as `step`
    sharded: dict[
        tuple[str, str], LocalShard
    ]  # by parameter and key: state that is sharded like it
    by_name: dict[str, Any] = field(default_factory=dict)  # state under strings, as in LoRA-FA
    rank_local: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter name

    @property
    def stepped(self) -> set[str]:
        return {*self.replicated, *(name for name, _ in self.sharded)}


def unwrap_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside accelerate's, Lightning's or Fabric's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise FsdpFixError(
            f"optimizer is a {type(optimizer).__name__}. Pass a torch optimizer, or None."
        )
    if hasattr(optimizer, "consolidate_state_dict"):
        raise FsdpFixError(
            f"{type(optimizer).__name__} shards its own state. Use its state_dict()."
        )
    return optimizer


def _shards_by_group(optimizer: Any, names: dict[LocalShard, str]) -> list[list[list[LocalShard]]]:
    """The parameters in each tensor of each group. One of FSDP1's flat parameters holds several."""
    by_owner: dict[int, list[LocalShard]] = defaultdict(list)
    for shard in names:
        by_owner[id(shard.owner)].append(shard)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) not in by_owner:
                raise FsdpFixError(
                    f"The optimizer has a parameter of shape {tuple(param.shape)} that the model "
                    "does not. Build the optimizer after sharding, from the model that you pass."
                )
    return [[by_owner[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def read_groups(optimizer: Any, names: dict[LocalShard, str]) -> list[dict[str, Any]]:
    """`optimizer.param_groups`, with parameter names in "params"."""
    owned = _shards_by_group(optimizer, names)
    return [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [names[shard] for each in shards for shard in each]}
        for group, shards in zip(optimizer.param_groups, owned, strict=True)
    ]


def read(optimizer: Any, names: dict[LocalShard, str]) -> State:
    """This rank's state. It runs no collective, and does not copy the state that is sharded."""
    optimizer = unwrap_optimizer(optimizer)
    state = State(type(optimizer).__name__, read_groups(optimizer, names), {}, {})
    for owned in _shards_by_group(optimizer, names):
        for shard in (shard for each in owned for shard in each):
            if shard.is_rank_local:
                if entry := optimizer.state.get(shard.owner):
                    state.rank_local[names[shard]] = _copied_to(entry, CPU)
                continue
            for key, value in optimizer.state.get(shard.owner, {}).items():
                if (local := _local_slice(value, shard, f"{key} of {names[shard]}")) is not None:
                    state.sharded[names[shard], key] = dataclasses.replace(shard, local=local)
                else:
                    value = value.cpu() if isinstance(value, Tensor) else _copied_to(value, CPU)
                    state.replicated.setdefault(names[shard], {})[key] = value
    for name, entry in optimizer.state.items():
        if isinstance(name, str):
            state.by_name[name] = _copied_to(entry, CPU)
    return state


def completed(state: State, view: View, ranks: Ranks) -> State:
    """`state` with the same keys on every rank, as a save needs. Every rank must call this.

    Sharded state that only other ranks have is filled in with zeros here.
    """
    flat = {n: s for s, n in view.names().items() if s.group and not tensors.is_dtensor(s.owner)}
    # Under FSDP1, a rank that holds none of a parameter never steps it, so a `step` that it was
    # loaded with is stale. Take such state from the first rank that holds some of the parameter.
    held = {n: each for n, each in state.replicated.items() if n in flat and flat[n].local.numel()}
    reports = ranks.gather(({key: s.local.dtype for key, s in state.sharded.items()}, held))
    replicated = {name: each for name, each in state.replicated.items() if name not in flat}
    replicated |= {name: each for _, found in reversed(reports) for name, each in found.items()}
    names, sharded = ranks.gather(list(replicated) if ranks.is_first else None)[0], {}
    for key, dtype in sorted({k: v for found, _ in reports for k, v in found.items()}.items()):
        shard = view.shards[key[0]]
        sharded[key] = state.sharded.get(key) or dataclasses.replace(
            shard, local=torch.zeros_like(shard.local, dtype=dtype)
        )
    replicated = {name: replicated.get(name, {}) for name in names}
    return dataclasses.replace(state, replicated=replicated, sharded=sharded)


def _copied_to(value: Any, device: torch.device) -> Any:
    """A deep copy of `value` with its tensors on `device`. Scalar tensors are left as they are."""
    rest, inside = pickling.split(value)
    if any(map(tensors.is_dtensor, inside)):
        raise FsdpFixError(
            f"The optimizer keeps shards in a container, or under keys that are not parameters. "
            f"{REPLICATE}"
        )
    return pickling.join(
        rest, [each.to(device, copy=True) if each.ndim else each for each in inside]
    )


def _local_slice(value: Any, shard: LocalShard, label: str) -> Tensor | None:
    """The slice of `value` that goes with `shard`; None if it is not shaped like the parameter."""
    if not isinstance(value, Tensor) or (value.ndim == 0 and not tensors.is_dtensor(value)):
        return None
    local = tensors.local(value).detach()
    local = local[shard.span] if shard.span and local.ndim == 1 else local
    plain = type(local) is Tensor and local.is_floating_point() == shard.local.is_floating_point()
    flat = shard.span is not None or shard.group is not None  # unless it is a DTensor
    fits = value.shape == shard.shape or (flat and not tensors.is_dtensor(value))
    if plain and fits and local.numel() == shard.local.numel():
        return local.reshape(shard.local.shape)
    if shard.group is None and not tensors.is_dtensor(value):
        return None
    raise FsdpFixError(
        f"The optimizer's {label} is factored or quantised, so it cannot be divided among other "
        "ranks. Pass optimizer=None, and save optimizer.state_dict() on each rank."
    )


def require_match(
    optimizer: Any, names: dict[LocalShard, str], kind: str | None, saved: list[Any]
) -> None:
    """Refuse an optimizer that is not of the class `kind`, with the `saved` parameter groups."""
    optimizer = unwrap_optimizer(optimizer)
    if (given := type(optimizer).__name__) != kind:
        raise FsdpFixError(
            f"It holds the state of {kind or 'no optimizer'}, not of {given}. "
            "Pass optimizer=None to load the weights alone."
        )
    groups = read_groups(optimizer, names)
    remedy = "Build the optimizer as it was, or pass optimizer=None to load the weights alone."
    if len(saved) != len(groups):
        raise FsdpFixError(
            f"It has {len(saved)} parameter groups, and the optimizer has {len(groups)}. {remedy}"
        )
    # The saved groups are the first rank's, whose rank-local parameters may have other names.
    trained = {name for s, name in names.items() if s.owner.requires_grad and not s.is_rank_local}
    for index, (before, ours) in enumerate(zip(saved, groups, strict=True)):
        if differing := (set(before["params"]) ^ set(ours["params"])) & trained:
            raise FsdpFixError(
                f"The optimizer's group {index} differs from the saved one in {listed(differing)}. "
                f"{remedy}"
            )


def ready_to_load(optimizer: Any, view: View) -> torch.optim.Optimizer:
    """The torch optimizer inside any wrapper, once its parameters are sharded as it expects."""
    if view.is_fsdp1:
        purge_fsdp(view.model)  # a flat parameter must have the size of its shard
    return unwrap_optimizer(optimizer)


def state_dict(optimizer: Any, names: dict[LocalShard, str], saved: State) -> dict[str, Any]:
    """The `saved` state in the form that `optimizer.load_state_dict` takes."""
    sharded: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (name, key), shard in saved.sharded.items():
        sharded[name][key] = shard.local
    trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    state: dict[Any, Any] = _copied_to(saved.by_name, next(trained, torch.empty(0)).device)
    groups, index = [], 0
    for options, owned in zip(saved.groups, _shards_by_group(optimizer, names), strict=True):
        groups.append(options | {"params": list(range(index, index + len(owned)))})
        for shards in owned:
            entry: dict[str, Any] = {}
            for shard in shards:
                for key, value in saved.replicated.get(names[shard], {}).items():
                    if shard.group is not None and isinstance(value, Tensor) and value.ndim:
                        raise FsdpFixError(
                            f"The saved {key} of {names[shard]} cannot be sharded. Pass "
                            "optimizer=None to load the weights alone."
                        )
                    entry[key] = value.clone() if isinstance(value, Tensor) else value
                for key, local in sharded[names[shard]].items():
                    _set_state(entry, key, local, shard)
            state |= {index: entry} if entry else {}
            index += 1
    return {"state": state, "param_groups": groups}


def _set_state(entry: dict[str, Any], key: str, local: Tensor, shard: LocalShard) -> None:
    """Put `local` into a parameter's state as `key`, laid out like the optimizer's parameter."""
    if tensors.is_dtensor(shard.owner):
        entry[key] = shard.as_dtensor(local)
    elif shard.span is None:
        entry[key] = local if shard.group else local.reshape(shard.owner.shape)
    else:
        if key not in entry:
            entry[key] = local.new_zeros(shard.owner.shape)
        entry[key][shard.span] = local

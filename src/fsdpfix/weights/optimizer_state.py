"""An optimizer's state by parameter name, in a form that does not depend on the sharding."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors
from ..errors import FsdpFixError, listed
from .access.local_shards import LocalShard


@dataclass(frozen=True)
class State:
    """One rank's share. Under FSDP1 a rank has no state for a parameter that it holds none of."""

    groups: list[dict[str, Any]]  # the settings, with names in "params"
    values: dict[str, dict[str, Any]]  # by parameter: what is the same on every rank
    pieces: dict[tuple[str, str], LocalShard]  # by parameter and key: what is shaped like it


def core(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside accelerate's wrapper."""
    while isinstance(vars(optimizer).get("optimizer"), torch.optim.Optimizer):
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


def members(optimizer: Any, names: dict[LocalShard, str]) -> list[list[list[LocalShard]]]:
    """For each group, for each of its tensors, the parameters in it: FSDP1's hold several."""
    held: dict[int, list[LocalShard]] = defaultdict(list)
    for part in names:
        held[id(part.owner)].append(part)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) not in held:
                raise FsdpFixError(
                    f"The optimizer has a parameter of shape {tuple(param.shape)} that the model "
                    "does not. Build the optimizer after sharding, from the model that you pass."
                )
    return [[held[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def read(optimizer: Any, names: dict[LocalShard, str]) -> State:
    state = State([], {}, {})
    for group, held in zip(optimizer.param_groups, members(optimizer, names), strict=True):
        parts = [part for each in held for part in each]
        options = {key: value for key, value in group.items() if key != "param_names"}
        state.groups.append(options | {"params": [names[part] for part in parts]})
        for part in parts:
            for key, value in optimizer.state.get(part.owner, {}).items():
                if (local := _local(value, part, f"{key} of {names[part]}")) is not None:
                    state.pieces[names[part], key] = dataclasses.replace(part, local=local)
                else:
                    value = value.cpu() if isinstance(value, Tensor) else value
                    state.values.setdefault(names[part], {})[key] = value
    return state


def _local(value: Any, part: LocalShard, label: str) -> Tensor | None:
    """The piece of `value` that goes with `part`; None if it is not shaped like the parameter."""
    if not isinstance(value, Tensor) or (value.ndim == 0 and not tensors.is_dtensor(value)):
        return None
    local = tensors.local(value).detach()
    local = local[part.span] if part.span and local.ndim == 1 else local
    plain = type(local) is Tensor and local.is_floating_point() == part.local.is_floating_point()
    fits = value.shape == part.shape or not tensors.is_dtensor(value)
    if plain and fits and local.numel() == part.local.numel():
        return local.reshape(part.local.shape)
    if part.group is None and not tensors.is_dtensor(value):
        return None
    raise FsdpFixError(
        f"The optimizer's {label} is factored or quantised, so it cannot be divided among other "
        "ranks. Pass optimizer=None, and save optimizer.state_dict() on each rank."
    )


def match_groups(saved: list[dict[str, Any]], now: State, trained: set[str]) -> None:
    if len(saved) != len(now.groups):
        raise FsdpFixError(
            f"It has {len(saved)} parameter groups, and the optimizer has {len(now.groups)}. "
            "Build the optimizer as it was, or pass optimizer=None to load the weights alone."
        )
    for index, (before, ours) in enumerate(zip(saved, now.groups, strict=True)):
        if odd := (set(before["params"]) ^ set(ours["params"])) & trained:
            raise FsdpFixError(
                f"The optimizer's group {index} differs from the saved one in {listed(odd)}. "
                "Build the optimizer as it was, or pass optimizer=None to load the weights alone."
            )


def state_dict(optimizer: Any, names: dict[LocalShard, str], saved: State) -> dict[str, Any]:
    """What `optimizer.load_state_dict` takes."""
    pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for (name, key), piece in saved.pieces.items():
        pieces[name][key] = piece.local
    state: dict[int, dict[str, Any]] = {}
    groups, index = [], 0
    for options, held in zip(saved.groups, members(optimizer, names), strict=True):
        groups.append(options | {"params": list(range(index, index + len(held)))})
        for parts in held:
            entry: dict[str, Any] = {}
            for part in parts:
                for key, value in saved.values.get(names[part], {}).items():
                    if part.group is not None and isinstance(value, Tensor) and value.ndim:
                        raise FsdpFixError(
                            f"The saved {key} of {names[part]} cannot be sharded. Pass "
                            "optimizer=None to load the weights alone."
                        )
                    entry[key] = value.clone() if isinstance(value, Tensor) else value
                for key, local in pieces[names[part]].items():
                    _place(entry, key, local, part)
            state |= {index: entry} if entry else {}
            index += 1
    return {"state": state, "param_groups": groups}


def _place(entry: dict[str, Any], key: str, local: Tensor, part: LocalShard) -> None:
    if tensors.is_dtensor(part.owner):
        entry[key] = part.as_dtensor(local)
    elif part.span is None:
        entry[key] = local if part.group else local.reshape(part.owner.shape)
    else:
        if key not in entry:
            entry[key] = local.new_zeros(part.owner.shape)
        entry[key][part.span] = local

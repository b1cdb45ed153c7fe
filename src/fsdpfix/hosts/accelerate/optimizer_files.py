"""The optimizer's file in an accelerate or Trainer checkpoint: a state dict keyed by parameter
name."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...compat import modules, purge_fsdp, tensors
from ...distributed.optimizers import Kind
from ...errors import FsdpFixError, listed
from ...weights.checkpoint import optimizer_state
from ...weights.checkpoint.optimizer_state import State
from ...weights.formats import folders
from ...weights.shards import pickling
from ...weights.shards.view import View
from . import accelerate_folder
from .accelerate_folder import Place, Stored


def save(view: View, optimizer: Any, place: Place) -> None:
    """Save the full state or, if it cannot be resharded, one file for each rank."""
    ranks = view.ranks()
    try:
        state = optimizer_state.read(optimizer, view.names())
    except FsdpFixError:  # the state is factored or quantised, so each rank saves its own as is
        state = None
    by_rank = ranks.maximum([state is None or bool(state.rank_local)])[0]
    if state is None or by_rank:
        rank_state = {"layout": view.layout(), "optimizer": optimizer.state_dict()}
        return accelerate_folder.write_by_rank(place, rank_state, ranks)
    state = optimizer_state.completed(state, view, ranks)
    tree = {"state": state.replicated | state.by_name, "param_groups": state.groups}
    shards = {("state", *key): shard for key, shard in state.sharded.items()}
    accelerate_folder.write(place, tree, shards, ranks)


def load(view: View, optimizer: Any, place: Place) -> None:
    """Load what `save` or the host wrote. Unlike the host's loader, this also fills an optimizer
    that has no state yet."""
    ranks, action = view.ranks(), f"resume from {place.path}"
    optimizer = optimizer_state.unwrap_optimizer(optimizer)
    if view.is_fsdp1:
        purge_fsdp(view.model)  # a flat parameter must have the size of its shard
    file = accelerate_folder.rank_file(place, ranks)
    if ranks.maximum([any(map(Path.exists, file.parent.glob("*.pt")))])[0]:
        with ranks.raise_on_all_ranks(action):
            state_dict = _read_rank_file(view, file)
    else:
        stored = accelerate_folder.read(place, ranks)
        with tensors.outside_inference_mode():
            state = _read(stored, view, optimizer, action)
            with ranks.raise_on_all_ranks(action):
                state_dict = optimizer_state.state_dict(optimizer, view.names(), state)
    with ranks.raise_on_all_ranks(action):
        optimizer.load_state_dict(state_dict)


def _read_rank_file(view: View, file: Path) -> dict[str, Any]:
    """This rank's state dict from a per-rank save, which needs the same sharding as that save."""
    saved = {}
    if file.exists():
        with folders.reading(file):
            saved = torch.load(file, "cpu", weights_only=True)
    if not view.has_layout(saved.get("layout")):
        raise FsdpFixError(
            "The optimizer's state is factored or quantised, or belongs to ignored_params, so it "
            "cannot be divided among other ranks. Resume with the ranks and the sharding of the "
            "save."
        )
    return saved["optimizer"]


def _read(stored: Stored, view: View, optimizer: Any, action: str) -> State:
    """The saved state, with this rank's slice of each tensor that has its parameter's shape."""
    names = view.names()

    def canonical(name: Any) -> Any:
        """A tied parameter may have been saved under any of its names."""
        shard = view.shards.get(modules.plain_name(str(name)))
        return name if shard is None else names[shard]

    with view.ranks().raise_on_all_ranks(action):
        saved = [
            g | {"params": [*map(canonical, g.get("params", ()))]}
            for g in stored.tree["param_groups"]
        ]
        groups = _matching_groups(optimizer_state.read_groups(optimizer, names), saved, view)
        _refuse_state_of_flat_shards(
            stored.tree.get("state", {}), optimizer, lambda n: view.shards.get(canonical(n))
        )
    wanted, others = {}, dict[str, dict[str, Any]]()
    for name, entry in stored.tree.get("state", {}).items():
        shard = view.shards.get(name := canonical(name))
        for key, value in entry.items():
            large = isinstance(value, Tensor) and value.is_meta
            if (
                large
                and shard is not None
                and shard.group is not None
                and value.shape == shard.shape
            ):
                wanted[name, key] = value, shard
            else:
                others.setdefault(name, {})[key] = value
    sharded = dict(zip(wanted, stored.fetch(list(wanted.values())), strict=True))
    rest, inside = pickling.split(others)
    others = pickling.join(rest, stored.full(inside))
    by_name = {name: others.pop(name) for name in list(others) if name not in view.shards}
    return State(type(optimizer).__name__, groups, others, sharded, by_name)


def _refuse_state_of_flat_shards(state: dict[str, Any], optimizer: Any, shard_of: Any) -> None:
    """Refuse Adafactor's or 8-bit state that unpatched FSDP1 saved.

    There the optimizer stepped each rank's flat shard, and rank 0's statistics of its shard were
    saved as if they described the full weight.
    """
    for name, entry in state.items() if Kind.of(optimizer).known_objection(flat=False) else ():
        shape = getattr(shard_of(name), "shape", None)
        nested = (each for each in entry.values() if isinstance(each, dict))  # bitsandbytes'
        moment = next((each["state1"] for each in (entry, *nested) if "state1" in each), None)
        unfactored = "RMS" in entry and "exp_avg_sq" in entry
        if shape and ((unfactored and len(shape) > 1) or getattr(moment, "shape", shape) != shape):
            raise FsdpFixError(
                f"The saved {type(optimizer).__name__} stepped FSDP1's flat shards, so its "
                "state does not fit the full adapters. Remove the checkpoint's optimizer files "
                "to go on."
            )


def _matching_groups(ours: list[Any], saved: list[Any], view: View) -> list[Any]:
    """The optimizer's parameter groups, each with the settings that its parameters were saved with,
    as torch's loader does it."""
    had = {name: group for group in saved for name in group["params"]}
    new = [name for group in ours for name in group["params"] if name not in had]
    if new := [name for name in new if view.shards[name].owner.requires_grad]:
        raise FsdpFixError(
            f"The saved optimizer lacks {listed(new)}. Build the optimizer as it was."
        )
    by_position = saved if len(saved) == len(ours) else ours
    return [
        group | next((had[name] for name in group["params"] if name in had), default)
        for group, default in zip(ours, by_position, strict=True)
    ]

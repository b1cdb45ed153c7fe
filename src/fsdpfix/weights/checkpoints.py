"""`save_checkpoint` and `load_checkpoint`: what training changes, on any number of ranks."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import purge_fsdp, tensors
from ..distributed.consistency import agreed
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError, listed
from . import adapters, fingerprint, optimizer_state
from .access.clone import UnshardedClone
from .access.local_shards import LocalShard
from .access.view import View
from .formats import checkpoint_folder, folders
from .formats.checkpoint_folder import Saved

_LARGEST_BUFFER = 2**20  # elements; running statistics are small, and masks and tables are not


def save_checkpoint(
    model: nn.Module, optimizer: Any, path: folders.StrPath, *, extra: Any = None
) -> None:
    """Save the trainable weights, the adapters, and the optimizer's and random generators' state.

    Every rank must call this, and all must see the folder. The frozen base is left out.

    Args:
        model: any module, sharded or wrapped in any way.
        optimizer: a torch optimizer, or None.
        path: a folder. A previous checkpoint there is replaced, and other files are left alone.
        extra: what `load_checkpoint` will return, such as the step and a scheduler's state dict.
            Rank 0's counts.
    """
    view = View(model)
    ranks, names = view.ranks(), view.names()

    def prepare() -> tuple[Path, optimizer_state.State, list[LocalShard]]:
        if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
            raise FsdpFixError("The 2-D mesh covers only some ranks. Use save_adapter.")
        state = _optimizer_state(optimizer, names)
        kept = _changing(view)
        view.require_values(kept)
        return folders.as_path(path), state, kept

    folder, state, kept = agreed(
        ranks, "save the checkpoint", prepare, lambda found: [names[p] for p in found[2]]
    )
    mine = {entry: piece.local.dtype for entry, piece in state.pieces.items()}
    reports = ranks.gather((mine, state.values, _random_state(ranks)))
    dtypes = {entry: dtype for found, _, _ in reports for entry, dtype in found.items()}
    values = {name: each for _, found, _ in reversed(reports) for name, each in found.items()}
    # What the optimizer has stepped was trained, even if it is frozen now.
    trained = sorted({*(names[part] for part in kept), *values, *(name for name, _ in dtypes)})
    entries = {(name, ""): view.parts[name] for name in trained}
    for entry, dtype in sorted(dtypes.items()):
        part = view.parts[entry[0]]
        entries[entry] = state.pieces.get(entry) or dataclasses.replace(
            part, local=torch.zeros_like(part.local, dtype=dtype)
        )
    notes = {
        "base": fingerprint.name_of(view),
        "sample": fingerprint.sample(view, view.holders(), set(entries.values())),
        "settings": {key: fingerprint.settings(config) for key, config in _configs(view).items()},
        "optimizer": optimizer and type(optimizer_state.core(optimizer)).__name__,
        "groups": state.groups,
        "values": values,
        "buffers": {k: v.cpu() for k, v in view.buffers().items() if v.numel() <= _LARGEST_BUFFER},
        "random": [random for _, _, random in reports],
        "extra": extra,
    }
    checkpoint_folder.write(entries, notes, folder, ranks)


def _optimizer_state(optimizer: Any, names: dict[LocalShard, str]) -> optimizer_state.State:
    if optimizer is None:
        return optimizer_state.State([], {}, {})
    return optimizer_state.read(optimizer_state.core(optimizer), names)


def _changing(view: View) -> list[LocalShard]:
    """An adapter counts even while it is frozen, as it may have been trained before."""
    adapted = set(UnshardedClone(view, view.root).adapter_parts())
    return [part for part in view.names() if part.owner.requires_grad or part in adapted]


def _configs(view: View) -> dict[str, Any]:
    owners = adapters.owners(view).items()
    return {at + name: config for at, o in owners for name, config in o.peft_config.items()}


def _random_state(ranks: Ranks) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if ranks.device.type != "cpu" or (torch.cuda.is_available() and torch.cuda.is_initialized()):
        kind = "cuda" if ranks.device.type == "cpu" else ranks.device.type
        state[kind] = getattr(torch, kind).get_rng_state()
    return state


def load_checkpoint(
    model: nn.Module, optimizer: Any, path: folders.StrPath, *, check_base: bool = True
) -> Any:
    """Resume from `save_checkpoint`, on any number of ranks. Every rank must call this.

    The format holds pickles, which can run code: load only a folder that you trust.

    Args:
        model: the same base with the same adapters, sharded or wrapped in any way.
        optimizer: built as it was for the save, or None to load the weights alone.
        path: the folder that was given to `save_checkpoint`.
        check_base: refuse a checkpoint that was trained on another base model.

    Returns:
        The `extra` that was saved.

    Raises:
        FsdpFixError: on every rank, with the model and the optimizer unchanged.
    """
    view, action = View(model), f"load the checkpoint from {path}"
    ranks, names = view.ranks(), view.names()

    def inspect() -> Saved:
        view.require_writable()
        saved = checkpoint_folder.open_newest(folders.as_path(path))
        _check_weights(view, saved)
        if optimizer is not None:
            _check_optimizer(optimizer, names, saved.notes)
        return saved

    saved = agreed(ranks, "load the checkpoint", inspect, lambda found: [found.folder.name])
    notes = saved.notes
    with ranks.raise_on_all_ranks(action):
        if check_base and (
            odd := fingerprint.differing_weight(view, view.holders(), notes["sample"])
        ):
            raise fingerprint.refuse_base(f"{odd} has other values here", notes["base"])
    with ranks.raise_on_all_ranks(action), tensors.lasting_tensors():
        wanted = [entry for entry in saved.entries if optimizer is not None or not entry[1]]
        pieces = checkpoint_folder.read(saved, {entry: view.parts[entry[0]] for entry in wanted})
        weights = {name: pieces.pop((name, key)).local for name, key in wanted if not key}
        if optimizer is not None:
            if view.flat:
                purge_fsdp(model)  # a flat parameter must have the size of its shard
            state = optimizer_state.State(notes["groups"], notes["values"], pieces)
            state_dict = optimizer_state.state_dict(optimizer_state.core(optimizer), names, state)
    with ranks.raise_on_all_ranks(action):
        if optimizer is not None:
            optimizer_state.core(optimizer).load_state_dict(state_dict)
    values = [(view.parts[name].local, value) for name, value in weights.items()]
    for name, buffer in view.buffers().items():
        if name in notes["buffers"] and notes["buffers"][name].shape == buffer.shape:
            values.append((buffer, notes["buffers"][name]))
    view.write(values)
    if optimizer is not None and len(notes["random"]) == ranks.size:
        _restore_random(notes["random"], ranks)
    return notes["extra"]


def _check_weights(view: View, saved: Saved) -> None:
    for name, config in _configs(view).items():
        fingerprint.require_settings(saved.notes["settings"].get(name, {}), config, name)
    names, remedy = view.names(), "Build the model and its adapters as they were for the save."
    shapes = {name: shape for (name, key), (shape, _) in saved.entries.items() if not key}
    if extra := shapes.keys() - view.parts.keys():
        raise FsdpFixError(f"It has {listed(extra)}, for which the model has no place. {remedy}")
    if missing := {names[part] for part in _changing(view)} - shapes.keys():
        raise FsdpFixError(f"It lacks {listed(missing)}. {remedy}")
    for name, shape in shapes.items():
        if shape != view.parts[name].shape:
            raise FsdpFixError(
                f"{name} has the shape {tuple(shape)}, where the model has "
                f"{tuple(view.parts[name].shape)}. {remedy}"
            )
    view.require_values(view.parts[name] for name in shapes)


def _check_optimizer(optimizer: Any, names: dict[LocalShard, str], notes: dict[str, Any]) -> None:
    if (kind := type(optimizer_state.core(optimizer)).__name__) != notes["optimizer"]:
        raise FsdpFixError(
            f"It holds the state of {notes['optimizer'] or 'no optimizer'}, not of {kind}. "
            "Pass optimizer=None to load the weights alone."
        )
    trained = {name for part, name in names.items() if part.owner.requires_grad}
    optimizer_state.match_groups(notes["groups"], _optimizer_state(optimizer, names), trained)


def _restore_random(states: list[dict[str, Tensor]], ranks: Ranks) -> None:
    position = 0
    for group in ranks.groups:
        position = position * group.size() + group.rank()
    torch.set_rng_state(states[position]["cpu"])
    for kind, state in states[position].items():
        if kind != "cpu" and getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(state)

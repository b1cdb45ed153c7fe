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
from ..errors import FsdpFixError
from . import fingerprint, method_state, optimizer_state
from .access.clone import UnshardedClone
from .access.view import View
from .formats import checkpoint_folder, folders
from .formats.checkpoint_folder import SavedCheckpoint
from .optimizer_state import State

_LARGEST_BUFFER = 2**20  # elements; running statistics are small, and masks and caches are not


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

    def prepare() -> tuple[Path, State, list[str]]:
        if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
            raise FsdpFixError("The 2-D mesh covers only some ranks. Use save_adapter.")
        state, required = optimizer_state.read(optimizer, names), _required(view)
        view.require_values(view.parts[name] for name in required)
        return folders.as_path(path), state, required

    folder, state, required = agreed(ranks, "save the checkpoint", prepare, lambda found: found[2])
    mine = {entry: shard.local.dtype for entry, shard in state.sharded.items()}
    # Only under FSDP1 does a rank have state that the first has not. Elsewhere it may be large.
    whole = state.replicated if view.is_fsdp1 else {name: {} for name in state.replicated}
    reports = ranks.gather((mine, whole, _random_state(ranks)))
    dtypes = {entry: dtype for found, _, _ in reports for entry, dtype in found.items()}
    replicated = {name: each for _, found, _ in reversed(reports) for name, each in found.items()}
    replicated |= {} if view.is_fsdp1 else state.replicated
    # What the optimizer has stepped was trained, even if it is frozen now.
    trained = sorted({*required, *replicated, *(name for name, _ in dtypes)})
    entries = {(name, ""): view.parts[name] for name in trained}
    for entry, dtype in sorted(dtypes.items()):
        shard = view.parts[entry[0]]
        entries[entry] = state.sharded.get(entry) or dataclasses.replace(
            shard, local=torch.zeros_like(shard.local, dtype=dtype)
        )
    notes = {
        "base": fingerprint.base_name(view),
        "sample": fingerprint.compute(view, skip=set(entries.values())),
        "settings": {key: fingerprint.settings(each) for key, each in view.peft_configs().items()},
        "optimizer": state.kind,
        "groups": state.groups,
        "values": replicated,
        "by_name": state.by_name,
        "methods": method_state.read(view),
        "buffers": {k: v.cpu() for k, v in view.buffers().items() if v.numel() <= _LARGEST_BUFFER},
        "random": [random for _, _, random in reports],
        "extra": extra,
    }
    checkpoint_folder.write(entries, notes, folder, ranks)


def _required(view: View) -> list[str]:
    """The parameters to save. An adapter counts while frozen too, as it may have been trained."""
    adapted = set(UnshardedClone(view, view.root).adapter_shards())
    return [name for s, name in view.names().items() if s.owner.requires_grad or s in adapted]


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

    def open_and_check() -> SavedCheckpoint:
        view.require_writable()
        saved = checkpoint_folder.open_newest(folders.as_path(path))
        for name, config in view.peft_configs().items():
            fingerprint.require_same_settings(saved.notes["settings"].get(name, {}), config, name)
        shapes = {name: shape for (name, key), (shape, _) in saved.entries.items() if not key}
        remedy = "Build the model and its adapters as they were for the save."
        fingerprint.require_same_shapes(shapes, _required(view), view.parts, remedy)
        view.require_values(view.parts[name] for name in shapes)
        if optimizer is not None:
            kind, groups = saved.notes["optimizer"], saved.notes["groups"]
            optimizer_state.require_match(optimizer, names, kind, groups)
        return saved

    saved = agreed(ranks, "load the checkpoint", open_and_check, lambda found: [found.folder.name])
    notes = saved.notes
    with ranks.raise_on_all_ranks(action):
        if check_base:
            fingerprint.require_same_base(view, notes["sample"], notes["base"])
    with ranks.raise_on_all_ranks(action), tensors.lasting_tensors():
        wanted = [entry for entry in saved.entries if optimizer is not None or not entry[1]]
        shards = checkpoint_folder.read(saved, {entry: view.parts[entry[0]] for entry in wanted})
        values = [(view.parts[n].local, shards.pop((n, key)).local) for n, key in wanted if not key]
        if optimizer is not None:
            if view.is_fsdp1:
                purge_fsdp(model)  # a flat parameter must have the size of its shard
            optimizer = optimizer_state.unwrap_optimizer(optimizer)
            by_name = notes.get("by_name", {})  # an older save has none
            state = State(notes["optimizer"], notes["groups"], notes["values"], shards, by_name)
            state_dict = optimizer_state.state_dict(optimizer, names, state)
    with ranks.raise_on_all_ranks(action):
        if optimizer is not None:
            optimizer.load_state_dict(state_dict)
    for name, buffer in view.buffers().items():
        if name in notes["buffers"] and notes["buffers"][name].shape == buffer.shape:
            values.append((buffer, notes["buffers"][name]))
    view.write(values)
    if "methods" in notes and values:
        method_state.restore(view, notes["methods"], values[0][0].device)
    if optimizer is not None and len(notes["random"]) == ranks.size:
        _restore_random(notes["random"], ranks)
    return notes["extra"]


def _restore_random(states: list[dict[str, Tensor]], ranks: Ranks) -> None:
    position = 0
    for group in ranks.groups:
        position = position * group.size() + group.rank()
    torch.set_rng_state(states[position]["cpu"])
    for kind, state in states[position].items():
        if kind != "cpu" and getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(state)

"""`save_checkpoint` and `load_checkpoint`: what training changes, on any number of ranks."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ...compat import modules, purge_fsdp, tensors
from ...distributed import barriers
from ...distributed.consistency import agreed
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError, listed, warn
from .. import fingerprint, trained
from ..adapters import outside_tree, settings
from ..formats import folders
from ..shards.view import View
from . import (
    method_state,
    module_state,
    optimizer_state,
    quantized_fingerprint,
    random_state,
    rank_local_state,
    rank_state,
    storage,
)
from .optimizer_state import State
from .storage import SavedCheckpoint

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
_log = logging.getLogger("fsdpfix")


def save_checkpoint(
    model: Models, optimizer: Any, path: folders.StrPath, *, extra: Any = None
) -> None:
    """Save all that training has changed: weights, buffers, optimizers and random generators.

    Every rank must call this, and all must see the folder. The frozen base is left out.

    Args:
        model: any module, sharded or wrapped in any way; or a list or a dict of them.
        optimizer: a torch optimizer, a list or a dict of them, or None.
        path: a folder. A previous checkpoint there is replaced, and other files are left alone.
        extra: what `load_checkpoint` will return, such as the step and a scheduler's state dict.
            Rank 0's counts, except on a rank whose own holds other tensors. It may hold shards.
    """
    view, optimizers, action = _view(model), _labelled(optimizer), "save the checkpoint"
    ranks, names = view.ranks(), view.names()
    barriers.wait_for_all(ranks, "save_checkpoint()")

    def prepare() -> tuple[Path, list[State], list[str]]:
        if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
            raise FsdpFixError("The 2-D mesh covers only some ranks. Use save_adapter.")
        states = [optimizer_state.read(each, names) for each in optimizers.values()]
        trained.require_unmerged(view)
        required = trained.required(view) + trained.of_frozen_models(
            view, _labelled(model).values()
        )
        view.require_values(view.shards[name] for name in required)
        outside_tree.require_none_trainable(view)
        return folders.as_path(path), states, required

    labels = [f"the optimizer {label!r}" for label in optimizers]
    folder, states, required = agreed(
        ranks, action, prepare, lambda found: [*_shared(view, found[2]), *labels]
    )
    ignored = rank_local_state.parts(view, required, dict(zip(optimizers, states, strict=True)))
    states = [optimizer_state.completed(state, view, ranks) for state in states]
    # What an optimizer has stepped was trained, even if it is frozen now.
    stepped = [name for state in states for name in state.stepped]
    if frozen := set(trained.changed(view, ranks)).difference(required, stepped):
        _log.info("The checkpoint includes %s: frozen, but changed.", listed(frozen))
    weights = sorted({*_shared(view, required), *stepped, *frozen})
    shards = {f"model/{name}": view.shards[name] for name in weights}
    skip = set(shards.values())
    for at, state in enumerate(states):
        shards |= {f"{_prefix(at)}{name}/{key}": s for (name, key), s in state.sharded.items()}
    own = rank_state.collect(view, ranks, extra, ignored, action)
    notes = {
        "base": fingerprint.base_name(view),
        "sample": fingerprint.compute(view, skip),
        "sums": fingerprint.sums(view, skip),
        "quantized": quantized_fingerprint.compute(view),
        "settings": {key: settings.of(each) for key, each in view.peft_configs().items()},
        "optimizers": {
            label: {
                "optimizer": s.kind,
                "groups": s.groups,
                "values": s.replicated,
                "by_name": s.by_name,
            }
            for label, s in zip(optimizers, states, strict=True)
        },
        "in_tree": outside_tree.in_tree(view),
        "methods": method_state.read(view),
        "random": ranks.gather(random_state.read(ranks.device)),
        "ranks": own.notes,
    }
    storage.write(shards | own.shards, own.values, notes, folder, ranks)
    trained.remember(view, [*weights, *rank_local_state.weights(ignored)])


def _shared(view: View, names: list[str]) -> list[str]:
    return [name for name in names if not view.shards[name].is_rank_local]


def _labelled(given: Any) -> dict[str, Any]:
    """One thing or several, each under its key or its position. One alone has the label ""."""
    if isinstance(given, list | tuple):
        given = given[0] if len(given) == 1 else dict(enumerate(given))
    found = given if isinstance(given, Mapping) else {"": given}
    return {str(label): each for label, each in found.items() if each is not None}


def _view(model: Any) -> View:
    models = _labelled(model)
    if models.keys() <= {""}:
        return View(models.get("", model))
    if len({View(each).ranks().size for each in models.values()}) > 1:
        raise FsdpFixError("The models are trained by different ranks. Give each its own folder.")
    # The same order on every rank, and `add_module` would refuse labels such as "eval".
    modules.own_children(holder := nn.Module()).update(sorted(models.items()))
    return View(holder)


def _prefix(position: int) -> str:
    return f"optimizer{position or ''}/"


def load_checkpoint(
    model: Models,
    optimizer: Any,
    path: folders.StrPath,
    *,
    check_base: bool = True,
    missing_ok: bool = False,
) -> Any:
    """Resume from `save_checkpoint`, on any number of ranks. Every rank must call this.

    An object in `extra` must be plain data, or of a class that `add_safe_globals` has allowed.

    Args:
        model: the same base with the same adapters, sharded or wrapped in any way; or the same
            list or dict of models.
        optimizer: built and given as for the save, or None to load the weights alone.
        path: the folder that was given to `save_checkpoint`.
        check_base: refuse a checkpoint that was trained on another base model.
        missing_ok: change nothing and return None if no save to `path` was ever completed: the
            folder does not exist, is empty but for logs and notes, or holds what a killed first
            save left. Anything that may be saved work is still refused, such as a damaged
            checkpoint, an adapter, a checkpoint in a subfolder, or one that only some ranks see.

    Returns:
        The `extra` that was saved, or None if `missing_ok` found no checkpoint. Save an `extra`
        other than None to tell the two apart.

    Raises:
        FsdpFixError: on every rank, with the model and the optimizer unchanged.
    """
    view, optimizers, action = (
        _view(model),
        _labelled(optimizer),
        f"load the checkpoint from {path}",
    )
    ranks, names = view.ranks(), view.names()
    barriers.wait_for_all(ranks, "load_checkpoint()")
    remedy = "Build the model and its adapters as they were for the save."
    if not isinstance(model, nn.Module):
        remedy += " Give several models in the same order, or under the same keys."

    def open_and_check() -> SavedCheckpoint | None:
        view.require_writable()
        saved = storage.open_newest(folders.as_path(path), ranks, missing_ok=missing_ok)
        if saved is None:
            return None
        for name, config in view.peft_configs().items():
            settings.require_same(saved.notes["settings"].get(name, {}), config, name)
        outside_tree.require_same_in_tree(view, saved.notes.get("in_tree", saved.notes["settings"]))
        shapes = {name: saved.entries[key][0] for name, key in _weights(saved, view).items()}
        needed = set(_shared(view, trained.required(view))) - rank_state.ignored_names(saved)
        fingerprint.require_same_shapes(shapes, needed, view.shards, remedy)
        view.require_values(view.shards[name] for name in shapes)
        _require_optimizers(optimizers, _saved_optimizers(saved, view), names)
        return saved

    def describe(saved: SavedCheckpoint | None) -> list[str]:
        return [f"a save with the checksum {saved.checksum}" if saved else "no checkpoint"]

    saved = agreed(ranks, "load the checkpoint", open_and_check, describe)
    if saved is None:
        _log.info("There is no checkpoint in %s, so nothing was loaded.", path)
        return None
    notes, weights = saved.notes, _weights(saved, view)
    with ranks.raise_on_all_ranks(action):
        later = {*trained.changed(view, ranks), *trained.changed_rank_local(view)}
        later -= weights.keys() | rank_state.ignored_names(saved)
        if check_base:
            fingerprint.require_same_base(view, notes["sample"], notes["base"], notes.get("sums"))
        if check_base and "quantized" in notes:
            quantized_fingerprint.require_same(view, notes["quantized"], notes["base"])
        if later:  # no error, since merging and unmerging an adapter rounds its weight
            warn(f"{listed(later)}: changed since the save, and not restored.")
    with ranks.raise_on_all_ranks(action), tensors.outside_inference_mode():
        shards = saved.shards({key: view.shards[name] for name, key in weights.items()})
        values = [(view.shards[name].local, shards[key].local) for name, key in weights.items()]
        parts = rank_state.read(saved, view, ranks, resumes=bool(optimizers))
        own = rank_local_state.weights(parts)
        shapes, needed = {k: v.shape for k, v in own.items()}, set(trained.required(view))
        fingerprint.require_same_shapes(shapes, needed - weights.keys(), view.shards, remedy)
        view.require_values(view.shards[name] for name in own)
        values += [(view.shards[k].local, view.shards[k].cut(value)) for k, value in own.items()]
        buffers = module_state.new_buffers(view, parts)
        if optimizers and view.is_fsdp1:
            purge_fsdp(view.model)  # a flat parameter must have the size of its shard
        optimizers = {k: optimizer_state.unwrap_optimizer(v) for k, v in optimizers.items()}
        state_dicts = [
            optimizer_state.state_dict(each, names, _read_state(saved, label, view, parts))
            for label, each in optimizers.items()
        ]
    with ExitStack() as undo:
        with ranks.raise_on_all_ranks(action):
            undo.enter_context(module_state.setting_extra_states(view, parts))
        with ranks.raise_on_all_ranks(action):
            for each, state_dict in zip(optimizers.values(), state_dicts, strict=True):
                each.load_state_dict(state_dict)
    module_state.set_buffers(buffers)
    view.write(values)
    trained.remember(view, [*weights, *own])
    if "methods" in notes and values:
        method_state.restore(view, notes["methods"], values[0][0].device)
    if optimizers and rank_state.has_same_batches(saved, view, ranks):
        random_state.restore(notes["random"][ranks.position])
    return parts[rank_state.EXTRA]


def _under(prefix: str, saved: SavedCheckpoint) -> dict[str, str]:
    """The keys of the entries that begin with `prefix`, by what follows it."""
    return {key.removeprefix(prefix): key for key in saved.entries if key.startswith(prefix)}


def _weights(saved: SavedCheckpoint, view: View) -> dict[str, str]:
    return {view.renamed.get(name, name): key for name, key in _under("model/", saved).items()}


def _saved_optimizers(saved: SavedCheckpoint, view: View) -> dict[str, dict[str, Any]]:
    notes, renamed = saved.notes, view.renamed
    if notes["format"] > 1:
        return notes["optimizers"]
    # Format 1 had room for one, among the other notes.
    groups = [g | {"params": [renamed.get(n, n) for n in g["params"]]} for g in notes["groups"]]
    values = {renamed.get(name, name): each for name, each in notes["values"].items()}
    return {"": notes | {"groups": groups, "values": values}} if notes["optimizer"] else {}


def _require_optimizers(
    optimizers: dict[str, Any], saved: dict[str, dict[str, Any]], names: dict[LocalShard, str]
) -> None:
    def told(labels: Mapping[str, Any]) -> str:
        return "one optimizer" if [*labels] == [""] else f"the optimizers {[*labels]}"

    if optimizers and saved and optimizers.keys() != saved.keys():
        raise FsdpFixError(
            f"It holds the state of {told(saved)}, and was given {told(optimizers)}. Give them as "
            "for the save, or pass optimizer=None to load the weights alone."
        )
    for label, each in optimizers.items():
        notes = saved.get(label, {})
        optimizer_state.require_match(each, names, notes.get("optimizer"), notes.get("groups", []))


def _read_state(saved: SavedCheckpoint, label: str, view: View, parts: dict[Any, Any]) -> State:
    every = _saved_optimizers(saved, view)
    notes, keys = every[label], _under(_prefix([*every].index(label)), saved)
    split = ((key, rest.rpartition("/")) for rest, key in keys.items())
    places = {key: (view.renamed.get(name, name), kind) for key, (name, _, kind) in split}
    shards = saved.shards({key: view.shards[name] for key, (name, _) in places.items()})
    sharded = {places[key]: shard for key, shard in shards.items()}
    by_name = notes.get("by_name", {})  # an older save has none
    values = notes["values"] | parts.get((rank_local_state.OPTIMIZER, label), {})
    return State(notes["optimizer"], notes["groups"], values, sharded, by_name)

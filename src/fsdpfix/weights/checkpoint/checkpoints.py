"""`save_checkpoint` and `load_checkpoint`: what training changes, on any number of ranks."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ...compat import modules, tensors
from ...distributed import barriers
from ...distributed.consistency import agreed
from ...errors import FsdpFixError, listed, warn
from .. import fingerprint, trained
from ..adapters import outside_tree, settings
from ..formats import folders
from ..shards.view import View
from . import (
    method_state,
    module_state,
    one_adapter,
    optimizer_entries,
    optimizer_state,
    quantized_fingerprint,
    random_state,
    rank_local_state,
    rank_state,
    storage,
)
from .one_adapter import Scope
from .optimizer_state import State
from .storage import SavedCheckpoint

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
_log = logging.getLogger("fsdpfix")


def save_checkpoint(
    model: Models,
    optimizer: Any,
    path: folders.StrPath,
    *,
    extra: Any = None,
    adapter_name: str | None = None,
) -> None:
    """Save all that training has changed: weights, buffers, optimizers and random generators.

    Every rank must call this, and all must see the folder. The frozen base is left out.

    Args:
        model: any module, sharded or wrapped in any way; or a list or a dict of them.
        optimizer: a torch optimizer, a list or a dict of them, or None.
        path: a folder. A previous checkpoint there is replaced, and other files are left alone.
        extra: what `load_checkpoint` will return, such as the step and a scheduler's state dict.
            Every rank gets rank 0's back, unless the tensors in its own differ from rank 0's. It
            may hold DTensors.
        adapter_name: save only this adapter, and whatever else `optimizer` trains, which must be no
            other adapter.
    """
    view, optimizers, action = _view(model), _labelled(optimizer), "save the checkpoint"
    ranks, names = view.ranks(), view.names()
    barriers.wait_for_all(ranks, "save_checkpoint()")

    def prepare() -> tuple[Path, dict[str, State], list[str], Scope]:
        if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
            raise FsdpFixError(
                "The 2-D mesh covers only some ranks, and a checkpoint of such a mesh needs all of "
                "them. Use save_adapter."
            )
        states = {label: optimizer_state.read(each, names) for label, each in optimizers.items()}
        trained.require_unmerged(view)
        required = trained.required(view)
        required += trained.of_frozen_models(view, _labelled(model).values())
        scope = one_adapter.scope(view, adapter_name, optimizers.values())
        required = list(filter(scope.has, required))
        view.require_loaded(view.shards[name] for name in required)
        outside_tree.require_none_trainable(view)
        return folders.as_path(path), states, required, scope

    labels = [f"the optimizer {label!r}" for label in optimizers]
    folder, states, required, scope = agreed(
        ranks, action, prepare, lambda result: [*_not_rank_local(view, result[2]), *labels]
    )
    rank_local = scope.items(rank_local_state.collect(view, required, states))
    states = {label: optimizer_state.completed(each, view, ranks) for label, each in states.items()}
    # What an optimizer has stepped was trained, even if it is frozen now.
    stepped = [name for state in states.values() for name in state.stepped]
    changed = () if scope.has_others else trained.changed(view, ranks)
    if frozen := set(changed).difference(required, stepped):
        _log.info("The checkpoint includes %s: frozen, but changed.", listed(frozen))
    weights = sorted({*_not_rank_local(view, required), *stepped, *frozen})
    shards = {f"model/{name}": view.shards[name] for name in weights}
    saved_shards = set(shards.values())
    optimizer_shards, optimizer_notes = optimizer_entries.collect(states)
    by_rank = rank_state.collect(
        view, ranks, extra, lambda: scope.items(module_state.collect(view)) | rank_local, action
    )
    notes = {
        "adapter": adapter_name,
        "base": fingerprint.base_name(view),
        "sample": fingerprint.compute(view, saved_shards),
        "sums": fingerprint.sums(view, saved_shards),
        "quantized": quantized_fingerprint.compute(view),
        "settings": {key: settings.of(each) for key, each in view.peft_configs().items()},
        "optimizers": optimizer_notes,
        "in_tree": outside_tree.in_tree(view),
        "methods": method_state.collect(view, scope.has_key),
        "random": ranks.gather(random_state.collect(ranks.device)),
        "ranks": by_rank.notes,
    }
    storage.write(shards | optimizer_shards | by_rank.shards, by_rank.values, notes, folder, ranks)
    trained.remember(view, [*weights, *module_state.of_kind(rank_local, rank_local_state.WEIGHT)])


def _not_rank_local(view: View, names: list[str]) -> list[str]:
    return [name for name in names if not view.shards[name].is_rank_local]


def _labelled(given: Any) -> dict[str, Any]:
    """One model or optimizer, or several, by key or position. A single one has the label ""."""
    if isinstance(given, list | tuple):
        given = given[0] if len(given) == 1 else dict(enumerate(given))
    by_label = given if isinstance(given, Mapping) else {"": given}
    return {str(label): each for label, each in by_label.items() if each is not None}


def _view(model: Any) -> View:
    """One view of all the models. If there are several, each name begins with a model's label."""
    models = _labelled(model)
    if models.keys() <= {""}:
        return View(models.get("", model))
    if len({View(each).ranks().size for each in models.values()}) > 1:
        raise FsdpFixError("The models are trained by different ranks. Give each its own folder.")
    # Sorted, to have one order on every rank. `add_module` would refuse a label such as "eval".
    modules.own_children(holder := nn.Module()).update(sorted(models.items()))
    return View(holder)


def load_checkpoint(
    model: Models,
    optimizer: Any,
    path: folders.StrPath,
    *,
    check_base: bool = True,
    missing_ok: bool = False,
    adapter_name: str | None = None,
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
        adapter_name: load only this adapter, whichever others the model and the checkpoint have.
            If the model has others, the random generators, which they share, are left alone.

    Returns:
        The `extra` that was saved, or None if `missing_ok` found no checkpoint. Save an `extra`
        other than None to tell the two apart.

    Raises:
        FsdpFixError: on every rank, with the model and the optimizer unchanged.
    """
    view, optimizers = _view(model), _labelled(optimizer)
    ranks, names, action = view.ranks(), view.names(), f"load the checkpoint from {path}"
    barriers.wait_for_all(ranks, "load_checkpoint()")
    remedy = fingerprint.BUILD_AS_SAVED
    if not isinstance(model, nn.Module):
        remedy += " Give several models in the same order, or under the same keys."

    def open_and_check() -> tuple[SavedCheckpoint | None, Scope]:
        view.require_writable()
        scope = one_adapter.scope(view, adapter_name, optimizers.values())
        saved = storage.open_newest(folders.as_path(path), ranks, missing_ok=missing_ok)
        return saved, scope if saved is None else _check(saved, view, scope, optimizers, remedy)

    def describe(found: tuple[SavedCheckpoint | None, Scope]) -> list[str]:
        which = f"a save with the checksum {found[0].checksum}" if found[0] else "no checkpoint"
        return [which, f"adapter_name={adapter_name!r}"]

    saved, scope = agreed(ranks, "load the checkpoint", open_and_check, describe)
    if saved is None:
        _log.info("There is no checkpoint in %s, so nothing was loaded.", path)
        return None
    notes, weights = saved.notes, _weight_entries(saved, view, scope)
    with ranks.raise_on_all_ranks(action):
        unrestored = set[str]()
        if not scope.has_others:
            unrestored = {*trained.changed(view, ranks), *trained.changed_rank_local(view)}
        unrestored -= weights.keys() | rank_state.rank_local_names(saved)
        if check_base:
            fingerprint.require_same_base(view, notes["sample"], notes["base"], notes.get("sums"))
        if check_base and "quantized" in notes:
            quantized_fingerprint.require_same(view, notes["quantized"], notes["base"])
        if unrestored:  # not an error: merely merging and unmerging an adapter rounds its weight
            warn(f"{listed(unrestored)}: changed since the save, and not restored.")
    # Read and check everything before the model changes.
    with ranks.raise_on_all_ranks(action), tensors.outside_inference_mode():
        shards = saved.shards({key: view.shards[name] for name, key in weights.items()})
        values = {name: shards[key].local for name, key in weights.items()}
        items = scope.items(rank_state.load(saved, view, ranks, resumes=bool(optimizers)))
        rank_local = module_state.of_kind(items, rank_local_state.WEIGHT)
        shapes = {name: value.shape for name, value in rank_local.items()}
        needed = set(filter(scope.has, trained.required(view)))
        fingerprint.require_same_shapes(shapes, needed - weights.keys(), view.shards, remedy)
        view.require_values(view.shards[name] for name in rank_local)
        values |= {name: view.shards[name].local_slice(each) for name, each in rank_local.items()}
        buffers, state_dicts = module_state.new_buffers(view, items), {}
        optimizers = {k: optimizer_state.ready_to_load(v, view) for k, v in optimizers.items()}
        resumed = set[str]()
        for label, each in optimizers.items():
            state = optimizer_entries.load(saved, view, label, items)
            state_dicts[label] = optimizer_state.state_dict(each, names, state)
            resumed |= one_adapter.resumed_by(view, each, state)
        if optimizers and scope.adapter is None:
            one_adapter.refuse_rollback(view, scope.owners, resumed, values)
    # `set_extra_state` and `load_state_dict` may still fail, so they come before the weights.
    with ExitStack() as undo:
        with ranks.raise_on_all_ranks(action):
            undo.enter_context(module_state.setting_extra_states(view, items))
        with ranks.raise_on_all_ranks(action):
            for label, each in optimizers.items():
                each.load_state_dict(state_dicts[label])
    module_state.set_buffers(buffers)
    view.write(pairs := [(view.shards[name].local, value) for name, value in values.items()])
    trained.remember(view, values)
    one_adapter.note_resumed(view, optimizers.values())
    if "methods" in notes and pairs:
        method_state.restore(view, notes["methods"], pairs[0][0].device, scope.has_key)
    if optimizers and not scope.has_others and rank_state.has_same_batches(saved, view, ranks):
        random_state.restore(notes["random"][ranks.position])
    return items[rank_state.EXTRA]


def _check(
    saved: SavedCheckpoint, view: View, scope: Scope, optimizers: dict[str, Any], remedy: str
) -> Scope:
    """Refuse a checkpoint whose index and notes do not fit. Return what the load will cover."""
    notes, scope = saved.notes, one_adapter.for_loading(view, scope, saved)
    for name, config in view.peft_configs().items():
        if scope.has_config(name):
            settings.require_same(notes["settings"].get(name, {}), config, name)
    outside_tree.require_same_in_tree(view, notes.get("in_tree", notes["settings"]))
    weights = _weight_entries(saved, view, scope)
    shapes = {name: saved.entries[key][0] for name, key in weights.items()}
    needed = set(filter(scope.has, _not_rank_local(view, trained.required(view))))
    needed -= rank_state.rank_local_names(saved)
    fingerprint.require_same_shapes(shapes, needed, view.shards, remedy)
    view.require_values(view.shards[name] for name in shapes)
    optimizer_entries.require_match(saved, view, optimizers)
    return scope


def _weight_entries(saved: SavedCheckpoint, view: View, scope: Scope) -> dict[str, str]:
    """The key of each saved weight's entry, by the name that the weight has in the model."""
    entries = saved.entries_under("model/").items()
    by_name = {view.renamed.get(name, name): key for name, key in entries}
    return {name: key for name, key in by_name.items() if scope.has(name)}

"""Where a checkpoint keeps optimizers' state: sharded tensors in entries, the rest in its notes.

Optimizers go by their labels: the key or position that the user gave, or "" for a single one.
"""

from collections.abc import Mapping
from typing import Any

from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ..shards.view import View
from . import optimizer_state, rank_local_state
from .module_state import Key
from .optimizer_state import State
from .storage import SavedCheckpoint


def _prefix(position: int) -> str:
    return f"optimizer{position or ''}/"


def collect(states: Mapping[str, State]) -> tuple[dict[str, LocalShard], dict[str, Any]]:
    """The entries and the notes to save."""
    shards, notes = {}, {}
    for position, (label, state) in enumerate(states.items()):
        for (name, key), shard in state.sharded.items():
            shards[f"{_prefix(position)}{name}/{key}"] = shard
        notes[label] = {
            "optimizer": state.kind,
            "groups": state.groups,
            "values": state.replicated,
            "by_name": state.by_name,
        }
    return shards, notes


def _notes_by_label(saved: SavedCheckpoint, view: View) -> dict[str, dict[str, Any]]:
    notes, renamed = saved.notes, view.renamed
    if notes["format"] > 1:
        return notes["optimizers"]
    # Format 1 has at most one optimizer, whose entries lie directly in the notes.
    groups = [g | {"params": [renamed.get(n, n) for n in g["params"]]} for g in notes["groups"]]
    values = {renamed.get(name, name): each for name, each in notes["values"].items()}
    return {"": notes | {"groups": groups, "values": values}} if notes["optimizer"] else {}


def require_match(saved: SavedCheckpoint, view: View, optimizers: Mapping[str, Any]) -> None:
    """Refuse optimizers whose labels, classes or parameter groups differ from the saved ones."""

    def in_words(labels: Mapping[str, Any]) -> str:
        return "one optimizer" if [*labels] == [""] else f"the optimizers {[*labels]}"

    by_label, names = _notes_by_label(saved, view), view.names()
    if optimizers and by_label and optimizers.keys() != by_label.keys():
        raise FsdpFixError(
            f"It holds the state of {in_words(by_label)}, and was given {in_words(optimizers)}. "
            "Give them as for the save, or pass optimizer=None to load the weights alone."
        )
    for label, optimizer in optimizers.items():
        notes = by_label.get(label, {"optimizer": None, "groups": []})
        optimizer_state.require_match(optimizer, names, notes["optimizer"], notes["groups"])


def load(saved: SavedCheckpoint, view: View, label: str, items: Mapping[Key, Any]) -> State:
    """This rank's state for one optimizer, as the model is sharded now. It runs no collective.

    `items` are from `rank_state.load`, and hold the state of rank-local parameters.
    """
    by_label, places = _notes_by_label(saved, view), {}
    for rest, entry in saved.entries_under(_prefix([*by_label].index(label))).items():
        name, _, key = rest.rpartition("/")
        places[entry] = view.renamed.get(name, name), key
    shards = saved.shards({entry: view.shards[name] for entry, (name, _) in places.items()})
    sharded = {places[entry]: shard for entry, shard in shards.items()}
    notes = by_label[label]
    by_name = notes.get("by_name", {})  # an older save has none
    values = notes["values"] | items.get((rank_local_state.OPTIMIZER, label), {})
    return State(notes["optimizer"], notes["groups"], values, sharded, by_name)

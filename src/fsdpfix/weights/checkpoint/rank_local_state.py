"""Rank-local parameters: those in `ignored_params`, whose values or shape may differ by rank."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ...compat import watching
from ...distributed import consistency
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from .. import trained
from ..shards.view import View
from .module_state import Key
from .optimizer_state import State

WEIGHT, OPTIMIZER = KINDS = "ignored", "ignored optimizer"  # as the keys in a checkpoint spell them


def require_alike(view: View, shards: Iterable[LocalShard], action: str) -> None:
    """Refuse `shards` that are rank-local and differ, for a file that holds one value of each.

    Every rank must call this, with the same parameters.
    """
    if not (rank_local := [shard for shard in shards if shard.is_rank_local]):
        return
    names, ranks = view.names(), view.ranks()
    lines = [
        f"{names[s]} {tuple(s.shape)} with checksum {watching.checksum(s.local)}"
        for s in rank_local
    ]
    if not consistency.same_everywhere(lines, ranks):
        raise FsdpFixError(
            f"Cannot {action}: a parameter in ignored_params differs between the ranks. Rank 0 "
            f"has {consistency.first_difference(lines, ranks)}. Use save_checkpoint, which keeps "
            "each rank's, or leave it out of ignored_params."
        )


def collect(view: View, needed: Collection[str], states: Mapping[str, State]) -> dict[Key, Any]:
    """This rank's rank-local weights that are `needed`, stepped or changed, and their state."""
    stepped = (name for state in states.values() for name in state.rank_local)
    shards = {n: view.shards[n] for n in (*needed, *stepped, *trained.changed_rank_local(view))}
    weights: dict[Key, Any] = {(WEIGHT, n): s.local for n, s in shards.items() if s.is_rank_local}
    return weights | {
        (OPTIMIZER, label): state.rank_local for label, state in states.items() if state.rank_local
    }

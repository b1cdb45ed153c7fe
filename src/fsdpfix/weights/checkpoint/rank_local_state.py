"""Parameters in `ignored_params`, of which each rank may hold other values, or another shape."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from ...compat import watching
from ...distributed import consistency
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from .. import trained
from ..shards.view import View
from .module_state import Key
from .optimizer_state import State

WEIGHT, OPTIMIZER = KINDS = "ignored", "ignored optimizer"  # of their parts in a checkpoint


def require_alike(view: View, shards: Iterable[LocalShard], action: str) -> None:
    """For a file that has room for one value. Every rank must call this, with the same names."""
    if not (ignored := [shard for shard in shards if shard.is_rank_local]):
        return
    names, ranks = view.names(), view.ranks()
    lines = [
        f"{names[s]} {tuple(s.shape)} with checksum {watching.checksum(s.local)}" for s in ignored
    ]
    if not consistency.same_everywhere(lines, ranks):
        raise FsdpFixError(
            f"Cannot {action}: a parameter in ignored_params differs between the ranks. Rank 0 "
            f"has {consistency.first_difference(lines, ranks)}. Use save_checkpoint, which keeps "
            "each rank's, or leave it out of ignored_params."
        )


def parts(view: View, needed: Collection[str], states: Mapping[str, State]) -> dict[Key, Any]:
    """This rank's that are `needed`, were stepped or have changed, and their optimizer state."""
    stepped = (name for state in states.values() for name in state.own)
    shards = {n: view.shards[n] for n in (*needed, *stepped, *trained.changed_rank_local(view))}
    found: dict[Key, Any] = {(WEIGHT, n): s.local for n, s in shards.items() if s.is_rank_local}
    return found | {(OPTIMIZER, label): state.own for label, state in states.items() if state.own}


def weights(parts: Mapping[Key, Any]) -> dict[str, Tensor]:
    return {name: value for (kind, name), value in parts.items() if kind == WEIGHT}

"""Succeeding or failing on all ranks together."""

import zlib
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import TypeVar

import torch

from ..errors import FsdpFixError
from ..runtime.ranks import Ranks

_T = TypeVar("_T")


class _Alone(Ranks):
    @property
    def simulated(self) -> bool:
        return False


ALONE: Ranks = _Alone((), None, torch.device("cpu"))  # needs no process group


def agreed(
    ranks: Ranks, action: str, compute: Callable[[], _T], describe: Callable[[_T], list[str]]
) -> _T:
    """Return `compute()`, if it succeeds on every rank and `describe` says the same of it.

    This takes one collective, and keeps ranks that were asked for different things from hanging.
    """
    try:
        result = compute()
        lines = describe(result)
    except Exception:
        ranks.maximum([2**32, 2**32])
        with ranks.together(action):
            raise
    digest = zlib.crc32("\n".join(lines).encode())
    if ranks.maximum([digest, -digest]) == [digest, -digest]:
        return result
    with ranks.together(action):
        pass  # raises if another rank failed
    first, *others = ranks.gather(lines)
    rank, other = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
    ours, theirs = next((a, b) for a, b in zip_longest(first, other, fillvalue="nothing") if a != b)
    raise FsdpFixError(
        f"Cannot {action}. Rank 0 has {ours} where rank {rank} has {theirs}. Make the same call, "
        "with the same model and files, on every rank."
    )


def listed(names: Iterable[str]) -> str:
    """A few names, for a message."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")

"""Succeeding or failing on all ranks together."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from ..errors import FsdpFixError
from ..runtime.agreement import first_difference, same_everywhere
from ..runtime.ranks import Ranks

_T = TypeVar("_T")


ALONE = Ranks((), None, torch.device("cpu"))  # needs no process group


def agreed(
    ranks: Ranks, action: str, compute: Callable[[], _T], describe: Callable[[_T], list[str]]
) -> _T:
    """Return `compute()`, if it succeeds on every rank and `describe` says the same of it.

    This keeps ranks that were asked for different things from hanging. `compute` may be slow.
    """
    ranks.host_barrier()
    try:
        try:
            result = compute()
            lines = describe(result)
        finally:
            ranks.host_barrier(long_timeout=True)
    except Exception:
        ranks.maximum([2**32, 2**32])
        with ranks.together(action):
            raise
    if same_everywhere(lines, ranks):
        return result
    with ranks.together(action):
        pass  # raises if another rank failed
    raise FsdpFixError(
        f"Cannot {action}. Rank 0 has {first_difference(lines, ranks)}. Make the same call, "
        "with the same model and files, on every rank."
    )


def listed(names: Iterable[str]) -> str:
    """A few names, for a message."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")

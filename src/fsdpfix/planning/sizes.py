"""Sizes in bytes, as users write them."""

import math
import re
from collections.abc import Sequence

from ..errors import FsdpFixError

RESIDENT_ORDER = ("block", "head", "embedding", "root")  # what saves most traffic comes first
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_budget(resident: object) -> float:
    """Bytes a rank, from True, False, a number of bytes, or a size such as "8GiB"."""
    text = str(resident).strip().lower()
    if text in ("true", "inf"):
        return math.inf
    if text in ("false", "none", ""):
        return 0
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*([a-z]*)", text)
    if not match or match[2] not in _UNITS:
        raise FsdpFixError(
            f"resident is {resident!r}. Give True, False, a number of bytes, or a size such as "
            "'8GiB' or '500MB'."
        )
    return float(match[1]) * _UNITS[match[2]]


def within_budget(sizes: Sequence[int], budget: float) -> list[bool]:
    """Take each unit in turn that still fits."""
    taken = []
    for size in sizes:
        taken.append(0 < size <= budget)
        budget -= size * taken[-1]
    return taken

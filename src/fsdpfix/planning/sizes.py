"""Parsing sizes and switches as users write them, and dividing bytes into budgets and buckets."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from ..errors import FsdpFixError

# The order in which units get a `resident=` budget: those that save the most traffic come first.
RESIDENT_ORDER = ("block", "head", "embedding", "root")
_BUCKET_BYTES = 2**27
_ON = ("true", "1", "yes", "on")
_OFF = ("false", "0", "no", "off", "none", "")
CUDA_GRAPHS = "reduce-overhead"  # torch.compile's name for the mode
_BYTES_IN = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES_IN |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_budget(resident: object) -> float:
    """Bytes for each rank, from True (no limit), False, a number, or a size such as "8GiB"."""
    text = str(resident).strip().lower()
    if text in ("true", "inf"):
        return math.inf
    if text in ("false", "none", ""):
        return 0
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*([a-z]*)", text)
    if not match or match[2] not in _BYTES_IN:
        raise FsdpFixError(
            f"resident is {resident!r}. Give True, False, a number of bytes, or a size such as "
            "'8GiB' or '500MB'."
        )
    return float(match[1]) * _BYTES_IN[match[2]]


def parse_resident(resident: object) -> float | None:
    """As `parse_budget`, and None for "auto"."""
    try:
        return None if str(resident).strip().lower() == "auto" else parse_budget(resident)
    except FsdpFixError as error:
        raise FsdpFixError(f"{error} 'auto' keeps as much as fits.") from None


def parse_replicate(replicate_adapters: object) -> bool:
    """True or False, also as an environment variable spells them."""
    text = str(replicate_adapters).strip().lower()
    if text not in (*_ON, *_OFF):
        raise FsdpFixError(f"replicate_adapters is {replicate_adapters!r}. Give True or False.")
    return text in _ON


def parse_compile(compile: object) -> bool | str:
    """True, False or "reduce-overhead", also as an environment variable spells them."""
    text = str(compile).strip().lower().replace("_", "-")
    if text not in (*_ON, *_OFF, CUDA_GRAPHS):
        raise FsdpFixError(f"compile is {compile!r}. Give True, False or {CUDA_GRAPHS!r}.")
    return CUDA_GRAPHS if text == CUDA_GRAPHS else text in _ON


def buckets(sizes: Sequence[int]) -> list[slice]:
    """Divide gradients of these sizes in bytes into runs that are all-reduced together. Each run is
    copied into one tensor, so its size is limited."""
    starts, filled = [0], 0
    for at, size in enumerate(sizes):
        if filled and filled + size > _BUCKET_BYTES:
            starts.append(at)
            filled = 0
        filled += size
    return [slice(start, end) for start, end in pairwise([*starts, len(sizes)]) if end > start]


def within_budget(sizes: Sequence[int], budget: float) -> list[bool]:
    """Which units a budget keeps resident: each in turn, if it still fits."""
    taken = []
    for size in sizes:
        taken.append(0 < size <= budget)
        budget -= size * taken[-1]
    return taken


def least_budget(sizes: Sequence[int], wanted: Sequence[bool]) -> int:
    """The smallest budget with which `within_budget` takes every wanted unit."""
    budget = 0
    for size, is_wanted in zip(reversed(sizes), reversed(wanted), strict=True):
        budget += size * (is_wanted or size <= budget)  # one that fits is taken, wanted or not
    return budget


def budget_text(size: int) -> str:
    """`size`, rounded up, as `parse_budget` reads it."""
    unit = "GiB" if size >= 2**30 else "MiB" if size >= 2**20 else "KiB"
    return f"{math.ceil(100 * size / _BYTES_IN[unit.lower()]) / 100:.10g}{unit}"

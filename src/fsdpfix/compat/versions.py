"""Differences between releases of torch or of a framework that only the version number shows."""

import re
import sys

import torch


def _at_least(package: str, release: tuple[int, int]) -> bool:
    """Whether the imported `package` is at least `release`. The installed metadata may describe
    another copy."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= release


def accelerate_loads_optimizer_state() -> bool:
    """Whether a sharded FSDP2 checkpoint restores the state of an optimizer that has none yet."""
    return _at_least("accelerate", (1, 13))


def accelerate_saves_own_keys() -> bool:
    """Whether an adapter's full FSDP2 checkpoint has the model's keys, and not PEFT's."""
    return _at_least("accelerate", (1, 11))


def audiocraft_reads_handle() -> bool:
    """Whether audiocraft's `purge_fsdp` reads `_handle`, which replaced `_handles` in torch 2.1."""
    return _at_least("audiocraft", (1, 3))


def first_torch_for_cpu(generation: int) -> str | None:
    """The torch to upgrade to, if this one's FSDP1 or FSDP2 needs a GPU."""
    first = "2.7" if generation == 2 else "2.4"
    return None if torch.__version__ >= first else first

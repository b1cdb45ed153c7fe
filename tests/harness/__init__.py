"""Real ranks, the unsharded oracle, and exact counts of collectives."""

import pytest

from fsdpfix.compat import fsdp2

from .collectives import count_collectives
from .ranks import BACKEND, RankError, device, run_alone, run_ranks

needs_fsdp2 = pytest.mark.skipif(fsdp2.api() is None, reason="this torch has no FSDP2")

__all__ = [
    "BACKEND",
    "RankError",
    "count_collectives",
    "device",
    "needs_fsdp2",
    "run_alone",
    "run_ranks",
]

"""Real ranks, the unsharded oracle, and exact counts of collectives."""

import pytest

from fsdpfix.compat import fsdp2

from . import simulated
from .before_fork import is_installed
from .collectives import count_collectives
from .ranks import BACKEND, RankError, device, run_alone, run_ranks

needs_fsdp2 = pytest.mark.skipif(fsdp2.api() is None, reason="this torch has no FSDP2")
# Not imported here: that would start CUDA, which forked ranks could then not use.
needs_bitsandbytes = pytest.mark.skipif(not is_installed("bitsandbytes"), reason="no bitsandbytes")
needs_simulated = pytest.mark.simulated

__all__ = [
    "BACKEND",
    "RankError",
    "count_collectives",
    "device",
    "is_installed",
    "needs_bitsandbytes",
    "needs_fsdp2",
    "needs_simulated",
    "run_alone",
    "run_ranks",
    "simulated",
]

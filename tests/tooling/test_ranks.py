"""What `run_ranks` reports when a rank fails."""

import os
import resource

import pytest
import torch.distributed as dist
from harness import RankError, run_ranks


def test_a_crash_is_shown_beside_the_error_that_it_causes():
    def crash():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    def on_rank(rank):
        dist.barrier()
        if rank == 1:
            crash()
        dist.barrier()

    with pytest.raises(RankError, match=r"(?s)rank 0: .*Aborted.* in crash\n"):
        run_ranks(on_rank, backend="gloo")

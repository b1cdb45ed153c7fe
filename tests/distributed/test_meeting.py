"""Ranks that count themselves before a call that needs them all."""

import pytest
import torch.distributed as dist
from harness.layouts import refusal
from harness.ranks import run_ranks

from fsdpfix.distributed import meeting
from fsdpfix.distributed.ranks import Ranks

pytestmark = pytest.mark.stack


def test_a_meeting_that_was_given_up_does_not_count_towards_the_next(monkeypatch):
    def on_rank(rank):
        ranks, met = Ranks.of_group(), 0
        for _ in range(2):
            if rank == 0:
                monkeypatch.setenv("FSDPFIX_WAIT_SECONDS", "0.05")
                assert "f()" in refusal(meeting.require_all, ranks, "f()")
                monkeypatch.delenv("FSDPFIX_WAIT_SECONDS")
            dist.barrier()
            for _ in range(3):
                meeting.require_all(ranks, "f()")
                met += 1
        return met

    assert run_ranks(on_rank, 3) == [6, 6, 6]

"""Ranks that count themselves before a call that needs them all."""

import logging
import re
import time

import pytest
import torch.distributed as dist
from harness.layouts import giving_up_after, refusal
from harness.ranks import run_ranks

from fsdpfix.distributed import barriers
from fsdpfix.distributed.ranks import Ranks

pytestmark = pytest.mark.stack


def test_a_meeting_that_was_given_up_does_not_count_towards_the_next():
    def on_rank(rank):
        ranks, met = Ranks.of_group(), 0
        for _ in range(2):
            if rank == 0:
                with giving_up_after(0.05):
                    assert "rank 1, 2 has not" in refusal(barriers.require_all, ranks, "f()")
            dist.barrier()
            for _ in range(3):
                barriers.require_all(ranks, "f()")
                met += 1
            dist.barrier()
        return met

    assert run_ranks(on_rank, 3) == [6, 6, 6]


@pytest.mark.parametrize("wait", [barriers.require_all, barriers.wait_for_all])
def test_a_late_rank_is_named_and_waited_for(wait, tmp_path, monkeypatch):
    def on_rank(rank):
        logging.getLogger("fsdpfix").addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        dist.barrier()
        while rank == 2 and "Still waiting" not in (tmp_path / "0.log").read_text():
            time.sleep(0.01)
        wait(Ranks.of_group(), "f()")

    monkeypatch.setenv("FSDPFIX_WAIT_SECONDS", "0.5")
    run_ranks(on_rank, 3, timeout=10)
    assert re.search(r"Rank 0 called f.* rank (1, )?2 has not", (tmp_path / "0.log").read_text())

"""The examples for purging and unwrapping print what the docs say."""

import contextlib
import io
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import run_ranks

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["purge", "unwrap"])
def test_example(name):
    def rank(rank):
        dist.init_process_group = lambda backend: None  # this forked rank has joined one already
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        return printed.getvalue()

    printed = run_ranks(rank)[0]
    assert printed and printed in (ROOT / "docs" / "wrappers.md").read_text()

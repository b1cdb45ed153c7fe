"""What earlier releases wrote still loads, and what a later one wrote is refused.

`format_2` was written as `format_1` was, by commit 6978f60, with the `extra` that the test expects.
"""

import functools
from pathlib import Path

import numpy
import pytest
import torch
from harness import device, needs_fsdp2
from harness.layouts import refusal
from harness.ranks import run_alone, run_ranks
from torch.distributed.fsdp import FullyShardedDataParallel

import fsdpfix
from fsdpfix.weights.adapters import adapter_folder
from fsdpfix.weights.checkpoint import storage

from .format_1 import make

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.stack]
needs_its_torch = pytest.mark.skipif(torch.__version__ < (2, 6), reason="torch 2.6 wrote it")


def with_fsdp1(model):
    return fsdpfix.apply_fsdp1(model, {"device_id": device()})


def with_policy(model):
    policy = fsdpfix.fsdp_auto_wrap_policy(model)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device())


@pytest.mark.parametrize(
    ("name", "shard"),
    [
        ("format_1/fsdp1", with_fsdp1),
        ("format_2/fsdp1", with_fsdp1),
        pytest.param("format_2/fsdp2", fsdpfix.apply_fsdp2, marks=[needs_fsdp2, needs_its_torch]),
        pytest.param("format_1/fsdp2", fsdpfix.apply_fsdp2, marks=[needs_fsdp2, needs_its_torch]),
        pytest.param("format_1/policy", with_policy, marks=needs_its_torch),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_was_released_loads(name, shard):
    folder, extra = Path(__file__).parent / name, {"step": 2}
    if "format_2" in name:
        extra |= {"seen": {3, 5}, "rates": [numpy.float64(0.5)], "output": Path("out")}
    build = functools.partial(make.build, "all" if "policy" in name else "none")

    def uninterrupted():
        optimizer = make.optimizer_of(model := build())
        make.train(model, optimizer, [0, 1])
        return fsdpfix.adapter_state_dict(model), make.train(model, optimizer, [2, 3])

    def on_rank(rank):
        fsdpfix.load_adapter(other := shard(build()), folder)
        optimizer = make.optimizer_of(model := shard(build()))
        assert fsdpfix.load_checkpoint(model, optimizer, folder) == extra
        return fsdpfix.adapter_state_dict(other), make.train(model, optimizer, [2, 3], device())

    want = run_alone(uninterrupted)
    for got in run_ranks(on_rank):
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    def check():
        with monkeypatch.context() as later:
            later.setattr(storage, "FORMAT", storage.FORMAT + 1)
            later.setattr(adapter_folder, "FORMAT", adapter_folder.FORMAT + 1)
            fsdpfix.save_checkpoint(model := make.build(), None, tmp_path)
            fsdpfix.save_adapter(model, tmp_path)
        assert "Upgrade fsdpfix" in refusal(fsdpfix.load_checkpoint, model, None, tmp_path)
        assert "Upgrade fsdpfix" in refusal(fsdpfix.load_adapter, model, tmp_path)

    run_alone(check)

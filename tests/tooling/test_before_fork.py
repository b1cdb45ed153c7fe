"""On a machine with GPUs, the test process leaves CUDA for its ranks to start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_bitsandbytes, needs_fsdp2

# pytest as it starts on such a machine. Only the test process is deceived, so ranks run on CPU.
WITH_TWO_GPUS = """
import os, sys, pytest, torch
pid = os.getpid()
torch.cuda.is_available = lambda: os.getpid() == pid
torch.cuda.device_count = lambda: 2 * (os.getpid() == pid)
torch.cuda._lazy_init = lambda: os._exit(9)
pytest.main(sys.argv[1:])
"""
TESTS = """
import torch
from harness.oracle import Fsdp2, assert_equals_oracle
from scenarios import TABLE

def test_building_an_adapter():
    TABLE["lora"].build()

def test_starting_cuda():
    torch.cuda.get_device_capability()

def test_backward():
    torch.ones((), requires_grad=True).backward()

def test_bitsandbytes_on_ranks():
    assert_equals_oracle(TABLE["qlora"], Fsdp2())
"""


@pytest.mark.slow
@needs_bitsandbytes
@needs_fsdp2
def test_only_ranks_import_bitsandbytes_and_a_test_that_starts_cuda_fails_alone(tmp_path):
    (tmp_path / "test_inner.py").write_text(TESTS)
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = {"PYTHONPATH": path, "FSDPFIX_TEST_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", WITH_TWO_GPUS, "-p", "conftest", "-v"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True
    )
    for expected in [
        "test_building_an_adapter PASSED",
        "test_starting_cuda FAILED",
        "This starts CUDA in the test process",
        "test_backward FAILED",
        "A backward pass starts CUDA's threads in the test process",
        "test_bitsandbytes_on_ranks PASSED",
    ]:
        assert expected in done.stdout, done.stdout + done.stderr

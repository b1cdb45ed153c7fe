"""The benchmarks' small forms, so that they still work when a GPU is at hand."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_fsdp2
from harness.compiling import needs_compile

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_step.py"
COMPILED = ["per-block-compiled", "fsdpfix-reduce-overhead"]


@needs_fsdp2
@needs_compile
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize(
    "layouts",
    [
        ["per-block", "fsdpfix-compile"],
        pytest.param(["fsdpfix", *COMPILED], marks=pytest.mark.extra),
    ],
)
def test_the_speed_table(layouts):
    """The script fails unless all layouts have the same loss."""
    command = [sys.executable, SCRIPT, "--small", "--workloads", "8B-4096-recomputed", "--layouts"]
    done = subprocess.run([*command, *layouts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for layout in layouts:
        assert re.search(rf"^\| {layout} \| \d+.* \| \d+\.\d\d \|$", done.stdout, re.MULTILINE)


@needs_fsdp2
@pytest.mark.extra
@pytest.mark.parametrize(
    "command",
    [
        "gpu_step.py --small --many-adapters --layouts fsdpfix",
        "many_adapters.py --models narrow --adapters 2 --rounds 1",
    ],
)
def test_many_adapters(command):
    """Each script fails unless a mixed batch has the losses of the turns."""
    name, *options = command.split()
    run = [sys.executable, SCRIPT.with_name(name), *options]
    done = subprocess.run(run, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\| (fsdpfix|narrow) \|.* \d+\.\d\d \|", done.stdout, re.MULTILINE)


@needs_fsdp2
@pytest.mark.extra
def test_the_interfaces_take_their_steps_in_turn():
    options = "--hosts direct --patches stock patched --model narrow --tokens 32 --rounds 1"
    run = [sys.executable, SCRIPT.with_name("interfaces.py"), *options.split()]
    done = subprocess.run(run, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"^\| direct \| \d+ \(1\.00\) \| \d+ \(\d+\.\d\d\) \|$", done.stdout, re.MULTILINE
    )

"""Run one check in fresh processes, with a time limit."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from .results import FAILED, MEASURED, PASSED, Result

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",  # transformers would download them
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "LOCAL_RANK": "0",  # every rank takes the first card
}


def run_check(check, device, seconds, folder):
    """The check's result, or None if it ran out of time. The ranks' output is left in `folder`."""
    folder.mkdir()
    deadline, ranks = time.monotonic() + seconds, []
    try:
        for rank in range(check.group.processes):
            ranks.append(_start(check, device, rank, folder))
        # The first rank to end badly is the cause. The others would only hang, or miss it.
        while None in (codes := [each.poll() for each in ranks]) and not any(codes):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)
    finally:
        _stop(ranks)
    result = _read(folder, codes)
    return (
        Result(MEASURED, result.text) if result.status == PASSED and not check.has_limit else result
    )


def _start(check, device, rank, folder):
    environment = {**os.environ, **_ENVIRONMENT}
    environment.pop("TORCH_CUDA_SANITIZER", None)  # any value turns it on
    if check.sanitized and device == "cuda":  # the simulated device always looks for races
        environment["TORCH_CUDA_SANITIZER"] = "1"
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    arguments = [check.target, device, check.group.value, str(rank), folder]
    with (folder / f"rank{rank}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-u", "-m", f"{__package__}.rank", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _stop(ranks):
    for each in ranks:
        each.terminate()  # it prints its stack first
    deadline = time.monotonic() + 3
    for each in ranks:
        try:
            each.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            each.kill()
            each.wait()


def _read(folder, codes):
    """The earliest complaint or, if every rank passed and ended well, the first rank's result."""
    paths = sorted(folder.glob("rank*.json"), key=lambda path: path.stat().st_mtime_ns)
    said = {path.stem: Result(*json.loads(path.read_text())) for path in paths}
    complaints = [result for result in said.values() if not result.is_fine]
    for rank, code in enumerate(codes):
        result = said.get(f"rank{rank}")
        if code is not None and (result is None or (code and result.is_fine)):
            return Result(FAILED, f"rank {rank} died with exit status {code}")
    return complaints[0] if complaints else said["rank0"]

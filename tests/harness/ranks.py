"""Fork fresh ranks for one case. The imports are paid once, by the test process."""

import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from . import simulated

# Counting devices does not start CUDA, which a forked child could not use.
GPUS = torch.cuda.device_count()
BACKENDS = ("gloo", "nccl", "nccl-shared", "sim")  # the third has all the ranks on the first GPU
BACKEND = os.environ.get("FSDPFIX_TEST_BACKEND") or ("gloo", "nccl-shared", "nccl")[min(GPUS, 2)]
DEVICE_REQUIRED = os.environ.get("FSDPFIX_DEVICE_REQUIRED") == "1"
_device = torch.device("cpu")


class RankError(AssertionError):
    """A rank raised, died or hung. The message holds its traceback."""


def device():
    """This rank's device. The test process itself has only the CPU."""
    return _device


def run_ranks(function, world=2, *, timeout=60, limit=None, backend=BACKEND):
    """Return `function(rank)` from each of `world` ranks. A hang is a failure.

    On the backend "sim", so is a race or an early reuse of memory. `timeout` is the process
    group's, and `limit` that of the whole run.
    """
    _prepare(backend, world)

    def join(rank, folder):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        with _on_device(backend, rank):
            store, wait = f"file://{folder}/store", timedelta(seconds=timeout)
            name = simulated.BACKEND if backend == "sim" else backend.removesuffix("-shared")
            dist.init_process_group(name, store, wait, world, rank)
            return function(rank)

    return _fork(join, world, limit or 3 * timeout)


def run_alone(function, *, timeout=180, backend=BACKEND):
    """Return `function()` from a child with a device and no process group."""
    _prepare(backend, 1)

    def alone(rank, folder):
        with _on_device(backend, rank):
            return function()

    return _fork(alone, 1, timeout)[0]


def _prepare(backend, world):
    if backend not in BACKENDS:
        raise ValueError(f"the test backend must be one of {BACKENDS}, not {backend!r}")
    if backend == "nccl" and world > GPUS:
        pytest.skip(f"needs {world} GPUs")
    if backend == "nccl-shared" and not GPUS:
        pytest.skip("needs a GPU")
    if backend == "sim":
        if reason := simulated.why_unavailable():
            (pytest.fail if DEVICE_REQUIRED else pytest.skip)(reason)
        simulated.build()  # before the ranks' time starts to run


@contextlib.contextmanager
def _on_device(backend, rank):
    global _device
    if backend == "nccl":
        _device = torch.device("cuda", rank)
        torch.cuda.set_device(_device)
    elif backend == "nccl-shared":
        _device = torch.device("cuda", 0)
        _share_the_first_gpu(rank)
    elif backend == "sim":
        simulated.start()
        _device = simulated.device()
    yield
    simulated.require_no_hazard()


def _share_the_first_gpu(rank):
    """NCCL refuses two ranks of one host on a card, so each passes for a host of its own."""
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    choose, barrier = torch.cuda.set_device, dist.barrier
    choose(0)
    # Frameworks take the card with the local rank's number.
    torch.cuda.set_device = lambda device: choose(0)
    dist.barrier = lambda group=None, async_op=False, **_: barrier(group, async_op, device_ids=[0])


def _fork(target, count, timeout):
    def child(rank, folder):
        # torch rebuilds its thread pool after a fork, and aborts if two threads race to do it.
        torch.set_num_threads(1)
        faulthandler.enable(Path(folder, f"{rank}.crash").open("w"), all_threads=False)  # noqa: SIM115
        try:
            torch.save(target(rank, folder), Path(folder, f"{rank}.pt"))
        except BaseException:
            Path(folder, f"{rank}.error").write_text(traceback.format_exc())
            os._exit(1)
        # Wait for the others, whose last collective may still need this rank's sockets.
        while not all(Path(folder, f"{other}.pt").exists() for other in range(count)):
            time.sleep(0.005)
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=child, args=(rank, folder)) for rank in range(count)]
        try:
            for process in children:
                process.start()
            _await(children, time.monotonic() + timeout)
        finally:
            codes = [process.exitcode for process in children]
            for process in children:
                process.kill()
                process.join()
        if any(code != 0 for code in codes):
            errors = [
                f"rank {p.stem}: {p.read_text()}" for p in sorted(Path(folder).glob("*.error"))
            ]
            crashes = "".join(p.read_text() for p in sorted(Path(folder).glob("*.crash")))
            died = f"ranks hung or died, with exit codes {codes}\n{crashes}"
            # A rank that crashes makes the others raise, which would hide the cause.
            raise RankError("\n".join([*errors, died] if crashes or not errors else errors))
        paths = [Path(folder, f"{rank}.pt") for rank in range(count)]
        return [torch.load(path, map_location="cpu", weights_only=False) for path in paths]


def _await(children, deadline):
    while (alive := [p for p in children if p.is_alive()]) and time.monotonic() < deadline:
        if any(process.exitcode for process in children):
            deadline = min(deadline, time.monotonic() + 0.5)  # time for the others to report
        wait([process.sentinel for process in alive], 0.1)

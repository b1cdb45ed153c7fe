"""Starting local processes, collecting their results, and killing them whatever happens.

`torch.multiprocessing.start_processes` is not enough here. It returns no results and has no
deadline, it reports the first process that it sees exit and not the one that failed first, and in
older versions it waits forever for a rank that ignores SIGTERM.
"""

import importlib
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...errors import FsdpFixError

Task = Callable[[int, Path], Any]  # (rank, a folder that all ranks share) -> result


class Stopped(Exception):
    """A process raised, died or hung."""

    def __init__(self, summary: str, details: str | None = None) -> None:
        super().__init__(summary)
        self.details = details


@dataclass(frozen=True)
class Launcher:
    device: str  # "cpu" or "cuda"
    method: str  # "fork" or "spawn"

    def run(self, task: Task, count: int = 1, deadline: float = math.inf) -> list[Any]:
        """Run `task` in `count` processes, for at most `deadline` seconds."""
        # Pickle it here: multiprocessing's pickler would put the weights in shared memory, and the
        # ranks would then update the same tensors.
        payload = task if self.method == "fork" else _pickled(task)
        context: Any = multiprocessing.get_context(self.method)
        sys.stdout.flush()
        with tempfile.TemporaryDirectory(prefix="fsdpfix-") as name:
            folder, started = Path(name), []
            try:
                for rank in range(count):
                    process = context.Process(target=_main, args=(payload, self, rank, folder))
                    process.start()
                    started.append(process)
                _await(started, time.monotonic() + deadline)
                codes = [process.exitcode for process in started]
            finally:
                for process in started:
                    process.kill()
                    process.join()
            if any(code != 0 for code in codes):
                raise _explain(folder, codes, deadline)
            return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def choose_launcher(count: int, device: str | None, method: str | None) -> Launcher:
    """By default, use GPUs if there is one for each rank, and fork if a trial backward pass works
    in a forked process. Forking is preferred because the task need not be picklable."""
    gpus = torch.cuda.device_count()
    if device not in (None, "cpu", "cuda"):
        raise FsdpFixError(f"device is {device!r}. Give 'cpu', 'cuda' or None.")
    if device == "cuda" and gpus < count:
        raise FsdpFixError(f"{count} ranks need {count} GPUs, and there are {gpus}. Use the CPU.")
    if method not in (None, "fork", "spawn"):
        raise FsdpFixError(f"start_method is {method!r}. Give 'fork', 'spawn' or None.")
    device = device or ("cuda" if gpus >= count else "cpu")
    if method is None and sys.platform == "linux":
        with suppress(Stopped):  # CUDA and autograd's threads, once started, do not survive a fork
            Launcher(device, "fork").run(partial(_try_backward, device), deadline=60)
            method = "fork"
    return Launcher(device, method or "spawn")


@torch.enable_grad()
def _try_backward(device: str, rank: int, folder: Path) -> None:
    torch.ones(1, device=device, requires_grad=True).sum().backward()


def _pickled(task: Task) -> bytes:
    pickler = importlib.import_module("cloudpickle") if find_spec("cloudpickle") else pickle
    try:
        return pickler.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise FsdpFixError(
            f"The ranks are new processes here, and the arguments cannot be sent to them: {error}. "
            "Define the functions at the top level of a module, or install cloudpickle."
        ) from error


def _main(payload: Task | bytes, launcher: Launcher, rank: int, folder: Path) -> None:
    """The body of a child process. It leaves its result or its error in a file in `folder`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    code = 0
    try:
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        if launcher.device == "cuda":
            torch.cuda.set_device(rank)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        task = pickle.loads(payload) if isinstance(payload, bytes) else payload
        (folder / f"{rank}.result").write_bytes(pickle.dumps(task(rank, folder)))
    except BaseException as error:
        report = time.time(), rank, f"{type(error).__name__}: {error}", traceback.format_exc()
        # Rename it when it is complete, since the parent may kill this process at any time.
        (folder / f"{rank}.tmp").write_bytes(pickle.dumps(report))
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.error")
        code = 1
    sys.stdout.flush()
    os._exit(code)  # a clean exit would wait for collectives that a failure left open


def as_rank(task: Task, device: str, count: int, timeout: float, rank: int, folder: Path) -> Any:
    """Run `task` in a process group of `count` ranks. `timeout` limits one collective."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if loopback:
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.setdefault("FSDPFIX_DEBUG", "1")  # ranks out of step raise instead of hanging
    backend = "nccl" if device == "cuda" else "gloo"
    store, limit = dist.FileStore(f"{folder}/store", count), timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, timeout=limit, world_size=count, rank=rank)
    result = task(rank, folder)
    store.set(f"done {rank}", "")  # the others' last collective may still need this rank's sockets
    store.wait([f"done {other}" for other in range(count)], limit)
    return result


def _await(processes: Sequence[Any], deadline: float) -> None:
    """Wait until all the processes have ended, one has failed, or the deadline has passed."""
    while time.monotonic() < deadline and any(each.is_alive() for each in processes):
        if any(each.exitcode for each in processes):
            deadline = min(deadline, time.monotonic() + 0.5)  # time for the others to report
        wait([each.sentinel for each in processes if each.is_alive()], 0.1)


def _explain(folder: Path, codes: Sequence[int | None], deadline: float) -> Stopped:
    """Name the first failure. The others usually follow from it."""
    reports = sorted(pickle.loads(path.read_bytes()) for path in folder.glob("*.error"))
    reported = {report[1] for report in reports}
    for rank, code in enumerate(codes):
        if code and rank not in reported:
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            return Stopped(f"rank {rank} died with {how}.")
    if not reports:
        return Stopped(f"the ranks hung: they had not finished after {deadline:.0f} seconds.")
    _, rank, summary, details = reports[0]
    if "timed out" in summary.lower():
        summary = f"the ranks hung, each waiting for a different collective. {summary}"
    summary = " ".join(summary.split())
    return Stopped(f"on rank {rank}, {summary}" if len(codes) > 1 else summary, details)

"""Telling a rank that it is alone in a call that needs them all."""

import logging
import os
import threading
import time
import zlib
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch.distributed as dist

from ..errors import FsdpFixError
from . import host_group
from .ranks import Ranks

_VARIABLE, _SECONDS = "FSDPFIX_WAIT_SECONDS", 15
_log = logging.getLogger("fsdpfix")
_EVERY_RANK = (
    "Each holds only its own shards, so every rank must make the call: take it out of "
    "`if rank == 0` or `if is_main_process`."
)


def wait_for_all(ranks: Ranks, call: str) -> None:
    """A barrier that names `call`: in the log after a short wait, and in the error at a timeout."""
    if ranks.size == 1:
        return
    patience = _patience()
    timer = threading.Timer(patience, _log.warning, ["%s Still waiting.", _absent(call, patience)])
    timer.daemon, start = True, time.monotonic()
    timer.start()
    try:
        ranks.maximum([0])
    except RuntimeError as error:
        raise FsdpFixError(f"{_absent(call, time.monotonic() - start)} ({error})") from error
    finally:
        timer.cancel()


def require_all(
    ranks: Ranks, call: str, remedy: str = _EVERY_RANK, *, patient: bool = False
) -> None:
    """For a `call` that scripts often make under `if rank == 0`: rank 0 raises after a short wait.

    The others wait longer for it, since it is the one that logs and uploads. A collective cannot be
    given up, so the ranks count themselves in the process group's store. If it is `patient`,
    rank 0 only logs after the short wait, and raises just before the others would time out.
    """
    if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
        ranks = ranks.shards()
    if ranks.size == 1 or ranks.simulated:
        return
    members = dist.get_process_group_ranks(ranks.groups[0]) if len(ranks.groups) == 1 else "all"
    named = zlib.crc32(repr(members).encode())
    store = dist.PrefixStore(f"fsdpfix/calls/{named}", host_group.default_store())
    limit = host_group.seconds_to_wait(ranks.shard_group, ranks.device)
    if ranks.is_first:
        limit = 0.9 * limit if patient else _patience()
    start, must_log = time.monotonic(), patient and ranks.is_first
    with closing(_lead(store, ranks.size) if ranks.is_first else _follow(store)) as waiting:
        for _ in waiting:
            if (waited := time.monotonic() - start) > limit:
                late = f" If they are only late, set {_VARIABLE} higher."
                late *= ranks.is_first and not patient
                raise FsdpFixError(_absent(call, waited, remedy) + late)
            if must_log and waited > _patience():
                must_log = False
                _log.warning("%s Still waiting.", _absent(call, waited, remedy))
            time.sleep(min(0.001 + waited / 10, 0.2))


# Each meeting has a number of its own, since the store may outlive ranks that died in one.
# `add(key, 0)` reads a key without waiting for it.


def _lead(store: Any, size: int) -> Generator[None, None, None]:
    number = store.add("latest", 1)
    while store.add(f"{number}/present", 0) < size - 1:
        yield
    store.add(f"{number}/over", 1)


def _follow(store: Any) -> Generator[None, None, None]:
    joined = 0
    try:
        while True:
            latest = store.add("latest", 0)
            if joined and store.add(f"{joined}/over", 0):
                return
            if latest != joined and not store.add(f"{latest}/over", 0):
                store.add(f"{(joined := latest)}/present", 1)
            yield
    except GeneratorExit:
        store.add(f"{joined}/present", -1)
        raise


def _patience() -> float:
    try:
        return float(os.environ.get(_VARIABLE, _SECONDS))
    except ValueError:
        raise FsdpFixError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}. Give a number.") from None


def _absent(call: str, waited: float, remedy: str = _EVERY_RANK) -> str:
    rank = dist.get_rank()
    return f"Rank {rank} called {call}, and after {waited:.0f} s some other rank has not. {remedy}"

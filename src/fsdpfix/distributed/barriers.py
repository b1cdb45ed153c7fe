"""Waiting for the other ranks in a call that needs them all, and saying which are missing."""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from ..errors import FsdpFixError, listed
from . import cpu_group
from .ranks import Ranks

_VARIABLE, _SECONDS = "FSDPFIX_WAIT_SECONDS", 15
_log = logging.getLogger("fsdpfix")
_EVERY_RANK = (
    "Each holds only its own shards, so every rank must make the call: take it out of "
    "`if rank == 0` or `if is_main_process`."
)


def wait_for_all(ranks: Ranks, call: str) -> None:
    """A barrier that names `call`: in the log after a short wait, and in the error at a timeout."""
    if ranks.size == 1 or ranks.simulated:
        return
    with _arrived(ranks, call, _EVERY_RANK) as (_, absent):
        try:
            ranks.maximum([0])
        except RuntimeError as error:
            raise FsdpFixError(f"{absent()} ({error})") from error


def require_all(ranks: Ranks, call: str, remedy: str = _EVERY_RANK) -> None:
    """The same, for a `call` that scripts often make under `if rank == 0`.

    The others may then be in a collective of their own, which ours must not be matched with. So the
    ranks count themselves in the process group's store, and give up just before that would.
    """
    if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
        ranks = ranks.shards()
    if ranks.size == 1 or ranks.simulated:
        return
    limit = cpu_group.seconds_to_wait(ranks.shard_group, ranks.device)
    limit, start = max(0.9 * limit, limit - 5), time.monotonic()
    with (
        _arrived(ranks, call, remedy) as (store, absent),
        closing(_lead(store, ranks.size) if ranks.is_first else _follow(store)) as waiting,
    ):
        for _ in waiting:
            if (waited := time.monotonic() - start) > limit:
                raise FsdpFixError(absent())
            time.sleep(min(0.001 + waited / 10, 0.2))


@contextmanager
def finishing_together(ranks: Ranks, action: str) -> Iterator[None]:
    """Leave only once all ranks have run the body, or raise if it failed on one.

    Unlike `raise_on_all_ranks`, the body may have collectives: a rank that fails does not wait.
    """
    if ranks.size == 1 or ranks.simulated:
        yield
        return
    store = dist.PrefixStore(ranks.gather(os.urandom(8).hex())[0], cpu_group.default_store())
    try:
        yield
    except Exception as error:
        store.set("cause", f"on rank {dist.get_rank()}. {type(error).__name__}: {error}")
        store.add("failed", 1)
        raise
    store.add("done", 1)
    limit = time.monotonic() + cpu_group.seconds_to_wait(ranks.shard_group, ranks.device)
    while store.add("done", 0) < ranks.size:
        if store.add("failed", 0):
            raise FsdpFixError(f"Cannot {action} {store.get('cause').decode()}")
        if time.monotonic() > limit:
            raise FsdpFixError(
                f"Cannot {action}. A rank did not finish within the group's timeout."
            )
        time.sleep(0.005)


@contextmanager
def _arrived(ranks: Ranks, call: str, remedy: str) -> Iterator[tuple[Any, Callable[[], str]]]:
    """Note that this rank waits. Yield the store, and a function that says for whom."""
    is_world = ranks.size == dist.get_world_size()
    members = dist.get_process_group_ranks(dist.group.WORLD if is_world else ranks.shard_group)
    named = zlib.crc32(repr(members).encode())
    store = dist.PrefixStore(f"fsdpfix/calls/{named}", cpu_group.default_store())
    rank, start = dist.get_rank(), time.monotonic()

    def absent() -> str:
        missing = []
        with suppress(RuntimeError):  # the store has gone with the rank that served it
            missing = [str(n) for n in members if n != rank and not store.add(f"waits/{n}", 0)]
        who = f"rank {listed(missing)}" if missing else "some other rank"
        waited = time.monotonic() - start
        return f"Rank {rank} called {call}, and after {waited:.0f} s {who} has not. {remedy}"

    def watch() -> None:
        """Ranks that meet in good time write nothing: the store may be a file on a full disk."""
        if over.wait(patience / 2):
            return
        with suppress(RuntimeError):
            store.add(f"waits/{rank}", 1)
        if not over.wait(patience / 2):
            _log.warning("%s Still waiting.", absent())
        over.wait()
        with suppress(RuntimeError):
            store.add(f"waits/{rank}", -1)

    patience, over = _patience(), threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield store, absent
    finally:
        over.set()
        watcher.join()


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

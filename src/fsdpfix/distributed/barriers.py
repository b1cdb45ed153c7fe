"""Monitored barriers: waiting for the other ranks, and naming those that do not come."""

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
    """A barrier at the start of `call`. It names the call and the missing ranks in the log after a
    short wait, and in the error if the process group times out."""
    if ranks.size == 1 or ranks.simulated:
        return
    with _monitored(ranks, call, _EVERY_RANK) as (_, who_is_absent):
        try:
            ranks.maximum([0])
        except RuntimeError as error:
            raise FsdpFixError(f"{who_is_absent()} ({error})") from error


def require_all(ranks: Ranks, call: str, remedy: str = _EVERY_RANK) -> None:
    """Like `wait_for_all`, for a `call` that scripts often make under `if rank == 0`.

    The other ranks may then be in an unrelated collective, which a collective of ours would be
    matched with. So the ranks count themselves in the process group's store instead. They give up
    just before the group's timeout, so that this error comes before the others' less helpful one.
    """
    if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
        ranks = ranks.shards()
    if ranks.size == 1 or ranks.simulated:
        return
    limit = cpu_group.seconds_to_wait(ranks.shard_group, ranks.device)
    limit, start = max(0.9 * limit, limit - 5), time.monotonic()
    with (
        _monitored(ranks, call, remedy) as (store, who_is_absent),
        closing(_lead(store, ranks.size) if ranks.is_first else _follow(store)) as waiting,
    ):
        for _ in waiting:
            if (waited := time.monotonic() - start) > limit:
                raise FsdpFixError(who_is_absent())
            time.sleep(min(0.001 + waited / 10, 0.2))


@contextmanager
def finishing_together(ranks: Ranks, action: str) -> Iterator[None]:
    """Leave only once all ranks have run the body, or raise if it failed on one.

    Unlike that of `Ranks.raise_on_all_ranks`, the body may have collectives. A rank that fails
    writes the cause to the store and raises at once, without a collective of its own.
    """
    if ranks.size == 1 or ranks.simulated:
        yield
        return
    store = dist.PrefixStore(ranks.gather(os.urandom(8).hex())[0], cpu_group.default_store())
    try:
        yield
    except Exception as error:
        own = f"{type(error).__name__}: {error}"
        # A rank that failed earlier may have cleared up what this one was still writing to.
        if store.add("failed", 0) and not (cause := store.get("cause").decode()).endswith(own):
            raise FsdpFixError(f"Cannot {action} {cause}") from error
        store.set("cause", f"on rank {dist.get_rank()}. {own}")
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
def _monitored(ranks: Ranks, call: str, remedy: str) -> Iterator[tuple[Any, Callable[[], str]]]:
    """Watch over a wait from a second thread, which logs a warning if it is long.

    Yield a store for these ranks, and a function that says which of them have not arrived.
    """
    is_world = ranks.size == dist.get_world_size()
    members = dist.get_process_group_ranks(dist.group.WORLD if is_world else ranks.shard_group)
    group_key = zlib.crc32(repr(members).encode())
    store = dist.PrefixStore(f"fsdpfix/calls/{group_key}", cpu_group.default_store())
    rank, start = dist.get_rank(), time.monotonic()

    def who_is_absent() -> str:
        missing = []
        with suppress(RuntimeError):  # the store has gone with the rank that served it
            missing = [str(n) for n in members if n != rank and not store.add(f"waits/{n}", 0)]
        who = f"rank {listed(missing)}" if missing else "some other rank"
        waited = time.monotonic() - start
        return f"Rank {rank} called {call}, and after {waited:.0f} s {who} has not. {remedy}"

    def watch() -> None:
        """Tell the other ranks that this one is waiting, and then warn. Ranks that arrive in good
        time write nothing, since the store may be a file on a full disk."""
        if done.wait(patience / 2):
            return
        with suppress(RuntimeError):
            store.add(f"waits/{rank}", 1)
        if not done.wait(patience / 2):
            _log.warning("%s Still waiting.", who_is_absent())
        done.wait()
        with suppress(RuntimeError):
            store.add(f"waits/{rank}", -1)

    patience, done = _seconds_before_warning(), threading.Event()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield store, who_is_absent
    finally:
        done.set()
        watcher.join()


# A barrier in the store. The first rank opens a round, the others count themselves as present, and
# the first rank closes it once all are. Each round has a number of its own, since the store may
# outlive ranks that died or gave up in an earlier one. Both functions yield while they must wait.
# `add(key, 0)` reads a key without blocking until it exists.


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
    except GeneratorExit:  # this rank has given up
        store.add(f"{joined}/present", -1)
        raise


def _seconds_before_warning() -> float:
    try:
        return float(os.environ.get(_VARIABLE, _SECONDS))
    except ValueError:
        raise FsdpFixError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}. Give a number.") from None

"""Telling a rank that it is alone in a call that needs them all.

A collective cannot tell: it would wait in silence, or pair with the other ranks' next one. So the
ranks first count themselves in the process group's store.
"""

import logging
import os
import time
import zlib

import torch.distributed as dist

from ..errors import FsdpFixError
from . import host_group
from .ranks import Ranks

_VARIABLE, _SECONDS = "FSDPFIX_WAIT_SECONDS", 15
_log = logging.getLogger("fsdpfix")


def wait_for_all(ranks: Ranks, call: str, *, usually_alone: bool = False) -> None:
    """Return once every rank has made `call`. Warn after a short wait, and raise after a timeout.

    If scripts make the call `usually_alone`, under `if rank == 0`, rank 0 raises after the short
    wait. The others still wait for it, since it is the one that logs and uploads.
    """
    if ranks.size == 1 or ranks.simulated:
        return
    members = [dist.get_process_group_ranks(group) for group in ranks.groups]
    if len(members) > 1 and ranks.size != dist.get_world_size():
        return wait_for_all(ranks.shards(), call, usually_alone=usually_alone)
    named = zlib.crc32(repr(members[0] if len(members) == 1 else "all").encode())
    store, key = host_group.default_store(), f"fsdpfix/calls/{named}"
    patience, limit = _patience(), host_group.seconds_to_wait(ranks.shard_group, ranks.device)
    limit = min(limit, patience) if usually_alone and ranks.is_first else limit
    start, count, warned = time.monotonic(), store.add(key, 1), False
    goal = -(-count // ranks.size) * ranks.size  # the count runs on from call to call
    while count < goal:
        waited = time.monotonic() - start
        if waited > limit and int(store.compare_set(key, str(count), str(count - 1))) < count:
            remedy = f" If they are only late, set {_VARIABLE} higher." * (limit == patience)
            raise FsdpFixError(_absent(call, goal - count, ranks, waited) + remedy)
        if waited > patience and not warned and limit > patience:
            _log.warning("%s Still waiting.", _absent(call, goal - count, ranks, waited))
            warned = True
        time.sleep(min(0.001 + waited / 10, 0.2))
        count = store.add(key, 0)


def _patience() -> float:
    try:
        return float(os.environ.get(_VARIABLE, _SECONDS))
    except ValueError:
        raise FsdpFixError(f"{_VARIABLE} is {os.environ[_VARIABLE]!r}. Give a number.") from None


def _absent(call: str, count: int, ranks: Ranks, waited: float) -> str:
    return (
        f"Rank {dist.get_rank()} called {call}, and after {waited:.0f} s {count} of the "
        f"{ranks.size} ranks have not. Each holds only its own shards, so every rank must make the "
        "call: take it out of `if rank == 0` or `if is_main_process`."
    )

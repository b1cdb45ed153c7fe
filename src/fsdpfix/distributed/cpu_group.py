"""A gloo group beside an accelerator's process group, for numbers that only the CPU needs.

Reading the result of a collective on the device is a host sync: it waits for every kernel before
it. These groups are made without `new_group`, which ranks outside a sub-mesh would have to call
too.
"""

import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import warn

_TRIAL = timedelta(seconds=10)
_LONG = timedelta(hours=24)
_TORCHS_DEFAULTS = timedelta(minutes=10), timedelta(minutes=30)  # NCCL's, and other backends'


@dataclass(frozen=True)
class _Groups:
    """Two gloo groups of the same ranks, since older torch cannot change a group's timeout."""

    usual: Any  # waits as long as the device's group does
    long: Any  # for waits on a rank that is loading or saving


_made: "WeakKeyDictionary[Any, _Groups | None]" = WeakKeyDictionary()
_registered: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()  # `for_objects`' group, by world


def beside(group: Any, device: torch.device) -> _Groups | None:
    """The gloo groups beside `group`, made by the first call, which is a collective.

    None, on every rank, if `group` is on the CPU itself or is fake, or if gloo cannot connect.
    """
    if device.type == "cpu" or dist.get_backend(group) == "fake":
        return None
    if group not in _made:
        _made[group] = _make(group, device)
    return _made[group]


def for_objects(group: Any, device: torch.device) -> Any:
    """A group with the ranks of `group` for torch's gather and scatter of objects: gloo if
    possible.

    For those calls NCCL connects pairs of ranks, which takes memory that a full device does not
    have.
    """
    if group.size() != dist.get_world_size() or not beside(group, device):
        return group
    if (world := dist.group.WORLD) not in _registered:
        _registered[world] = dist.new_group(backend="gloo", timeout=_LONG)
    return _registered[world]


def maximum(values: list[int], group: Any, device: torch.device, long_timeout: bool) -> list[int]:
    """The largest of each value over `group`, whose own tensors are on `device`."""
    if groups := beside(group, device):
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        return _reduce(groups.long if long_timeout else groups.usual, tensor).tolist()
    return _maximum_on_device(values, group, device)


def _maximum_on_device(values: list[int], group: Any, device: torch.device) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return values if dist.get_backend(group) == "fake" else tensor.tolist()


def _reduce(gloo: Any, tensor: Tensor) -> Tensor:
    """All-reduce `tensor` in place with MAX, in log2(ranks) exchanges.

    gloo's own all-reduce is a ring, which takes two exchanges for each rank. Here a rank's value
    may be counted twice, which does not change a maximum.
    """
    rank, size, other = gloo.rank(), gloo.size(), torch.empty_like(tensor)
    for distance in (2**power for power in range((size - 1).bit_length())):
        receiving = gloo.recv([other], (rank - distance) % size, 0)
        gloo.send([tensor], (rank + distance) % size, 0).wait()
        receiving.wait()
        torch.maximum(tensor, other, out=tensor)
    return tensor


def _make(group: Any, device: torch.device) -> _Groups | None:
    """Connect the ranks of `group`. A trial with a short timeout comes first, so that a network on
    which gloo does not work costs seconds, and not the group's full timeout."""
    proposed = [secrets.randbits(62), _short_of_sockets(group.size())]
    token, short = _maximum_on_device(proposed, group, device)
    if short:
        _warn("a rank may open too few files", "Raise `ulimit -n`.")
        return None

    def connect(name: str, limit: timedelta) -> Any:
        store = dist.PrefixStore(f"fsdpfix/{token}/{name}", default_store())
        return dist.ProcessGroupGloo(store, group.rank(), group.size(), limit)

    failure = trial = None
    try:
        trial = connect("trial", _TRIAL)
        _reduce(trial, torch.zeros(1, device="cpu"))
    except (AttributeError, RuntimeError) as error:
        failure = str(error)
    (failed,) = _maximum_on_device([failure is not None], group, device)
    del trial  # only now, when no rank is still using it
    if failed:
        _warn(failure or "another rank failed", "Name an interface in GLOO_SOCKET_IFNAME.")
        return None
    usual = _timeout(group, device)
    return _Groups(connect("usual", usual), connect("long", max(usual, _LONG)))


def _short_of_sockets(ranks: int) -> bool:
    """Whether two gloo groups would come near the limit on open files, at which gloo aborts the
    process. Each group has a socket for each rank, and a few more."""
    if os.name != "posix":
        return False
    free = os.sysconf("SC_OPEN_MAX") - len(os.listdir("/dev/fd"))
    return 2 * (ranks + 8) > free / 2  # half is left to the user


def _warn(cause: str, remedy: str) -> None:
    warn(
        f"gloo cannot connect the ranks ({cause}). Training is still correct, but each step "
        "waits for the device, and a slow load or save must end within the process group's "
        f"timeout. {remedy}"
    )


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def seconds_to_wait(group: Any, device: torch.device) -> float:
    return _timeout(group, device).total_seconds()


def inherit_timeout(groups: Iterable[Any], device: torch.device) -> None:
    """Raise the timeout of `groups` to that of the world, unless the user has set theirs. torch
    gives each axis of a mesh its default timeout, however long the world's is."""
    if not carries(dist.group.WORLD, device.type):
        return
    wanted = _timeout(dist.group.WORLD, device)
    for group in groups:
        if (limit := _timeout(group, device)) in _TORCHS_DEFAULTS and limit < wanted:
            backend = group._get_backend(device)
            private = getattr(backend, "_set_default_timeout", None)
            (private or getattr(backend, "set_timeout", id))(wanted)


def _timeout(group: Any, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", _LONG)  # not every backend exposes it


def carries(group: Any, device_type: str) -> bool:
    """Whether `group` has a backend for tensors on such a device."""
    return f"{device_type}:" in dist.get_backend_config(group)


def is_gloo(group: Any, device_type: str) -> bool:
    return f"{device_type}:gloo" in dist.get_backend_config(group)

"""The ranks that train a model, their device, and the small collectives among them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import FsdpFixError
from . import cpu_group


@dataclass(frozen=True)
class Ranks:
    """The ranks that train one model."""

    groups: tuple[Any, ...]  # a collective on each of these in turn reaches them all
    shard_group: Any  # the ranks that hold the other shards of this rank's replica
    device: torch.device  # where a tensor must be to be sent
    replica: int = 0  # which replica this rank belongs to, under hybrid sharding
    is_model_parallel: bool = False  # if so, even different replicas must run the same units

    @classmethod
    def of_group(cls, group: Any = None) -> "Ranks":
        """The ranks of one process group; by default, of all."""
        group = group or dist.group.WORLD
        return cls((group,), group, current_device(_default_device_type(group)))

    @classmethod
    def of_mesh(cls, mesh: Any) -> "Ranks":
        axes = tuple(mesh.get_group(axis) for axis in range(mesh.ndim))
        everyone = mesh.ndim > 1 and mesh.mesh.flatten().tolist() == [*range(dist.get_world_size())]
        return cls(
            groups=(dist.group.WORLD,) if everyone else axes,
            shard_group=axes[-1],
            device=current_device(mesh.device_type),
            replica=mesh.get_local_rank(0) if mesh.ndim > 1 else 0,
        )

    @property
    def size(self) -> int:
        return torch.Size(group.size() for group in self.groups).numel()

    @property
    def is_first(self) -> bool:
        return all(group.rank() == 0 for group in self.groups)

    @property
    def position(self) -> int:
        """This rank's place in what `gather` returns."""
        position = 0
        for group in self.groups:
            position = position * group.size() + group.rank()
        return position

    @property
    def simulated(self) -> bool:
        """Whether the process group is torch's fake one, which moves no data."""
        return bool(self.groups) and dist.get_backend(self.shard_group) == "fake"

    def shards(self) -> "Ranks":
        """The ranks that must agree on what to all-gather: those of this rank's replica, or all
        under tensor or expert parallelism."""
        if self.is_model_parallel:
            return self
        return Ranks((self.shard_group,), self.shard_group, self.device)

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        for group in self.groups:
            dist.all_reduce(tensor, op, group)

    def mean(self, value: Any) -> Tensor:
        """The mean of a number or a tensor over the ranks, on `device`."""
        self.all_reduce(total := torch.as_tensor(value).detach().to(self.device, copy=True))
        return total / self.size

    @property
    def cpu_groups(self) -> list[Any]:
        """Those of `groups` that have a gloo group beside them: see `cpu_group`."""
        groups = self.groups if self.size > 1 else ()
        return [group for group in groups if cpu_group.beside(group, self.device)]

    def maximum(self, values: Sequence[int], *, long_timeout: bool = False) -> list[int]:
        """The largest of each value over the ranks.

        The ranks all have the same `x` exactly if `maximum([x, -x]) == [x, -x]`, which is how
        callers compare a value in one collective.

        With `cpu_groups` it causes no host sync, and `long_timeout` waits a day or more in place of
        the process group's timeout.
        """
        values = list(values)
        for group in self.groups if values and self.size > 1 else ():
            values = cpu_group.maximum(values, group, self.device, long_timeout)
        return values

    def cpu_barrier(self, *, long_timeout: bool = False) -> None:
        """A barrier on `cpu_groups`. Without any, it does nothing."""
        for group in self.cpu_groups:
            cpu_group.maximum([0], group, self.device, long_timeout)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Return the first rank's value of `tensor`, which is left as it is.

        Of the other ranks' tensors only the shape and dtype count.
        """
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        if self.is_first or self.simulated:
            value.copy_(tensor.detach())
        raw = value.view(-1).view(torch.uint8)  # backends differ in the dtypes that they take
        for group in self.groups:
            dist.broadcast(raw, dist.get_global_rank(group, 0), group)
        return value

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, the first rank's first. Values are pickled."""
        values = [value]
        if self.simulated:
            return values
        for group in reversed(self.groups):
            per_rank: list[Any] = [None] * group.size()
            dist.all_gather_object(per_rank, values, group)
            values = [item for items in per_rank for item in items]
        return values

    @contextmanager
    def raise_on_all_ranks(self, action: str) -> Iterator[None]:
        """Turn an exception on any rank into the same `FsdpFixError` on all.

        The body may be slow. It must run no collective after a point where only some ranks can
        fail.
        """
        self.cpu_barrier()  # a rank that never comes gets only the usual timeout
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        if not self.maximum([failure is not None], long_timeout=True)[0]:
            return
        text = None
        if failure is not None:
            ours = isinstance(failure, FsdpFixError)
            text = str(failure) if ours else f"{type(failure).__name__}: {failure}"
        reports = self.gather(text)
        rank = next(index for index, report in enumerate(reports) if report is not None)
        where = "" if len(set(reports)) == 1 else f" on rank {rank}"
        raise FsdpFixError(f"Cannot {action}{where}. {reports[rank]}") from failure


def _default_device_type(group: Any = None) -> str:
    """The accelerator, unless there is none or the process group is gloo alone."""
    if dist.get_backend(group) == "gloo":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    accelerator = getattr(torch, "accelerator", None)
    if accelerator is not None and accelerator.is_available():
        return accelerator.current_accelerator().type
    return "cpu"


def device_type_for(model: Any, group: Any = None) -> str:
    """Where to shard `model`, unless the user says. Every rank of `group` must call this."""
    default = _default_device_type(group)
    if default != "cpu":
        return default
    params = model.parameters() if isinstance(model, torch.nn.Module) else ()
    held = {param.device.type for param in params} - {"cpu", "meta"}
    ranks = Ranks.of_group(group)
    if not ranks.maximum([bool(held)])[0]:
        return default
    device_type = min(set().union(*ranks.gather(held)))
    if not cpu_group.carries(group, device_type):
        raise FsdpFixError(
            f"The model is on {device_type}, but the process group's backend, "
            f"{dist.get_backend(group)}, cannot send {device_type} tensors. Start the process "
            "group with that device's backend, or call model.cpu() to train on the CPU."
        )
    return device_type


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    api = getattr(torch, device_type)
    if dist.is_initialized() and not api.is_initialized():
        # Nobody has chosen a device. Choose as a DeviceMesh would, or all ranks take the first.
        api.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank())) % api.device_count())
    return torch.device(device_type, api.current_device())


def require_process_group(caller: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise FsdpFixError(
            f"{caller} needs a process group, and there is none. Launch with torchrun and call "
            "torch.distributed.init_process_group() first."
        )

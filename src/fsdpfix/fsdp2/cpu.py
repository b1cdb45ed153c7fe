"""What only CPU ranks run: prefetching without streams, and all-gathers without a copy-out."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from ..compat import tensors
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .step import Step

_LARGE = 2**17  # bytes of a shard that is worth a message of its own
_TAG = 0x46534450  # keeps our messages apart from the user's


class Prefetcher:
    """Prefetches the block that came next in the last step on which all ranks agreed.

    On a GPU, FSDP2's streams overlap an all-gather with computation. On CPU it waits for each at
    once. This goes by all-gathers and not by calls, since ranks need to agree only on those.
    """

    def __init__(self, step: "Step") -> None:
        # A simulation stands for GPUs, and debugging names the unit that a rank is about to run.
        active = step.ranks.device.type == "cpu" and not (step.ranks.simulated or step.order.debug)
        self._step, self._blocks = step, step.by_kind["block"] if active else []
        self._numbers = {group: at for at, group in enumerate(self._blocks)}
        self._latest: int | None = None

    def __contains__(self, group: ParamGroup) -> bool:
        """Its all-gathers are asynchronous, which is all that FSDP2's backward prefetch needs."""
        return group in self._numbers

    def begin_forward(self) -> None:
        self._latest = None

    def after_all_gather(self, group: ParamGroup) -> None:
        index, order = self._numbers.get(group), self._step.order
        if index is None or not self._step.forward or order.is_joining or tensors.in_backward():
            return
        # A step back is a loop, as in `generate`, and each loop has a last turn.
        if self._latest is not None and self._latest < index:
            order.note_pair(self._latest, index)
        self._latest = index
        if (following := order.pairs.get(index)) is not None:
            self._blocks[following].prefetch()


def all_gather_large(step: "Step") -> None:
    """Send each large shard straight into the other ranks' unsharded parameters.

    FSDP2 and gloo each pass an all-gather through a buffer of their own, and those copies take
    longer than the sending.
    """
    if step.ranks.device.type != "cpu" or step.ranks.simulated:
        return
    in_flight: list[Any] = []
    with tensors.lasting_tensors():
        for group in step.groups:
            least = _LARGE * group.shard_group.size()
            large = [p for p in group.params if p.unsharded_bytes >= least and p.is_plain]
            if large := [param for param in large if not param.cached]:
                step.order.before_all_gather(group)
            earlier, in_flight = in_flight, []
            for param in large:
                in_flight += _send_and_receive(*param.all_gather_buffers(), group.shard_group)
                param.cached = True
            for work in earlier:
                work.wait()
    for work in in_flight:
        work.wait()


def _send_and_receive(mine: Tensor, parts: Tensor, group: Any) -> list[Any]:
    works = []
    for rank, part in enumerate(parts):
        if rank != group.rank():
            peer = dist.get_global_rank(group, rank)
            works += [dist.irecv(part, peer, group, _TAG), dist.isend(mine, peer, group, _TAG)]
    parts[group.rank()].copy_(mine)
    return works

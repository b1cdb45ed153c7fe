"""What only CPU ranks run: all-gathers of large shards without gloo's copies."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from ..compat import tensors

if TYPE_CHECKING:
    from .runtime import Runtime

_LARGE = 2**17  # bytes of a shard that is worth a message of its own
_TAG = 0x46534450  # keeps our messages apart from the user's


def all_gather_large(step: "Runtime") -> None:
    """Send each large shard straight into the other ranks' unsharded parameters.

    gloo passes an all-gather through a buffer of its own, and that copy takes longer than the
    sending.
    """
    if step.ranks.device.type != "cpu" or step.ranks.simulated:
        return
    in_flight: list[Any] = []
    with tensors.outside_inference_mode():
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

"""An all-gather of plain shards, with little work for the host.

It sends the bytes that FSDP2's does, on the same streams. FSDP2's works out each parameter's
sizes, views and dtypes anew for every call, which takes several times as long as the launches.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors
from . import params as batched
from .param import Param


class AllGather:
    """Making one starts it. Until `finish`, nothing may write to the shards.

    `streams` are FSDP2's two, for the copy-in and the collective, or none for the current one.
    """

    def __init__(
        self, params: Sequence[Param], group: Any, streams: Sequence[Any], async_op: bool
    ) -> None:
        self._params, self._streams = params, streams
        device = params[0].inner.device
        self._api = api = getattr(torch, device.type)
        self.event: Any = None  # follows the last use of the buffer
        with tensors.lasting_tensors():
            with api.stream(streams[0]) if streams else nullcontext():
                shards, dtype = batched.all_gather_inputs(params, device)
                self._sizes = list(map(Tensor.numel, shards))
                self._buffer = torch.empty(
                    group.size(), sum(self._sizes), dtype=dtype, device=device
                )
                mine = self._buffer[group.rank()]
                tensors.copy_each(mine.split_with_sizes(self._sizes), shards)
                del shards  # a copy on the device goes back to this stream
            if streams:
                streams[1].wait_stream(streams[0])
            with api.stream(streams[1]) if streams else nullcontext():
                self._work = tensors.all_gather(self._buffer.view(-1), mine, group, async_op)
                self.event = streams[1].record_event() if streams else None

    def wait(self) -> None:
        """Make the current stream follow the collective."""
        if self.event is not None:
            self._api.current_stream().wait_event(self.event)
        if self._work is not None:
            self._work.wait()

    def finish(self) -> None:
        """Fill the unsharded parameters. The streams must wait for `event` before this is freed."""
        self.wait()
        with tensors.lasting_tensors():
            outputs = [param.output or param.make_output() for param in self._params]
            for output in outputs:
                if output.storage.nbytes() != output.nbytes:
                    output.storage.resize_(output.nbytes)
            # A parameter that is cut along another dimension arrives in the wrong order.
            rows = [
                each.rows if each.strided is None else torch.empty_like(each.rows)
                for each in outputs
            ]
            as_bytes = self._buffer.dtype == torch.uint8
            out = [each.view(torch.uint8) for each in rows] if as_bytes else rows
            torch.split_with_sizes_copy(self._buffer, self._sizes, 1, out=out)
            for output, arrived in zip(outputs, rows, strict=True):
                if output.strided is not None:
                    output.strided.copy_(arrived.view_as(output.strided))
        if self._streams:
            self.event = self._api.current_stream().record_event()

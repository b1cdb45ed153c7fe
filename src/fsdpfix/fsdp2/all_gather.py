"""An all-gather of plain shards, in one collective and with little work for the host.

FSDP2 copies a unit's shards into one buffer, all-gathers that, and copies each parameter out again
on the compute stream. Here the base's weights arrive straight in the unsharded parameters. Only
adapters, which are many and small, and weights cut along another dimension than the first go
through such a staging buffer, as one more tensor of the same coalesced collective.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors
from . import params as batched
from .param import Param


class AllGather:
    """Making one starts it. Until `finish`, nothing may write to the shards.

    The parameters `in_place` must have their memory, and `stream` must follow its last use. None
    means the current stream.
    """

    def __init__(
        self,
        in_place: Sequence[Param],
        staged: Sequence[Param],
        group: Any,
        stream: Any,
        async_op: bool,
    ) -> None:
        self._staged, self._stream = staged, stream
        params = [*in_place, *staged]
        self._device = device = params[0].inner.device
        with tensors.on_stream(stream), tensors.lasting_tensors():
            shards, dtype = batched.all_gather_inputs(params, device)
            inputs = [
                each if each.dtype is dtype else each.to(dtype) for each in shards[: len(in_place)]
            ]
            outputs = batched.all_gather_outputs(in_place, dtype)
            if staged:
                inputs.append(self._stage(shards[len(in_place) :], dtype, group))
                outputs.append(self._buffer.view(-1))
            self._work = tensors.all_gather_each(outputs, inputs, group, async_op)
            self._event = None if stream is None else stream.record_event()

    def _stage(self, shards: list[Tensor], dtype: torch.dtype, group: Any) -> Tensor:
        self._sizes = list(map(Tensor.numel, shards))
        self._buffer = shards[0].new_empty(group.size(), sum(self._sizes), dtype=dtype)
        mine = self._buffer[group.rank()]
        tensors.copy_each(mine.split_with_sizes(self._sizes), shards)
        return mine

    def wait(self) -> None:
        """Make the current stream follow the collective."""
        if self._event is not None:
            tensors.current_stream(self._device).wait_event(self._event)
        if self._work is not None:
            self._work.wait()

    def finish(self) -> None:
        """After this, the current stream may read the unsharded parameters."""
        self.wait()
        if self._staged:
            self._copy_out()
            if self._stream is not None:  # which gets the staging buffer's memory back
                self._stream.wait_stream(tensors.current_stream(self._device))

    def _copy_out(self) -> None:
        with tensors.lasting_tensors():
            outputs = [param.allocate() for param in self._staged]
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

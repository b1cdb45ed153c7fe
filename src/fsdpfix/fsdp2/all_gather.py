"""An all-gather of plain shards, in one collective and with little work for the CPU.

FSDP2 copies a unit's shards into one buffer, all-gathers that, and copies each parameter out again
on the compute stream. Here the base's weights arrive straight in the unsharded parameters. Only
adapters, which are many and small, and weights sharded along another dimension than the first go
through such a staging buffer, as one more tensor of the same coalesced collective.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import tensors
from ..distributed import cpu_group
from . import batched
from .buffers import Buffer
from .param import Output, Param

_storage, _nbytes = attrgetter("storage"), attrgetter("nbytes")


class Channel(NamedTuple):
    """A process group, and whether it can all-gather several tensors in one collective."""

    group: Any
    device: torch.device
    coalesces: bool

    @classmethod
    def of(cls, group: Any, device: torch.device) -> "Channel":
        """gloo coalesces only tensors on the CPU."""
        return cls(group, device, device.type == "cpu" or not cpu_group.is_gloo(group, device.type))


class AllGather:
    """The constructor starts the all-gather. Until `finish`, nothing may write to the shards.

    Frozen weights get their memory from `buffer`, if there is one and it is free. A `stream` of
    None means the current one.
    """

    def __init__(
        self,
        params: Sequence[Param],
        channel: Channel,
        buffer: Buffer | None,
        stream: Any,
        async_op: bool,
    ) -> None:
        self._stream, self._device = stream, channel.device
        in_place: list[Param] = []
        self._staged: list[Param] = []
        for param in params:
            is_staged = param.dim or param.is_adapter or not channel.coalesces
            (self._staged if is_staged else in_place).append(param)
        overwrites = self._allocate(in_place, buffer)
        with tensors.on_stream(stream), tensors.outside_inference_mode():
            shards, dtype = batched.all_gather_inputs([*in_place, *self._staged], channel.device)
            inputs = tensors.cast_each(shards[: len(in_place)], [dtype] * len(in_place))
            outputs = batched.all_gather_outputs(in_place, dtype)
            if self._staged:
                inputs.append(self._stage(shards[len(in_place) :], dtype, channel.group))
                outputs.append(self._staging.view(-1))
            self._work = tensors.all_gather_each(outputs, inputs, channel.group, async_op)
            self._event = None if stream is None else stream.record_event()
        if overwrites:  # a graph from `create_graph=True` may read that memory at any time
            self.wait()

    def _allocate(self, params: list[Param], buffer: Buffer | None) -> bool:
        """Give each parameter its memory, and make the all-gather's stream wait for the last use of
        that memory. Return whether any had memory already."""
        frozen: list[Output] = []
        others: list[Output] = []
        for param in params:
            output = param.output or param.make_output(allocated=False)
            borrows = not (param.resident or param.shard.requires_grad or output.storage.nbytes())
            (frozen if borrows else others).append(output)
        had_memory = any(output.storage.nbytes() for output in others)
        storages, sizes = list(map(_storage, frozen)), tuple(map(_nbytes, frozen))
        if buffer and frozen and buffer.lend(storages, sizes) and not others:
            if self._stream is not None:
                self._stream.wait_event(buffer.last_use)
        elif params:
            for param in params:
                param.allocate()
            if self._stream is not None:  # the current stream may still use that memory
                self._stream.wait_stream(tensors.current_stream(self._device))
        return had_memory

    def _stage(self, shards: list[Tensor], dtype: torch.dtype, group: Any) -> Tensor:
        self._sizes = list(map(Tensor.numel, shards))
        self._staging = shards[0].new_empty(group.size(), sum(self._sizes), dtype=dtype)
        mine = self._staging[group.rank()]
        tensors.copy_each(mine.split_with_sizes(self._sizes), shards)
        return mine

    def wait(self) -> None:
        """Make the current stream wait for the collective."""
        if self._event is not None:
            tensors.current_stream(self._device).wait_event(self._event)
        if self._work is not None:
            self._work.wait()

    def finish(self) -> None:
        """After this, the current stream may read the unsharded parameters."""
        self.wait()
        if self._staged:
            self._copy_out()
            if self._stream is not None:  # it may reuse the staging buffer's memory next
                self._stream.wait_stream(tensors.current_stream(self._device))

    def _copy_out(self) -> None:
        with tensors.outside_inference_mode():
            outputs = [param.allocate() for param in self._staged]
            # A parameter that is sharded along another dimension arrives in the wrong order.
            rows = [
                each.rows if each.strided is None else torch.empty_like(each.rows)
                for each in outputs
            ]
            as_bytes = self._staging.dtype == torch.uint8
            out = [each.view(torch.uint8) for each in rows] if as_bytes else rows
            torch.split_with_sizes_copy(self._staging, self._sizes, 1, out=out)
            for output, arrived in zip(outputs, rows, strict=True):
                if output.strided is not None:
                    output.strided.copy_(arrived.view_as(output.strided))

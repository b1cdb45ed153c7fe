"""How many bytes of frozen weights `resident="auto"` may keep on this rank.

Note [Spare memory]
~~~~~~~~~~~~~~~~~~~
A rank cannot give up resident weights in the middle of a pass, since it would need the other ranks
to get them back. So each forward pass must know beforehand how much the step will need, and this
file knows only by having measured it:

- A batch is *covered* if the model has finished a step on one that was at least as large in every
  way. For any other batch nothing is kept, by this model or by the others on the device. So that
  step has all the memory that it would have had without `resident`, and is measured in its turn.
- For a covered batch, the budget is what the highest peak so far, resident weights aside, leaves of
  the device. `MARGIN` stays free, for fragmentation and for steps that differ in other ways.

The peak is torch's own counter. It is reset whenever weights are given up, since the old peak would
hide the next one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from operator import ge
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
import torch.distributed as dist

from ..compat import memory
from ..distributed.ranks import Ranks
from ..engine import backward
from ..engine.arguments import Arguments

MARGIN = 0.1  # of the device's capacity
NONE_ON_DEVICE = -1  # a budget of 0, which holds for the other models on the device too
_BYTES_TO_TRAIN = 12  # for each element: two moments and a temporary, which a later step may make


class Batch(NamedTuple):
    """The sizes that a step's memory grows with."""

    kind: tuple[int, ...]  # whether it builds a graph, and each input's number of dimensions
    # Each input's shape; the elements of earlier inputs that await the same backward pass; and the
    # trained elements that this rank holds.
    sizes: tuple[int, ...]

    def covers(self, other: "Batch") -> bool:
        return self.kind == other.kind and all(map(ge, self.sizes, other.sizes))


class _Device:
    """The measurements that all the models on one device share."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device, self._ranks = device, ranks
        self.models: WeakSet[AutoBudget] = WeakSet()
        self.has_pools = False
        self.capacity = float("inf")  # the least so far, as other processes may come and go
        self.need = 0  # the highest peak so far, resident weights aside
        self._most_between_steps = 0  # the most that was in use when a step began, likewise
        self._peak = self.kept = 0  # torch's counter, and the resident bytes, at the last reading
        memory.reset_peak(device)  # loading may have taken more than any step will

    def read(self, *, between_steps: bool = False) -> None:
        now = memory.usage(self._device, self._ranks, has_pools=self.has_pools)
        self.capacity = min(self.capacity, now.capacity)
        if now.peak != self._peak:
            self.need = max(self.need, now.peak - self.kept)
        self._peak = now.peak
        self.count_kept()
        if between_steps and (base := now.used - self.kept) > self._most_between_steps:
            # Whatever the job has allocated for good comes on top of every later peak.
            self.need += base - self._most_between_steps if self._most_between_steps else 0
            self._most_between_steps = base

    def count_kept(self) -> None:
        """Call it whenever weights may have become resident, or been given up."""
        before, self.kept = self.kept, sum(model.kept() for model in self.models)
        if self.kept < before:
            self.forget_peak()

    def forget_peak(self) -> None:
        if self.has_pools:  # what is reserved counts as used
            memory.empty_cache(self._device)
        memory.reset_peak(self._device)
        self._peak = 0


_DEVICES: WeakValueDictionary[torch.device, _Device] = WeakValueDictionary()


class AutoBudget:
    """One model's budget, which `ranks` must agree on. `kept` gives the bytes that the model has
    resident now, and `release` gives them up. `has_pools` says that it uses CUDA graphs."""

    def __init__(
        self, ranks: Ranks, kept: Callable[[], int], release: Callable[[], None], has_pools: bool
    ) -> None:
        self.kept, self.release = kept, release
        self.peers = [dist.get_process_group_ranks(group) for group in ranks.shards().groups]
        shared = _DEVICES.get(ranks.device) or _Device(ranks.device, ranks.size)
        self._shared = _DEVICES[ranks.device] = shared
        shared.models.add(self)
        shared.has_pools |= has_pools
        self._measured: list[Batch] = []  # the largest batches of finished steps
        self._running: list[Batch] = []  # of this step
        self._pending = 0
        self.is_uncovered = False  # whether any batch of this step is not covered

    def before_pass(self, call: Arguments, builds_graph: bool, trained: int, alone: bool) -> int:
        """The budget for a forward pass. It is `alone` if no earlier one awaits a backward pass."""
        shared = self._shared
        shared.read(between_steps=alone)
        inputs = list(backward.tensors_in((call.args, dict(sorted(call.kwargs.items())))))
        shapes = [(tensor.numel(),) if tensor.is_nested else tensor.shape for tensor in inputs]
        sizes = (*(size for shape in shapes for size in shape), self._pending, trained)
        self._running.append(batch := Batch((builds_graph, *map(len, shapes)), sizes))
        self._pending += sum(map(torch.numel, inputs)) * builds_graph
        # A call without tensors gives nothing to go by.
        self.is_uncovered |= not (inputs and any(known.covers(batch) for known in self._measured))
        if any(model.is_uncovered for model in shared.models):
            return NONE_ON_DEVICE
        reserve = shared.need + _BYTES_TO_TRAIN * trained + shared.kept - self.kept()
        return max(0, int(shared.capacity * (1 - MARGIN)) - reserve)

    def before_generate(self) -> int:
        """The budget for `generate`, whose memory its inputs do not tell."""
        self._shared.read()
        return NONE_ON_DEVICE

    def end_step(self) -> None:
        """Every pass since the last call has finished, with its backward pass if it has one."""
        self._shared.read()
        for batch in self._running:
            if not any(known.covers(batch) for known in self._measured):
                self._measured = [batch, *filterfalse(batch.covers, self._measured)]
        self._running, self._pending, self.is_uncovered = [], 0, False

    def forget_step(self) -> None:
        """A step that has failed measures nothing, least of all if it ran out of memory."""
        self._shared.forget_peak()
        self._running, self._pending, self.is_uncovered = [], 0, False

    @contextmanager
    def unmeasured(self) -> Iterator[None]:
        """For `generate` and `gathered`, whose peak has weights in it that a step does not hold."""
        self._shared.read()
        try:
            yield
        finally:
            self._shared.forget_peak()

    def release_others(self) -> None:
        """Give up the resident weights of the other models that are sharded over the same ranks.
        Every one of those ranks must call this."""
        for model in list(self._shared.models):
            if model is not self and model.peers == self.peers:
                model.release()
        self.note_change()

    def note_change(self) -> None:
        """Call it when weights have become resident, or have been given up."""
        self._shared.count_kept()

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

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch

from ..compat import memory
from ..engine.arguments import Arguments

MARGIN = 0.1  # of the device's capacity
_BYTES_TO_TRAIN = 12  # for each element: two moments and a temporary, which a later step may make


class Batch(NamedTuple):
    """The sizes that a step's memory grows with, in elements."""

    inputs: int
    longest: int  # of one sample, since attention may be quadratic in that
    pending: int  # the inputs of earlier forward passes that await the same backward pass
    trained: int  # this rank's share of the parameters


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
    """One model's budget. `kept` gives the bytes that it has resident now, and `release` frees them
    if this rank can do that alone. `has_pools` says that it uses CUDA graphs."""

    def __init__(
        self,
        device: torch.device,
        ranks: int,
        kept: Callable[[], int],
        release: Callable[[], None],
        has_pools: bool,
    ) -> None:
        self.kept, self.release = kept, release
        self._shared = _DEVICES[device] = _DEVICES.get(device) or _Device(device, ranks)
        self._shared.models.add(self)
        self._shared.has_pools |= has_pools
        # The largest batches of finished steps, and those of this one, by whether they train.
        self._measured: dict[bool, list[Batch]] = {False: [], True: []}
        self._running: list[tuple[bool, Batch]] = []
        self._pending = 0
        self._is_measuring = True
        self.is_uncovered = False  # a batch of this step is

    def before_pass(self, call: Arguments, builds_graph: bool, trained: int, alone: bool) -> int:
        """The budget for a forward pass. It is `alone` if no earlier one awaits a backward pass."""
        self._read(between_steps=alone)
        shapes = [tensor.shape for tensor in call.tensors() if not tensor.is_nested]
        longest = max((shape[1:].numel() for shape in shapes), default=0)
        batch = Batch(sum(t.numel() for t in call.tensors()), longest, self._pending, trained)
        self._running.append((builds_graph, batch))
        self._pending += batch.inputs * builds_graph
        self.is_uncovered |= not any(_covers(b, batch) for b in self._measured[builds_graph])
        shared = self._shared
        if any(model.is_uncovered for model in shared.models):
            self._release_others()
            return 0
        reserve = shared.need + _BYTES_TO_TRAIN * trained + shared.kept - self.kept()
        return max(0, int(shared.capacity * (1 - MARGIN)) - reserve)

    def end_step(self) -> None:
        """Every pass since the last call has finished, with its backward pass if it has one."""
        self._read()
        for builds_graph, batch in self._running:
            known = self._measured[builds_graph]
            if not any(_covers(other, batch) for other in known):
                known[:] = [batch, *(other for other in known if not _covers(batch, other))]
        self.forget_step()

    def forget_step(self) -> None:
        """A step that has failed measures nothing."""
        self._running, self._pending, self.is_uncovered = [], 0, False

    def stop_measuring(self) -> None:
        """For `generate` and `gathered`, whose peak has weights in it that a step does not hold."""
        self._read()
        self._release_others()
        self._is_measuring = False

    def resume_measuring(self) -> None:
        if not self._is_measuring:
            self._is_measuring = True
            self._shared.forget_peak()

    def _read(self, *, between_steps: bool = False) -> None:
        self.resume_measuring()
        self._shared.read(between_steps=between_steps)

    def _release_others(self) -> None:
        for model in list(self._shared.models):
            if model is not self and model.kept():
                model.release()
        self.note_change()

    def note_change(self) -> None:
        """Call it when weights have become resident, or have been given up."""
        self._shared.count_kept()


def _covers(larger: Batch, batch: Batch) -> bool:
    return all(one >= other for one, other in zip(larger, batch, strict=True))

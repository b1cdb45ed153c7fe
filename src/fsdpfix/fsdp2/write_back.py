"""Carrying over to the shards what the user does to the copies inside `gathered`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..common import optimizer_hook
from ..compat import tensors, watching
from .param import Slot


class Loan:
    """One copy that is on show."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        copy, self._local = slot.shown, tensors.local(slot.shard)
        self._trains = slot.shard.requires_grad
        self._changed = watching.compare(copy)
        # torch refuses a marked tensor while it captures a CUDA graph.
        self._written = watching.watch(slot.buffer) if copy.is_cpu else None
        self._shard_written: Callable[[], watching.Answer] = lambda: False
        self._grad: Tensor | None = None
        if self._trains:
            optimizer_hook.note_copy(copy)
            self._shard_written = watching.watch(self._local)
            if slot.shard.grad is not None:  # something for `zero_grad()` to clear
                self._grad = copy.new_full((), torch.nan, dtype=getattr(copy, "grad_dtype", None))
                copy.grad = self._grad.expand(copy.shape)
        elif not copy.is_cpu:
            self._shard_written = watching.compare(self._local)

    def shard_touched(self) -> watching.Answer:
        """Some kernels ask for write access only to read, so this may be no edit."""
        return tensors.local(self.slot.shard) is not self._local or self._shard_written()

    @property
    def bypassed(self) -> bool:
        """Whether a trained shard was edited, through a reference from before the block."""
        return self._trains and bool(self.shard_touched()) and bool(self.differs_here())

    def touched(self) -> watching.Answer:
        """Whether the copy may have been edited."""
        if self.slot.copy_replaced:
            return True
        if self._written is not None:
            return self._written()
        # Unless the shard was edited, any difference between the two is the copy's doing.
        shard_edited = torch.as_tensor(self.shard_touched())
        return self._changed() | (self.differs_here() & ~shard_edited)

    def changed_as_a_whole(self) -> bool:
        """The same on all ranks that made the same edit. It may miss a mere reordering."""
        shown, slot = self.slot.shown, self.slot
        if (shown.shape, shown.dtype) != (slot.shard.shape, slot.copy_dtype):
            return True
        return bool(self._changed(shown.to(slot.buffer.device)))

    def differs_here(self) -> Tensor:
        shown, shard = self.slot.shown, self.slot.shard
        mine = tensors.local_slice(shown.detach(), shard)
        theirs = tensors.local(shard).to(mine.device, mine.dtype, non_blocking=not mine.is_cpu)
        return watching.differ(mine, theirs)

    def write_back(self) -> str | None:
        """Copy this rank's part into its shard, or else return why that cannot be done."""
        shown, shard = self.slot.shown, self.slot.shard
        if shown.shape != shard.shape:
            return "a shard cannot change its shape. Resize the weight before sharding"
        if shown.dtype != shard.dtype:
            return (
                f"it is a {shown.dtype} copy of a {shard.dtype} weight, which writing it back "
                "would round. Make the edit outside the block"
            )
        with torch.no_grad():
            tensors.local(shard).copy_(tensors.local_slice(shown, shard))
        return None

    def end(self) -> None:
        if self._trains and not self.slot.kept:  # or residency watches the shard too
            watching.unwatch(self._local)

    def hand_back_flags(self) -> None:
        shown, shard = self.slot.shown, self.slot.shard
        shard.requires_grad_(shown.requires_grad)
        if self._grad is None or shard.grad is None:
            return
        if shown.grad is None:
            shard.grad = None
        elif self._grad == 0:
            shard.grad.zero_()

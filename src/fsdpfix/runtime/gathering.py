"""`gathered`: the whole model on every rank, for generation and evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..compat import fsdp2, marks, modules, tensors
from ..compat.shards import Slot
from ..errors import FsdpFixError
from . import fsdp1_gathering
from .step import ATTRIBUTE, Step, steps_in

_M = TypeVar("_M", bound=nn.Module)
_LARGE = 2**17  # bytes of a shard that is worth a message of its own


@contextmanager
def gathered(model: _M) -> Iterator[_M]:
    """Gather every weight once, and run no collective until the block ends.

    Every rank must enter. Inside, ranks may generate different lengths or nothing, and may call
    submodules directly. Edits to the weights are written back on exit. Backward is refused.
    """
    with ExitStack() as stack:
        if _has_other_units(model):
            raise FsdpFixError(
                "gathered() found FSDP2 units that fsdpfix did not make. Shard the model with "
                "fsdpfix.apply_fsdp2, or call unshard() on each unit yourself."
            )
        for step in steps_in(model):
            stack.enter_context(_pinned(step))
        stack.enter_context(fsdp1_gathering.summoned(model))
        yield model


def _has_other_units(module: nn.Module) -> bool:
    if ATTRIBUTE in vars(module):
        return False
    return fsdp2.is_unit(module) or any(_has_other_units(c) for _, c in modules.children(module))


@contextmanager
def _pinned(step: Step) -> Iterator[None]:
    if step.pinned:
        yield
        return
    if step.inside:
        raise FsdpFixError(
            "gathered() was entered in the middle of the model's own forward or backward pass. "
            "Put it around the outermost call."
        )
    in_use = [group for group in step.groups if step.pending and group.parked]
    step.prepare()
    watched: dict[Slot, Callable[[], bool]] = {}
    sums: dict[Slot, Tensor] = {}
    try:
        _exchange_large(step)
        for index, group in enumerate(step.groups):
            for ahead in step.groups[index : index + 2]:  # the next travels while this is unpacked
                ahead.send_for()
            group.show()
            group.pinned = True
            sums |= {s: tensors.byte_sum(s.shown) for s in group.slots if _is_cast(s)}
            watched |= {slot: slot.watch_copy() for slot in group.slots if not slot.packed}
        step.pinned = True
        with marks.lowered(step.model):
            yield
    finally:
        step.pinned = False
        written = {slot: check() for slot, check in watched.items()}
        present = [slot for slot in watched if slot.shown is not None]
        replaced = [slot for slot in present if slot.copy_replaced]
        for slot in present:
            slot.shard.requires_grad_(slot.shown.requires_grad)
        touched = dict.fromkeys([*replaced, *(slot for slot in present if written[slot])])
        lost = [
            slot for slot in touched if _differs(slot, sums.get(slot)) and not _write_back(slot)
        ]
        for group in step.groups:
            group.pinned = False
            group.park()
            if group not in in_use:
                group.release()
        for slot in (*replaced, *lost):
            slot.forget()
    if lost:
        name = next(name for name, p in step.model.named_parameters() if p is lost[0].shard)
        raise FsdpFixError(
            f"{name} was edited inside gathered(), where it is a {lost[0].copy_dtype} copy of a "
            f"{lost[0].shard.dtype} weight. The edit was dropped, as writing it back would round "
            "the weight. Make the edit outside the block."
        )


def _exchange_large(step: Step) -> None:
    """On CPU, send each large weight straight into its copy.

    FSDP2 and gloo each pass an all-gather through a buffer of their own, and those copies take
    longer than the sending.
    """
    if step.ranks.device.type != "cpu" or step.ranks.simulated:
        return
    least = _LARGE * step.ranks.shard_group.size()
    under_way: list[Any] = []
    with tensors.lasting_tensors():
        for group in step.groups:
            large = [s for s in group.slots if not s.held and s.copy_bytes >= least and s.is_plain]
            if large:
                group.before_gather()
            earlier, under_way = under_way, []
            for slot in large:
                under_way += step.ranks.exchange(*slot.open_copy())
                slot.held = True
            for work in earlier:
                work.wait()
    for work in under_way:
        work.wait()


def _is_cast(slot: Slot) -> bool:
    return slot.copy_dtype != slot.shard.dtype


def _differs(slot: Slot, sum_before: Tensor | None) -> bool:
    """Some kernels ask for write access only to read, so check this rank's part by value.

    An edit that cannot be written back is refused on every rank, so there check the whole too.
    """
    if sum_before is not None and tensors.byte_sum(slot.shown).to(sum_before) != sum_before:
        return True
    mine = tensors.local_slice(slot.shown.detach(), slot.shard)
    return not torch.equal(mine, tensors.local(slot.shard).to(mine.device, mine.dtype))


def _write_back(slot: Slot) -> bool:
    """Copy this rank's part into its shard, unless that would round it."""
    if slot.shown.dtype != slot.shard.dtype:
        return False
    with torch.no_grad():
        tensors.local(slot.shard).copy_(tensors.local_slice(slot.shown, slot.shard))
    return True

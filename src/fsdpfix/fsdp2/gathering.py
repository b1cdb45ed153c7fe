"""`gathered`: the whole model on every rank, for generation and evaluation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import nn

from ..common import fsdp_flag
from ..compat import fsdp2, modules, tensors, watching
from ..errors import FsdpFixError
from .param import Slot
from .step import ATTRIBUTE, Step
from .write_back import Loan

_LARGE = 2**17  # bytes of a shard that is worth a message of its own


def require_reachable(module: nn.Module) -> None:
    """Refuse FSDP2's shards outside the models that `steps_in` finds."""
    if ATTRIBUTE in vars(module):
        return
    if any(map(tensors.is_our_shard, modules.own_parameters(module).values())):
        raise FsdpFixError(
            "gathered() was given a part of a sharded model. Pass the whole model; its parts can "
            "be called inside the block."
        )
    if fsdp2.is_unit(module) and not fsdp2.is_ours(module):
        raise FsdpFixError(
            "gathered() found FSDP2 units that fsdpfix did not make. Shard the model with "
            "fsdpfix.apply_fsdp2, or call unshard() on each unit yourself."
        )
    for _, child in modules.children(module):
        require_reachable(child)


@contextmanager
def gathered(step: Step) -> Iterator[None]:
    if step.in_gathered:
        yield
        return
    if step.inside:
        raise FsdpFixError(
            "gathered() was entered in the middle of the model's own forward or backward pass. "
            "Put it around the outermost call."
        )
    in_use = [group for group in step.groups if step.pending and group.parked]
    step.prepare()
    with ExitStack() as stack:  # unwinds in reverse
        for group in step.groups:
            if group not in in_use:
                stack.callback(group.release)
            for slot in group.slots:
                stack.enter_context(slot.lent())
            stack.callback(group.unpin)
        _exchange_large(step)
        for index, group in enumerate(step.groups):
            for ahead in step.groups[index : index + 2]:  # the next travels while this is unpacked
                ahead.send_for()
            group.show()
            group.in_gathered = True
        with tensors.lasting_tensors():
            loans = [Loan(s) for group in step.groups for s in group.slots if not s.packed]
        step.in_gathered, step.check_copies = True, partial(_refuse_bypassed, step, loans)
        try:
            with fsdp_flag.lowered(step.model):
                yield
        finally:
            step.in_gathered, step.check_copies = False, None
            problem = _hand_back(step, loans)
        if problem:
            raise problem


def _hand_back(step: Step, loans: list[Loan]) -> FsdpFixError | None:
    problem = None
    touched = watching.read([loan.slot.shown is not None and loan.touched() for loan in loans])
    for index, loan in enumerate(loans):
        slot = loan.slot
        if slot.shown is None:  # a deleted adapter
            continue
        loan.hand_back_flags()
        if loan.bypassed:
            problem = problem or _bypassed(step, slot)
        elif touched[index]:
            if changed := loan.changed_as_a_whole():
                step.order.note(index)  # no rank can tell here whether the others did the same
            if changed or loan.differs_here():
                slot.edited = lambda: True
                if reason := loan.write_back():
                    problem = problem or FsdpFixError(
                        f"The edit of {_name(step, slot)} inside gathered() was dropped: {reason}."
                    )
        loan.end()
    return problem


def _refuse_bypassed(step: Step, loans: list[Loan]) -> None:
    if step.ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # nothing may wait for the device now; leaving the block checks too
    trained = [one for one in loans if one.slot.shard.requires_grad and one.slot.shown is not None]
    touched = watching.read([loan.shard_touched() for loan in trained])
    for loan in compress(trained, touched):
        if loan.bypassed:
            raise _bypassed(step, loan.slot)


def _bypassed(step: Step, slot: Slot) -> FsdpFixError:
    return FsdpFixError(
        f"The shard of {_name(step, slot)} was edited inside gathered(), where the model computes "
        "with a copy that has the old values. Swap weights in and step the optimizer outside the "
        "block, or edit what model.parameters() gives inside it."
    )


def _name(step: Step, slot: Slot) -> str:
    return next(name for name, param in step.model.named_parameters() if param is slot.shown)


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

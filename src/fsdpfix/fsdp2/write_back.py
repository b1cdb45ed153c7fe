"""Carrying over to the shards what the user does to the unsharded parameters in `gathered`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..engine import optimizer_hook, zero_grad
from ..errors import FsdpFixError, refuse_backward
from ..quantization import shards
from .param import Param

if TYPE_CHECKING:
    from .runtime import Runtime


class WriteBack:
    """Watches one unsharded parameter and its shard."""

    def __init__(self, param: Param) -> None:
        self.param = param
        unsharded, self._local = param.registered, tensors.local(param.shard)
        self._trains = param.shard.requires_grad
        self._changed = watching.compare(tensors.local(unsharded))
        # torch refuses a marked tensor while it captures a CUDA graph.
        marks = unsharded.is_cpu and not param.is_opaque
        self._written = watching.watch(param.buffer) if marks else None
        self._shard_written: Callable[[], watching.Answer] = lambda: False
        self._pass_on_zero_grad = zero_grad.mirror(param.shard, unsharded) if self._trains else None
        if self._trains:
            optimizer_hook.HOOK.keep_for(unsharded)
            unsharded.register_hook(refuse_backward)  # a penalty's gradient would be lost
            self._shard_written = watching.watch(self._local)
        elif not unsharded.is_cpu:
            self._shard_written = watching.compare(self._local)

    def shard_touched(self) -> watching.Answer:
        """Some kernels ask for write access only to read, so this may be no edit."""
        return tensors.local(self.param.shard) is not self._local or self._shard_written()

    @property
    def shard_edited(self) -> bool:
        """Whether a trained shard was edited, through a reference from before the block."""
        return self._trains and bool(self.shard_touched()) and bool(self.differs_here())

    def touched(self) -> watching.Answer:
        """Whether the unsharded parameter may have been edited."""
        now = tensors.local(self.param.registered)
        if not tensors.shares_storage(now, self.param.buffer):  # `.data = ...`
            return True
        if self._written is not None:
            return self._written()
        # Unless the shard was edited, any difference between the two is an edit of the other.
        shard_edited = torch.as_tensor(self.shard_touched())
        return self._changed() | (self.differs_here() & ~shard_edited)

    def changed_as_a_whole(self) -> bool:
        """The same on all ranks that made the same edit. It may miss a mere reordering."""
        now, param = self.param.registered, self.param
        if (now.shape, now.dtype) != (param.shard.shape, param.unsharded_dtype):
            return True
        return bool(self._changed(tensors.local(now).to(param.buffer.device)))

    def differs_here(self) -> Tensor:
        shard = self.param.shard
        mine = self.param.part_of(self.param.registered.detach())
        theirs = tensors.local(shard).to(mine.device, mine.dtype, non_blocking=not mine.is_cpu)
        return watching.differ(mine, theirs)

    def copy_values(self) -> str | None:
        """Copy this rank's part into its shard, or else return why that cannot be done."""
        now, shard = self.param.registered, self.param.shard
        self.param.edited = lambda: True
        if now.shape != shard.shape:
            return "a shard cannot change its shape. Resize the weight before sharding"
        if now.dtype != shard.dtype:
            return (
                f"it is a {now.dtype} copy of a {shard.dtype} weight, which writing it back "
                "would round. Make the edit outside the block"
            )
        with torch.no_grad():
            tensors.local(shard).copy_(self.param.part_of(now))
        return None

    def copy_flags(self) -> None:
        self.param.shard.requires_grad_(self.param.registered.requires_grad)
        if self._pass_on_zero_grad:
            self._pass_on_zero_grad(self.param.registered)

    def unwatch(self) -> None:
        if self._trains and not self.param.resident:  # or residency watches the shard too
            watching.unwatch(self._local)


class Opaque(WriteBack):
    """For a quantised parameter. PEFT's merge puts another in its place, with other scales."""

    def __init__(self, param: Param) -> None:
        self._like = param.registered.shape, param.registered.dtype
        super().__init__(param)
        if not self._trains:
            self._shard_written = watching.compare(self._local)

    @property
    def _is_replaced(self) -> bool:
        now = self.param.registered
        return self._like != (now.shape, now.dtype) or now is not self.param.unsharded

    def touched(self) -> watching.Answer:
        if self._is_replaced:
            return True
        changed = self._changed(self.param.registered)
        if self._trains:  # its unsharded form may be another one, such as float8
            return changed
        return changed | (self.differs_here() & ~torch.as_tensor(self.shard_touched()))

    def changed_as_a_whole(self) -> bool:
        return self._is_replaced or bool(self._changed(self.param.registered))

    def differs_here(self) -> Tensor:
        pairs = [] if self._trains else shards.pairs(self.param.shard, self.param.registered)
        found = [watching.differ(mine.to(whole.device), whole) for mine, whole in pairs]
        return torch.stack(found).any() if found else torch.tensor(self._trains)

    def copy_values(self) -> str | None:
        self.param.edited = lambda: True
        return shards.write(self.param.shard, self.param.registered)


@contextmanager
def on_exit(step: "Runtime") -> Iterator[None]:
    """Enter it with every unit unsharded. The block's own exception comes before a refusal."""
    with tensors.outside_inference_mode():
        params = (param for group in step.groups for param in group.params)
        step.write_backs = [(Opaque if p.is_opaque else WriteBack)(p) for p in params]
    try:
        yield
    finally:
        write_backs, step.write_backs = step.write_backs, []
        problems = list(_write_all(step, write_backs))
    if problems:
        raise FsdpFixError(problems[0])


def _write_all(step: "Runtime", write_backs: list[WriteBack]) -> Iterator[str]:
    """Yield what was refused."""
    present = {at: each for at, each in enumerate(write_backs) if each.param.registered is not None}
    touched = watching.read([each.touched() for each in present.values()])
    for (index, each), is_touched in zip(present.items(), touched, strict=True):
        each.copy_flags()
        if each.shard_edited:
            yield _shard_edited(step, each.param)
        elif is_touched:
            if (changed := each.changed_as_a_whole()) and not each.param.is_cut:
                step.order.note(index)  # no rank can tell here whether the others did the same
            if (changed or each.differs_here()) and (reason := each.copy_values()):
                name = _name(step, each.param)
                yield f"The edit of {name} inside gathered() was dropped: {reason}."
        each.unwatch()


def refuse_edited_shards(step: "Runtime") -> None:
    if tensors.is_capturing(step.ranks.device):
        return  # leaving the block checks too
    present = (each for each in step.write_backs if each.param.registered is not None)
    trained = [each for each in present if each.param.shard.requires_grad]
    for each in compress(trained, watching.read([each.shard_touched() for each in trained])):
        if each.shard_edited:
            raise FsdpFixError(_shard_edited(step, each.param))


def _shard_edited(step: "Runtime", param: Param) -> str:
    return (
        f"The shard of {_name(step, param)} was edited inside gathered(), where the model computes "
        "with an unsharded copy that has the old values. Swap weights in and step the optimizer "
        "outside the block, or edit what model.parameters() gives inside it."
    )


def _name(step: "Runtime", param: Param) -> str:
    return next(name for name, each in step.model.named_parameters() if each is param.registered)

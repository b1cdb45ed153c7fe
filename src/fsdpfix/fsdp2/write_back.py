"""Carrying over to the shards what the user does to the unsharded parameters in `gathered`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..engine import optimizer_hook, zero_grad
from ..errors import FsdpFixError, refuse_backward
from ..quantization import shards
from .param import Param
from .units import Units


class WriteBack:
    """Watches one unsharded parameter and its shard."""

    def __init__(self, param: Param) -> None:
        self.param = param
        unsharded, self._local = param.registered, tensors.local(param.shard)
        self._trains = param.shard.requires_grad
        self._changed = watching.compare(tensors.local(unsharded))
        # On a GPU, torch refuses a tensor that is marked copy-on-write while it captures a graph.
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
        """Whether the shard may have been edited. Some kernels ask for write access to read."""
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

    def changed_anywhere(self) -> bool:
        """Whether the unsharded parameter's checksum has changed, in this rank's slice or not.

        It is the same on all ranks that made the same edit. It may miss a mere reordering.
        """
        now, param = self.param.registered, self.param
        if (now.shape, now.dtype) != (param.shard.shape, param.unsharded_dtype):
            return True
        return bool(self._changed(tensors.local(now).to(param.buffer.device)))

    def differs_here(self) -> Tensor:
        """Whether this rank's slice of the unsharded parameter differs from its shard."""
        shard = self.param.shard
        mine = self.param.slice_of(self.param.registered.detach())
        theirs = tensors.local(shard).to(mine.device, mine.dtype, non_blocking=not mine.is_cpu)
        return watching.differ(mine, theirs)

    def copy_values(self) -> str | None:
        """Copy this rank's slice into its shard, or else return why that cannot be done."""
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
            tensors.local(shard).copy_(self.param.slice_of(now))
        return None

    def copy_flags(self) -> None:
        self.param.shard.requires_grad_(self.param.registered.requires_grad)
        if self._pass_on_zero_grad:
            self._pass_on_zero_grad(self.param.registered)

    def unwatch(self) -> None:
        if self._trains and not self.param.resident:  # `Residency` still watches a resident one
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

    def changed_anywhere(self) -> bool:
        return self._is_replaced or bool(self._changed(self.param.registered))

    def differs_here(self) -> Tensor:
        pairs = [] if self._trains else shards.pairs(self.param.shard, self.param.registered)
        found = [watching.differ(mine.to(full.device), full) for mine, full in pairs]
        return torch.stack(found).any() if found else torch.tensor(self._trains)

    def copy_values(self) -> str | None:
        self.param.edited = lambda: True
        return shards.write(self.param.shard, self.param.registered)


class WriteBacks:
    """Those of one model."""

    def __init__(self, units: Units) -> None:
        self._units = units
        self._watched: list[WriteBack] = []  # inside `gathered`

    @contextmanager
    def on_exit(self) -> Iterator[None]:
        """Enter it with every unit unsharded. The user's own exception comes before a refusal."""
        with tensors.outside_inference_mode():
            params = (param for group in self._units.groups for param in group.params)
            self._watched = [(Opaque if p.is_opaque else WriteBack)(p) for p in params]
        try:
            yield
        finally:
            watched, self._watched = self._watched, []
            refusals = list(self._write_all(watched))
        if refusals:
            raise FsdpFixError(refusals[0])

    def _write_all(self, watched: list[WriteBack]) -> Iterator[str]:
        """Yield a message for each edit that cannot be carried over."""
        present = {at: each for at, each in enumerate(watched) if each.param.registered is not None}
        touched = watching.read([each.touched() for each in present.values()])
        for (index, each), is_touched in zip(present.items(), touched, strict=True):
            each.copy_flags()
            if each.shard_edited:
                yield self._shard_edited(each.param)
            elif is_touched:
                if (changed := each.changed_anywhere()) and not each.param.is_model_parallel:
                    self._units.order.note(index)  # the order check tells if all ranks edited it
                if (changed or each.differs_here()) and (reason := each.copy_values()):
                    name = self._name(each.param)
                    yield f"The edit of {name} inside gathered() was dropped: {reason}."
            each.unwatch()

    def refuse_edited_shards(self) -> None:
        if tensors.is_capturing(self._units.ranks.device):
            return  # leaving `gathered` checks too
        present = (each for each in self._watched if each.param.registered is not None)
        trained = [each for each in present if each.param.shard.requires_grad]
        for each in compress(trained, watching.read([each.shard_touched() for each in trained])):
            if each.shard_edited:
                raise FsdpFixError(self._shard_edited(each.param))

    def _shard_edited(self, param: Param) -> str:
        return (
            f"The shard of {self._name(param)} was edited inside gathered(), where the model "
            "computes with an unsharded copy that has the old values. Swap weights in and step the "
            "optimizer outside the block, or edit what model.parameters() gives inside it."
        )

    def _name(self, param: Param) -> str:
        named = self._units.model.named_parameters()
        return next(name for name, each in named if each is param.registered)

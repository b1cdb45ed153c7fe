"""Finding the edits of resident weights that Note [How writes are noticed] says are missed.

Comparing every resident weight with its shard would read them all in each pass. So each pass
compares a few, and the weights take turns. The answer is read once it has arrived from the device.
"""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..compat import watching
from ..errors import FsdpFixError
from .group import ParamGroup
from .param import Param

_PER_PASS = 4


class SpotCheck:
    def __init__(self, groups: Sequence[ParamGroup]) -> None:
        self._groups = groups
        self._waiting: list[Param] = []  # for their turn. New residents join the next round.
        self._answer: Callable[[], Tensor | None] | None = None

    def finds_stale(self) -> bool:
        """Whether a weight differed from its shard. First free those that are known as edited."""
        self._answer = self._answer or self._compare_next()
        if self._answer is None or (differs := self._answer()) is None:
            return False
        self._answer = None
        return bool(differs)

    def _compare_next(self) -> Callable[[], Tensor | None] | None:
        if not self._waiting:
            params = (param for group in self._groups for param in group.params)
            self._waiting = [param for param in params if param.resident and param.relies_on_mark]
            random.Random(0).shuffle(self._waiting)  # so that an edit of many is found soon
        chosen, self._waiting[-_PER_PASS:] = self._waiting[-_PER_PASS:], []
        answers = [p.differs_from_shard() for p in chosen if p.resident and p.cached]
        return watching.fetch(torch.stack(answers).any()) if answers else None


def missed_edit() -> FsdpFixError:
    return FsdpFixError(
        "A frozen weight was edited in a way that torch does not record: through a raw pointer, by "
        "a CUDA graph, or by a foreach kernel on a slice or on a local tensor's `.data`. Passes "
        "since then have used its old, unsharded copy. Call fsdpfix.purge_fsdp(model) on every "
        "rank after each such edit."
    )

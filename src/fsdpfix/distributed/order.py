"""The order check: all ranks must all-gather the same units in the same order.

Blocks are of one size, so a mismatched all-gather does not fail: it returns half of one block and
half of another. So each rank hashes the sequence of its all-gathers, and every step compares the
hashes. Announcing each beforehand costs a collective, so only debugging and `generate` do that.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import nn

from ..compat import fsdp1, modules, tensors
from ..errors import FsdpFixError
from .ranks import Ranks

_MODULUS = 2**61 - 1
_REMEDY = (
    "Every rank must run the same blocks in the same order. Keep a module that ranks may skip in "
    "the root, by naming only the other blocks in transformer_layer_cls_to_wrap; for evaluation, "
    "use `with fsdpfix.gathered(model):`."
)


class Gatherable(Protocol):
    """A unit of either generation of FSDP."""

    def join(self) -> None:
        """Take part in another rank's all-gather of this unit, and leave it as it was."""


class Order:
    def __init__(self, groups: Mapping[str, Gatherable], ranks: Ranks) -> None:
        self._groups = list(groups.values())
        self._labels = [f"all-gathering {name or 'the root'}" for name in groups]
        self._labels += ["ending its forward pass", "ending its backward pass"]
        self._ranks = ranks
        self._hash = 0
        self._noted: dict[int, int] = {}
        self.pairs: dict[int, int] = {}  # those noted before the last check that agreed
        self.is_joining = False
        self.debug = os.environ.get("FSDPFIX_DEBUG", "").lower() not in ("", "0", "false")
        self._numbers = {group: index for index, group in enumerate(self._groups)}

    def note(self, value: int) -> None:
        self._hash = (self._hash * 1_000_003 + value + 1) % _MODULUS

    def note_pair(self, first: int, second: int) -> None:
        self.note(first)
        self.note(second)
        self._noted[first] = second

    def reset(self) -> None:
        self._hash, self._noted = 0, {}

    def before_all_gather(self, group: Gatherable) -> None:
        index = self._numbers[group]
        if self.is_joining:
            self._join_until(index)
            return
        self.note(index)
        if self.debug:
            self._announce(index)

    def end_of_pass(self, *, backward: bool) -> None:
        if self.debug:
            self._announce(len(self._groups) + backward)

    def _announce(self, index: int) -> None:
        shards = self._ranks.shards()
        if shards.maximum([index, -index]) != [index, -index]:
            doing = [f"rank {r} is {self._labels[i]}" for r, i in enumerate(shards.gather(index))]
            raise FsdpFixError(f"The ranks are out of step: {'; '.join(doing)}. {_REMEDY}")

    def check_with(self, mask: Sequence[int]) -> list[int]:
        """Compare the hashes, and return the maximum of `mask` from the same all-reduce."""
        ranks, own_hash, noted = self._ranks, self._hash, self._noted
        self.reset()
        # Only ranks that share shards need to agree, so each replica has its own pair of places.
        bounds = [-_MODULUS] * 2 * (ranks.size // ranks.shard_group.size())
        bounds[2 * ranks.replica : 2 * ranks.replica + 2] = own_hash, -own_hash
        result = ranks.maximum([*bounds, *mask])
        if any(result[at] != -result[at + 1] for at in range(0, len(bounds), 2)):
            raise FsdpFixError(
                "The ranks all-gathered or trained different units, or edited different weights "
                "inside gathered(), so this step's gradients are wrong; do not step the optimizer. "
                f"{_REMEDY} FSDPFIX_DEBUG=1 names the units."
            )
        self.pairs = noted
        return result[len(bounds) :]

    @contextmanager
    def joining(self) -> Iterator[None]:
        """Let ranks run different units: each joins the others' all-gathers until all are done."""
        if self.is_joining or self._ranks.shard_group.size() == 1:
            yield
            return
        self.is_joining = True
        try:
            yield
            self._join_until(-1)
        finally:
            self.is_joining = False

    def _join_until(self, wanted: int) -> None:
        while (turn := self._ranks.shards().maximum([wanted])[0]) != wanted:
            self._groups[turn].join()


def refuse_sharded_draft(kwargs: Mapping[str, Any], ranks: Ranks) -> None:
    draft = kwargs.get("assistant_model")
    if not isinstance(draft, nn.Module) or ranks.size == 1:
        return
    shards = any(tensors.is_dtensor(param) for _, _, param in modules.places(draft))
    if shards or not all(map(fsdp1.in_summon, fsdp1.units(draft))):
        raise FsdpFixError(
            "assistant_model is sharded, and ranks would call it different numbers of times. "
            "Generate inside `with fsdpfix.gathered(assistant_model):`."
        )

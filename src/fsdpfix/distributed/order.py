"""The order check: all ranks must all-gather the same units in the same order.

Blocks are of one size, so a mismatched all-gather does not fail: it returns half of one block and
half of another. So each rank hashes the sequence of its all-gathers, and every step or evaluation
compares the hashes. Announcing each beforehand costs a collective, so only debugging and `generate`
do that. Two models may be of one size too, so all the models on a process group share one hash.
"""

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import nn

from ..compat import fsdp1, modules, tensors
from ..errors import FsdpFixError
from .ranks import Ranks

_MODULUS = 2**61 - 1
_DIFFERENT = (
    "The ranks all-gathered or trained different units or models, or edited different weights "
    "inside gathered() or a forward pass"
)
_DEBUG = "FSDPFIX_DEBUG=1 names the units."
_REMEDY = (
    "Every rank must run the same blocks in the same order. Keep a module that ranks may skip in "
    "the root, by naming only the other blocks in transformer_layer_cls_to_wrap; for evaluation, "
    "use `with fsdpfix.gathered(model):`."
)


class Gatherable(Protocol):
    """A unit of either generation of FSDP."""

    def join(self) -> None:
        """Take part in another rank's all-gather of this unit, and leave it as it was."""


@dataclass
class _Shared:
    """What the models on one process group share. Ranks collect a model at different times, so
    nothing here depends on which are alive."""

    hash: int = 0
    shapes: Counter[Hashable] = field(default_factory=Counter)  # how many models have each
    untrained: Counter[Hashable] = field(default_factory=Counter)  # those with no backward pass yet


_shared: "WeakKeyDictionary[Any, _Shared]" = WeakKeyDictionary()


class Order:
    def __init__(self, groups: Mapping[str, Gatherable], shape: Hashable, ranks: Ranks) -> None:
        """Models of one `shape` have all-gathers of the same sizes."""
        self._shared = shared = _shared.setdefault(ranks.shard_group, _Shared())
        self._model, self._shape, self._trained = shared.shapes.total(), shape, False
        shared.shapes[shape] += 1
        shared.untrained[shape] += 1
        self._gathered = False  # since the ranks last compared models
        self._groups = list(groups.values())
        self._labels = [f"all-gathering {name or 'the root'}" for name in groups]
        self._labels += ["ending its forward pass", "ending its backward pass"]
        self._ranks = ranks
        self._noted: dict[int, int] = {}
        self._agreed: dict[int, int] = {}  # the pairs noted before the last check that agreed
        self.is_joining = False
        self.can_join = True  # not if the units themselves communicate with the other ranks
        self.debug = os.environ.get("FSDPFIX_DEBUG", "").lower() not in ("", "0", "false")
        self._numbers = {group: index for index, group in enumerate(self._groups)}

    def note(self, value: int) -> None:
        shared = self._shared
        shared.hash = (shared.hash * 1_000_003 + (self._model << 32) + value + 1) % _MODULUS

    def note_pair(self, first: int, second: int) -> None:
        self.note(first)
        self.note(second)
        self._noted[first] = second

    def following(self, first: int, *, checked: bool) -> int | None:
        """What came after `first`. A model that is only evaluated has no check to go by."""
        return (self._agreed if checked or self._agreed else self._noted).get(first)

    def reset(self) -> None:
        self._shared.hash, self._noted = 0, {}

    def before_all_gather(self, group: Gatherable) -> None:
        index = self._numbers[group]
        self._gathered = True
        if self.is_joining:
            self._join_until(index)
            return
        self.note(index)
        if self.debug:
            self._announce(index)

    def end_of_backward(self) -> None:
        if self.debug:
            self._announce(len(self._groups) + 1)
        if not self._trained:
            self._trained = True
            self._shared.untrained[self._shape] -= 1

    def end_of_forward(self, trains: bool) -> None:
        """A pass that `trains` is checked when its backward pass ends, and any other now."""
        if self.debug:
            self._announce(len(self._groups))
        # No backward pass may follow two teachers, even with gradients on.
        checked_later = trains and (self._trained or self._shared.untrained[self._shape] < 2)
        if self._gathered and not checked_later:
            self._require_same(self._shared.hash)

    def require_same_model(self) -> None:
        """It costs a collective only if another model on the process group has this shape."""
        if self._shared.shapes[self._shape] > 1:
            self._require_same(0)

    def _require_same(self, order: int) -> None:
        self._gathered, own = False, [self._model, -self._model, order, -order]
        if self._ranks.simulated or (found := self._ranks.shards().maximum(own)) == own:
            return
        self.reset()
        if found[0] != -found[1]:
            raise FsdpFixError(
                "The ranks called different sharded models of one shape, which would give each a "
                "mixture of their weights. Call the same models in the same order on every rank, "
                "or first enter `with fsdpfix.gathered(model):` for each of them in turn."
            )
        raise FsdpFixError(f"{_DIFFERENT}, so this call's output is wrong. {_REMEDY} {_DEBUG}")

    def _announce(self, index: int) -> None:
        shards, step = self._ranks.shards(), (self._model << 32) + index
        if shards.maximum([step, -step]) != [step, -step]:
            reports = shards.gather((self._labels[index], self._model))
            several = len({model for _, model in reports}) > 1
            doing = [
                f"rank {rank} is {label}" + f" of model {model}" * several
                for rank, (label, model) in enumerate(reports)
            ]
            raise FsdpFixError(f"The ranks are out of step: {'; '.join(doing)}. {_REMEDY}")

    def check_with(self, mask: Sequence[int]) -> list[int]:
        """Compare the hashes, and return the maximum of `mask` from the same all-reduce."""
        ranks, own_hash, noted = self._ranks, self._shared.hash, self._noted
        self.reset()
        # Only ranks that share shards need to agree, so each replica has its own pair of places.
        bounds = [-_MODULUS] * 2 * (ranks.size // ranks.shards().size)
        bounds[2 * ranks.replica : 2 * ranks.replica + 2] = own_hash, -own_hash
        result = ranks.maximum([*bounds, *mask])
        if any(result[at] != -result[at + 1] for at in range(0, len(bounds), 2)):
            raise FsdpFixError(
                f"{_DIFFERENT}, so this step's gradients are wrong; do not step the optimizer. "
                f"{_REMEDY} {_DEBUG}"
            )
        self._agreed = noted
        return result[len(bounds) :]

    @contextmanager
    def joining(self) -> Iterator[None]:
        """Let ranks run different units: each joins the others' all-gathers until all are done."""
        if self.is_joining or self._ranks.shards().size == 1:
            yield
            return
        self.is_joining = True
        try:
            yield
            self._join_until(-1)
        finally:
            self.is_joining = False

    def _join_until(self, wanted: int) -> None:
        if not self.can_join:
            if self._ranks.maximum([wanted, -wanted]) != [wanted, -wanted]:
                raise FsdpFixError(
                    "The ranks' generate() calls ended at different lengths, and expert "
                    "parallelism needs every rank in every step. Pass synced_gpus=True and no "
                    "assistant_model, or generate the same number of tokens on every rank."
                )
            return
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

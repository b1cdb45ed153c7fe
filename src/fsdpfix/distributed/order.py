"""Keeping the ranks' all-gathers in step.

Note [The order check]
----------------------
All ranks that hold shards of one replica must all-gather the same units in the same order. A
mismatch does not fail by itself, because blocks have the same size: each rank gets half of one
block and half of another. So:

1. Each rank keeps a running hash of the units that it all-gathers. Callers `note` anything else
   that must agree, such as what they reduce, and what a forward pass wrote to the weights.
2. All the models on a process group share one hash, since two models may have the same sizes too.
3. A training step compares the hashes when its backward pass ends, in the all-reduce of the
   used-parameter mask (`check_with`). That costs no collective, and comes before any optimizer.
4. Any other call that all-gathered compares them as it returns (`end_of_forward`), so that no
   wrong output reaches the user. So does a pass in training mode while its model and another of the
   same sizes have yet to run backward: they may be teachers, which never will.
5. If the hashes differ, every rank raises, and the hash is reset so that the next step can work.

A hash cannot tell which units differed. With FSDPFIX_DEBUG=1 the ranks compare each all-gather
before it starts, at one more collective each, and the error names the units.

Note [Joining]
--------------
In `generate`, ranks finish at different times, but a finished rank holds shards that the others
need. So inside `Order.joining`, as under DDP's join, all-gathers are agreed on and not hashed.
Before each, every rank proposes the number of the unit that it needs, or -1 once it has finished.
All ranks then all-gather the highest, and those that did not ask for it leave it as it was and
propose again. It ends when all propose -1. Callers must not prefetch meanwhile, since ranks do not
agree on what comes next.

Expert parallelism has collectives inside the units, which a rank cannot join in this way. There,
ranks that propose different units get an error.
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
    """What the models on one process group share. The garbage collector frees a model at different
    times on different ranks, so nothing here may depend on which models are alive."""

    hash: int = 0
    # How many models have each shape, and how many of those have had no backward pass yet.
    shapes: Counter[Hashable] = field(default_factory=Counter)
    untrained: Counter[Hashable] = field(default_factory=Counter)


_shared: "WeakKeyDictionary[Any, _Shared]" = WeakKeyDictionary()


class Order:
    """One model's share of Note [The order check] and Note [Joining]."""

    def __init__(self, units: Mapping[str, Gatherable], shape: Hashable, ranks: Ranks) -> None:
        """`shape` must be equal for two models whose all-gathers have the same sizes."""
        self._shared = shared = _shared.setdefault(ranks.shard_group, _Shared())
        self._model = shared.shapes.total()  # its number among the models of the process group
        self._shape, self._trained = shape, False
        shared.shapes[shape] += 1
        shared.untrained[shape] += 1
        self._gathered = False  # whether it has all-gathered since the last `_require_same`
        self._units = list(units.values())
        self._labels = [f"all-gathering {name or 'the root'}" for name in units]
        self._labels += ["ending its forward pass", "ending its backward pass"]
        self._ranks = ranks
        self._noted: dict[int, int] = {}  # the pairs since the last check
        self._agreed: dict[int, int] = {}  # the pairs of the last step that passed the check
        self.is_joining = False
        self.can_join = True  # False under expert parallelism
        self.debug = os.environ.get("FSDPFIX_DEBUG", "").lower() not in ("", "0", "false")
        self._numbers = {unit: index for index, unit in enumerate(self._units)}

    def note(self, value: int) -> None:
        """Add `value` to the hash. Every rank must note the same values in the same order."""
        shared = self._shared
        shared.hash = (shared.hash * 1_000_003 + (self._model << 32) + value + 1) % _MODULUS

    def note_pair(self, first: int, second: int) -> None:
        """Note that block `second` came after block `first`, and remember that for `following`."""
        self.note(first)
        self.note(second)
        self._noted[first] = second

    def following(self, first: int, *, checked: bool) -> int | None:
        """The block to prefetch after `first`: what came next in the last step that passed the
        check.

        `checked` is whether this pass will end in such a check. If it will not, and no step has
        given an order, as in a model that is only evaluated, the latest pairs are used.
        """
        return (self._agreed if checked or self._agreed else self._noted).get(first)

    def reset(self) -> None:
        self._shared.hash, self._noted = 0, {}

    def before_all_gather(self, unit: Gatherable) -> None:
        index = self._numbers[unit]
        self._gathered = True
        if self.is_joining:
            self._join_until(index)
            return
        self.note(index)
        if self.debug:
            self._announce(index)

    def end_of_backward(self) -> None:
        if self.debug:
            self._announce(len(self._units) + 1)
        if not self._trained:
            self._trained = True
            self._shared.untrained[self._shape] -= 1

    def end_of_forward(self, trains: bool) -> None:
        """Check the order now, unless the pass `trains` and its backward pass will check it."""
        if self.debug:
            self._announce(len(self._units))
        checked_later = trains and (self._trained or self._shared.untrained[self._shape] < 2)
        if self._gathered and not checked_later:
            self._require_same(self._shared.hash)

    def require_same_model(self) -> None:
        """Refuse unless all ranks are in this model. It costs a collective only if another model on
        the process group has the same shape."""
        if self._shared.shapes[self._shape] > 1:
            self._require_same(0)

    def _require_same(self, order: int) -> None:
        self._gathered, local = False, [self._model, -self._model, order, -order]
        if self._ranks.simulated or (highest := self._ranks.shards().maximum(local)) == local:
            return
        self.reset()
        if highest[0] != -highest[1]:
            raise FsdpFixError(
                "The ranks called different sharded models of one shape, which would give each a "
                "mixture of their weights. Call the same models in the same order on every rank, "
                "or first enter `with fsdpfix.gathered(model):` for each of them in turn."
            )
        raise FsdpFixError(f"{_DIFFERENT}, so this call's output is wrong. {_REMEDY} {_DEBUG}")

    def _announce(self, index: int) -> None:
        """For debugging: refuse unless every rank is about to do `self._labels[index]`."""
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
        ranks, local_hash, noted = self._ranks, self._shared.hash, self._noted
        self.reset()
        # Only the ranks of one replica need to agree, so each replica has its own two entries. They
        # come back as the highest hash and the negated lowest.
        bounds = [-_MODULUS] * 2 * (ranks.size // ranks.shards().size)
        bounds[2 * ranks.replica : 2 * ranks.replica + 2] = local_hash, -local_hash
        result = ranks.maximum([*bounds, *mask])
        differ = any(result[at] != -result[at + 1] for at in range(0, len(bounds), 2))
        if differ and not ranks.simulated:  # the fake group leaves other replicas' entries empty
            raise FsdpFixError(
                f"{_DIFFERENT}, so this step's gradients are wrong; do not step the optimizer. "
                f"{_REMEDY} {_DEBUG}"
            )
        self._agreed = noted
        return result[len(bounds) :]

    @contextmanager
    def joining(self) -> Iterator[None]:
        """Let ranks run different units until the block ends: see Note [Joining]."""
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
        """Take part in other ranks' all-gathers until it is the turn of unit `wanted`."""
        if not self.can_join:
            if self._ranks.maximum([wanted, -wanted]) != [wanted, -wanted]:
                raise FsdpFixError(
                    "The ranks' generate() calls ended at different lengths, and expert "
                    "parallelism needs every rank in every step. Pass synced_gpus=True and no "
                    "assistant_model, or generate the same number of tokens on every rank."
                )
            return
        while (turn := self._ranks.shards().maximum([wanted])[0]) != wanted:
            self._units[turn].join()


def refuse_sharded_draft(kwargs: Mapping[str, Any], ranks: Ranks) -> None:
    """Refuse a sharded `assistant_model` in `generate`. Joining covers only the main model."""
    draft = kwargs.get("assistant_model")
    if not isinstance(draft, nn.Module) or ranks.size == 1:
        return
    shards = any(tensors.is_dtensor(param) for _, _, param in modules.places(draft))
    if shards or not all(map(fsdp1.in_summon, fsdp1.units(draft))):
        raise FsdpFixError(
            "assistant_model is sharded, and ranks would call it different numbers of times. "
            "Generate inside `with fsdpfix.gathered(assistant_model):`."
        )

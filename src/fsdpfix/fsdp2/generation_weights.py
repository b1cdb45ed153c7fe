"""Keeping units unsharded from token to token in `generate`, as far as the memory allows.

Otherwise every block is all-gathered again for every token. The key-value cache grows meanwhile, so
the ranks look at their memory before each token, and give units up again when it runs short.

Nothing can be given up in the middle of the prompt's pass, which is often the peak. So units are
kept from that pass on only if the prompt is certain to leave room, and otherwise from the next.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..compat import memory, tensors
from ..engine.arguments import Arguments
from .buffers import TURNS
from .group import ParamGroup
from .spare_memory import MARGIN
from .units import Units

_SWITCH = "FSDPFIX_GENERATE_SHARDED"


class GenerationWeights:
    """`has_pools` says that the model uses CUDA graphs."""

    def __init__(self, units: Units, has_pools: bool) -> None:
        self._units, self._has_pools = units, has_pools
        self._sizes: dict[ParamGroup, int] = {}  # of the units that may be kept, during a call
        self._kept: list[ParamGroup] = []
        self._spare = 0  # the bytes that more units may take
        self._used_before = 0  # on this rank, when the call began
        self._half = 0  # of the memory that was free on the fullest rank when the call began
        self._last_block: int | None = None
        self._ran: set[ParamGroup] = set()  # for this token

    @contextmanager
    def during_call(self, call: Arguments, is_whole_pass: bool) -> Iterator[None]:
        """Enter it on every rank, inside a forward pass. If more of that pass follows, a unit that
        is unsharded now may be needed so afterwards, and is left alone."""
        if self._sizes:  # PEFT's `generate` has called the base model's
            yield
            return
        units = self._units
        sizes = {
            group: sum(param.unsharded_bytes for param in group.not_resident())
            * (is_whole_pass or group.is_sharded)
            for group in (*units.embeddings, *units.blocks)
            if not group.holds.user_after_forward
        }
        is_off = os.environ.get(_SWITCH, "").lower() not in ("", "0", "false")
        if any(group.not_resident() for group in sizes) and not is_off:
            now = self._usage()
            self._used_before, half = now.used, (now.capacity - now.used) // 2
            is_large = _most_for_prompt(units, call) > half
            # Tensor parallelism may leave the ranks slices of different sizes.
            least, any_large, *largest = units.ranks.shards().maximum(
                [-half, is_large, *sizes.values()]
            )
            self._half, self._spare = -least, 0 if any_large else -least
            self._sizes = {g: size for g, size in zip(sizes, largest, strict=True) if size}
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            if self._kept:
                remedy = f"fsdpfix had kept weights unsharded. {_SWITCH}=1 turns that off."
                error.args = (f"{error} {remedy}",)
            raise
        finally:
            while self._kept:
                self._give_up(self._kept[-1])
            self._sizes, self._last_block, self._ran = {}, None, set()

    def before_block(self, block: ParamGroup) -> None:
        """A step back among the blocks means that the next token has begun."""
        if block not in self._sizes:
            return
        number = self._units.block_numbers[block.module]
        if self._last_block is not None and number <= self._last_block:
            self._next_token()
        self._last_block = number
        self._ran.add(block)

    def keeps(self, group: ParamGroup) -> bool:
        """Whether a unit that has just run is to stay unsharded."""
        if not group.holds.generation and 0 < self._sizes.get(group, 0) <= self._spare:
            group.holds.generation = True
            self._spare -= self._sizes[group]
            self._kept.append(group)
        return group.holds.generation

    def _next_token(self) -> None:
        units, order = self._units, self._units.order
        if tensors.is_capturing(units.ranks.device) or (order.is_joining and not order.can_join):
            return
        if not order.is_joining:
            for group in [g for g in self._kept if g not in self._ran and g in units.blocks]:
                self._give_up(group)  # an encoder's, which ran only for the prompt
        self._ran = set()
        now = self._usage()
        kept = sum(map(self._sizes.__getitem__, self._kept))
        # Attention makes copies of a layer's cache, and of grouped heads several.
        for_copies = max(0, now.used - kept - self._used_before) // 2
        # The first blocks that are kept stay in the shared buffers, so the others need new memory.
        for_others = TURNS * max(self._sizes.get(block, 0) for block in units.blocks)
        spare = int(now.capacity * (1 - MARGIN)) - now.used - for_copies - for_others
        if order.is_joining:
            # The ranks are not in step, so each decides alone, and the others join its all-gathers.
            # That is slow where they differ, so they keep to a limit that all can meet at first.
            self._spare = min(spare, self._half - kept)
        else:
            self._spare = -units.ranks.shards().maximum([-spare])[0]
        while self._spare < 0 and self._kept:
            self._give_up(self._kept[-1])

    def _give_up(self, group: ParamGroup) -> None:
        self._kept.remove(group)
        self._spare += self._sizes[group]
        group.holds.generation = False
        group.to_sharded()
        group.free()

    def _usage(self) -> memory.Usage:
        ranks = self._units.ranks
        return memory.usage(ranks.device, ranks.size, has_pools=self._has_pools)


def _most_for_prompt(units: Units, call: Arguments) -> int:
    """The bytes of a float32 output of every layer, for every token. A pass without a graph holds
    only a few layers' at once, which leaves room for its cache, its beams and its attention."""
    tokens = max((tensor.numel() for tensor in call.tensors()), default=1)
    shapes = (param.shape for group in units.groups for param in group.params)
    return 4 * tokens * sum(max(shape) for shape in shapes if len(shape) > 1)

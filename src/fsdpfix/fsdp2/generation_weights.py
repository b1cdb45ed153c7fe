"""Keeping units unsharded from token to token in `generate`, as far as the memory allows.

Otherwise every block is all-gathered again for every token. The key-value cache grows meanwhile, so
the ranks compare their memory before each token, and give units up again when it runs short. That
needs ranks that are in step, so nothing is kept while they join each other.

Nothing can be given up in the middle of the prompt's pass, which is often the peak. So units are
kept from that pass on only if the prompt is certain to leave room, and otherwise from the next.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from ..compat import memory, tensors
from ..engine import backward, generating
from ..engine.arguments import Arguments
from .buffers import TURNS
from .group import ParamGroup
from .spare_memory import MARGIN
from .units import Units

_SWITCH = "FSDPFIX_GENERATE_SHARDED"


class GenerationWeights:
    """`has_pools` says that the model uses CUDA graphs."""

    def __init__(self, units: Units, has_pools: bool) -> None:
        self._units, self._ranks = units, units.ranks.shards()
        self._usage = partial(
            memory.usage, units.ranks.device, units.ranks.size, has_pools=has_pools
        )
        self._sizes: dict[ParamGroup, int] = {}  # of the units that may be kept, during a call
        self._kept: list[ParamGroup] = []
        self._spare = 0  # the bytes that more units may take
        self._used_before = 0  # on this rank, when the call began
        self._last_block: int | None = None
        self._ran: set[ParamGroup] = set()  # for this token

    @contextmanager
    def during_call(
        self, module: nn.Module, call: Arguments, is_whole_pass: bool
    ) -> Iterator[None]:
        """Enter it on every rank, inside a forward pass, for a call of `module.generate`."""
        if self._sizes:  # PEFT's `generate` has called the base model's
            yield
            return
        self._begin(module, call, is_whole_pass)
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

    def _begin(self, module: nn.Module, call: Arguments, is_whole_pass: bool) -> None:
        units = self._units
        blocks = [b for b in units.blocks if b.reshards_after_forward and b.not_resident()]
        if not blocks or units.order.is_joining:
            return
        # If more of the pass follows, it may read an embedding that is unsharded now.
        groups = [*(units.embeddings if is_whole_pass else ()), *blocks]
        sizes = [sum(param.unsharded_bytes for param in g.not_resident()) for g in groups]
        now = self._usage()
        self._used_before, half = now.used, (now.capacity - now.used) // 2
        spare = half if _most_for_prompt(units, module, call) <= half else 0
        is_off = os.environ.get(_SWITCH, "").lower() not in ("", "0", "false")
        # Tensor parallelism may leave the ranks slices of different sizes.
        off_anywhere, least, *sizes = self._ranks.maximum([is_off, -spare, *sizes])
        if not off_anywhere:
            self._sizes, self._spare = dict(zip(groups, sizes, strict=True)), -least

    def before_block(self, block: ParamGroup) -> None:
        """A step back among the blocks means that the next token has begun."""
        if block not in self._sizes or self._units.order.is_joining:
            return
        number = self._units.block_numbers[block.module]
        if self._last_block is not None and number <= self._last_block:
            self._next_token()
        self._last_block = number
        self._ran.add(block)

    def keeps(self, group: ParamGroup) -> bool:
        """Whether a unit that has just run is to stay unsharded."""
        fits = 0 < self._sizes.get(group, 0) <= self._spare
        if fits and not (group.holds.generation or self._units.order.is_joining):
            group.holds.generation = True
            self._spare -= self._sizes[group]
            self._kept.append(group)
        return group.holds.generation

    def _next_token(self) -> None:
        blocks = self._units.blocks
        if tensors.is_capturing(self._ranks.device):
            return
        for group in [g for g in self._kept if g not in self._ran and g in blocks]:
            self._give_up(group)  # an encoder's, which ran only for the prompt
        self._ran = set()
        now, kept = self._usage(), sum(map(self._sizes.__getitem__, self._kept))
        # Attention makes copies of a layer's cache, and of grouped heads several.
        for_copies = max(0, now.used - kept - self._used_before) // 2
        # The first blocks that are kept stay in the shared buffers, so the others need new memory.
        for_others = TURNS * max(self._sizes.get(block, 0) for block in blocks)
        spare = int(now.capacity * (1 - MARGIN)) - now.used - for_copies - for_others
        self._spare = -self._ranks.maximum([-spare])[0]
        while self._spare < 0 and self._kept:
            self._give_up(self._kept[-1])

    def _give_up(self, group: ParamGroup) -> None:
        self._kept.remove(group)
        self._spare += self._sizes[group]
        group.holds.generation = False
        group.to_sharded()
        group.free()


def _most_for_prompt(units: Units, module: nn.Module, call: Arguments) -> float:
    """The bytes of a float32 output of every layer, for every token of every beam. A pass without a
    graph holds only a few layers' at once, which leaves room for its cache and its attention."""
    option = partial(generating.option, module, call.kwargs)
    has_config = len(call.args) > 1  # among positional arguments, which are not read here
    if has_config or option("cache_implementation") or option("past_key_values") is not None:
        return float("inf")  # a static cache is allocated for all the tokens to come
    tokens = max(map(torch.numel, backward.tensors_in((call.args, call.kwargs))), default=1)
    tokens *= (option("num_beams") or 1) * (option("num_return_sequences") or 1)
    shapes = (param.shape for group in units.groups for param in group.params)
    return 4 * tokens * sum(max(shape) for shape in shapes if len(shape) > 1)

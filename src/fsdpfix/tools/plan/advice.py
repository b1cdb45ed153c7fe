"""Whether a job fits in a device's memory, and which settings to change, all by simulation."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from .peak import MOST_TOKENS, CannotTell, Setup, Simulator

GIB = 2**30
_FRAGMENTS = 0.1  # of the peak: what the allocator reserves and cannot use
_CONTEXT = GIB  # CUDA's context and NCCL's buffers, which are outside the allocator
# Of the activations. Blocks that are compiled and recomputed may take more than the eager ones that
# are simulated.
_COMPILED_RECOMPUTATION = 0.25
_MOST_TRIES = 6


def with_fragments(size: int) -> int:
    """What the allocator may reserve to hold `size` bytes."""
    return int(size * (1 + _FRAGMENTS))


class Advisor:
    """Advice for a device of `memory` bytes."""

    def __init__(self, simulator: Simulator, memory: int, has_adapter: bool) -> None:
        self._simulator, self._memory, self._has_adapter = simulator, memory, has_adapter

    def needed(self, setup: Setup) -> int:
        """The peak, with room for the allocator and for CUDA."""
        return self._with_room(setup, self._simulator.parts(setup))

    def _with_room(self, setup: Setup, parts: Counter[str]) -> int:
        needed = with_fragments(parts.total()) + min(_CONTEXT, self._memory // 8)
        if setup.compile and setup.activation_checkpointing:
            needed += int(_COMPILED_RECOMPUTATION * parts["activations"])
        return needed

    def fits(self, setup: Setup) -> bool:
        try:
            return self.needed(setup) <= self._memory
        except CannotTell:  # as for a model that does not support activation checkpointing
            return False

    def fastest(self, given: Setup) -> Setup:
        """The fastest settings that fit, for a job that does. Its base and ranks stay as given."""
        quick = replace(given, compile=True, resident=0, **_policy(given))
        candidates = (
            replace(quick, offload=offload, activation_checkpointing=recomputes)
            for offload in (False, True)[: 1 + given.offload]
            for recomputes in (False, True)[: 1 + (given.activation_checkpointing or given.offload)]
        )
        best = next(filter(self.fits, candidates), replace(given, resident=0))
        if not self._has_adapter or best.shards == 1:
            return best
        if self.fits(all_resident := replace(best, resident=math.inf)):
            return all_resident
        spare = (self._memory - self.needed(best)) / (1 + _FRAGMENTS)
        return replace(best, resident=max(0, spare // GIB * GIB))

    def longest(self, setup: Setup) -> int | None:
        """The most tokens that were found to fit with these settings, by the secant method."""
        most, too_many = 0, MOST_TOKENS
        with suppress(CannotTell):  # as when a model has no more positions
            parts = self._simulator.parts(setup)
            constant = Counter(
                {key: parts[key] for key in parts.keys() - {"activations", "logits"}}
            )
            before = 0, self._with_room(setup, constant)
            latest = setup.tokens, self.needed(setup)
            for attempt in range(_MOST_TRIES + 1):
                if latest[1] <= self._memory:
                    most = latest[0]
                else:
                    too_many = latest[0]
                slope = max((latest[1] - before[1]) / (latest[0] - before[0]), 1)
                guess = latest[0] + (self._memory - latest[1]) / slope
                guess = min(guess, 64 * latest[0], MOST_TOKENS - 1)
                if guess >= too_many or (most and guess < most):
                    guess = (most + too_many) / 2
                tokens = _round_down(guess / setup.sequences) * setup.sequences
                if tokens <= most or attempt == _MOST_TRIES:
                    break
                before, latest = latest, (tokens, self.needed(replace(setup, tokens=tokens)))
        return most or None

    def least_change(self, given: Setup) -> Setup | None:
        """Settings that fit on the same ranks, with no change that could be left out."""
        changes: dict[str, Any] = {}
        for key, value in (self._cheap_changes(given) | self._costly_changes(given)).items():
            changes[key] = value
            if self.fits(replace(given, **changes)):
                break
        else:
            return None
        for key in reversed([*changes][:-1]):
            fewer = {other: value for other, value in changes.items() if other != key}
            changes = fewer if self.fits(replace(given, **fewer)) else changes
        return replace(given, **changes)

    def more_ranks(self, given: Setup) -> Setup | None:
        """The fewest ranks, by doubling, on which the job fits with only the cheap changes. None if
        it needs no more, or more do not help."""
        setup = replace(given, **self._cheap_changes(given))
        with suppress(CannotTell):
            parts = self._simulator.parts(setup)
            for times in (2**power for power in range(11)) if not self.fits(setup) else ():
                # Try only what may fit: at best, the shards and the optimizer's state are divided.
                less = Counter({k: parts[k] - parts[k] // times for k in ("shards", "optimizer")})
                ranks = max(given.world_size, given.shards * given.tp * times)
                wider = replace(setup, world_size=ranks, shards=ranks // given.tp)
                if self._with_room(setup, parts - less) <= self._memory and self.fits(wider):
                    return wider
        return None

    def fewer_tokens(self, given: Setup) -> Setup | None:
        """The most tokens that fit with the cheap changes, or failing that with all."""
        cheap = replace(given, **self._cheap_changes(given))
        for setup in cheap, replace(cheap, **self._costly_changes(given)):
            if tokens := self.longest(setup):
                return replace(setup, tokens=tokens)
        return None

    def _cheap_changes(self, given: Setup) -> dict[str, Any]:
        """Those that leave the base as it is, and on the device."""
        changes = {"resident": 0, "activation_checkpointing": True, "compile": True}
        return _new(given, changes | _policy(given))

    def _costly_changes(self, given: Setup) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if given.dtype == torch.float32 and self._has_adapter:
            changes["dtype"] = torch.bfloat16
        if self._has_adapter and not given.quantize and given.tp == given.ep == 1:
            changes["quantize"] = "nf4"
        return _new(given, changes | {"offload": True})


def _policy(given: Setup) -> dict[str, Any]:
    """Without a policy, float32 adapters on a 16-bit base save a float32 copy of each input."""
    is_missing = given.param_dtype is None and given.dtype == torch.bfloat16
    return {"param_dtype": torch.bfloat16} if is_missing else {}


def _new(given: Setup, changes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if getattr(given, key) != value}


def _round_down(tokens: float) -> int:
    """To a round number that is at most 3% less."""
    step = 2 ** max(0, int(max(tokens, 0)).bit_length() - 6)
    return int(tokens) // step * step

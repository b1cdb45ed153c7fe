"""Which adapter each row has in the call that is running, or that backward is recomputing.

Note [The mix of a recomputation]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Activation checkpointing runs layers again in backward. By then the call that named the adapters
has returned, and calls with other names may have followed it. Autograd numbers its nodes in the
order that it makes them, so each call records its range of numbers, and a recomputation takes the
mix of the call that made the node which is running. That holds wherever the checkpoint is.

A reentrant checkpoint makes new nodes as it recomputes, which are in no call's range. It runs them
in a nested backward pass, so such a pass keeps the mix that the pass around it found last.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..compat import autograd, tensors
from ..engine import backward

BASE = "__base__"  # PEFT's name for a row without an adapter
_MAX_CALLS = 2**14  # to remember; several may be waiting for their backward passes


@dataclass(frozen=True)
class Mix:
    names: tuple[str, ...]  # each one once
    slots: tuple[int, ...]  # for each row, the position of its adapter in `names`

    @classmethod
    def of(cls, adapter_names: Sequence[str]) -> "Mix":
        positions = {name: at for at, name in enumerate(dict.fromkeys(adapter_names))}
        return cls(tuple(positions), tuple(positions[name] for name in adapter_names))


@dataclass
class _Call:
    mix: Mix | None
    start: int  # the number of the first node that it made
    end: float = math.inf  # and of the first node after it


class Mixes:
    """The calls of one model. A call without `adapter_names` has the mix None."""

    def __init__(self) -> None:
        self.in_use = False  # some call has had a mix, so a layer must ask for the `current` one
        self._thread = threading.local()  # threads may generate side by side inside `gathered`
        self._calls: deque[_Call] = deque(maxlen=_MAX_CALLS)
        self._last_found: tuple[int, Mix | None] | None = None  # with the backward pass's id

    @contextmanager
    def running(self, mix: Mix | None) -> Iterator[None]:
        """Around a call of the model. One inside another without a mix has that one's."""
        outer = getattr(self._thread, "call", None)
        call = _Call(mix or (outer and outer.mix), autograd.next_number())
        if tensors.in_backward():  # the checkpoint is around the entire call
            self._remember(call.mix)
        elif torch.is_grad_enabled():
            self._calls.append(call)
        self.in_use, self._thread.call = True, call
        try:
            yield
        finally:
            self._thread.call, call.end = outer, autograd.next_number()

    def current(self) -> Mix | None:
        if (call := getattr(self._thread, "call", None)) is not None:
            return call.mix
        if (node := autograd.running_node()) is None:
            return None
        if self._last_found and self._last_found[0] != autograd.running_pass():
            return self._last_found[1]
        number = autograd.number(node)
        mix = next((c.mix for c in reversed(self._calls) if c.start <= number < c.end), None)
        self._remember(mix)
        return mix

    def _remember(self, mix: Mix | None) -> None:
        if self._last_found is None:
            backward.when_it_ends(self._forget, self._forget)
        self._last_found = (self._last_found or [autograd.running_pass()])[0], mix

    def _forget(self) -> None:
        self._last_found = None

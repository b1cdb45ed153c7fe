"""Which adapter each row has in the call that is running, or that backward is recomputing.

Note [The mix of a recomputation]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Activation checkpointing runs layers again in backward. By then the call that named the adapters
has returned, and calls with other names may have followed it. Autograd numbers its nodes in the
order that it makes them, so each call records its range of numbers, and a recomputation takes the
mix of the call that made the node which is running. That holds wherever the checkpoint is.

A reentrant checkpoint makes new nodes as it recomputes, and runs them in a nested backward pass.
They belong to a call that the recomputation made, or else to the mix that was found last.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..compat import autograd, tensors
from ..engine import backward
from ..errors import FsdpFixError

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


@dataclass(eq=False)
class _Call:
    mix: Mix | None
    after: int  # how many backward passes had looked for a mix before this call
    start: int  # the number of the first node that it made
    end: float = math.inf  # and of the first node after it
    # Autograd numbers the nodes of each thread separately.
    thread: threading.Thread = field(default_factory=threading.current_thread)


@dataclass
class _Backward:
    """The outermost backward pass that has looked for a mix."""

    id: int
    calls: list[_Call] = field(default_factory=list)  # that its recomputations have made
    found: Mix | None = None


class Mixes:
    """The calls of one model. A call without `adapter_names` has the mix None."""

    def __init__(self) -> None:
        self._thread = threading.local()  # threads may generate side by side inside `gathered`
        self._running: list[_Call] = []  # on any thread
        self._calls: deque[_Call] = deque(maxlen=_MAX_CALLS)  # those that built a graph
        self._backward: _Backward | None = None
        self._passes, self._has_trained = 0, False

    @property
    def in_use(self) -> bool:
        """Whether a layer must ask for the `current` mix."""
        return self._has_trained or len(self._running) > 0

    @contextmanager
    def running(self, mix: Mix | None) -> Iterator[None]:
        """Around a call of the model. One inside another without a mix has that one's."""
        outer = getattr(self._thread, "call", None)
        call = _Call(mix or (outer and outer.mix), self._passes, autograd.next_number())
        if tensors.in_backward():  # the checkpoint is around the entire call
            self._in_backward().calls.append(call)
        elif torch.is_grad_enabled() and (mix or not outer):
            self._calls.append(call)
        self._has_trained |= mix is not None and torch.is_grad_enabled()
        self._running.append(call)
        self._thread.call = call
        try:
            yield
        finally:
            self._thread.call, call.end = outer, autograd.next_number()
            self._running.remove(call)

    def current(self) -> Mix | None:
        if (call := getattr(self._thread, "call", None)) is not None:
            return call.mix
        if (node := autograd.running_node()) is None:
            return None
        state, number = self._in_backward(), autograd.number(node)
        is_nested = state.id != autograd.running_pass()
        call = _owner(state.calls if is_nested else self._calls, number)
        if call or not is_nested:
            state.found = call.mix if call else None
        return state.found

    def _in_backward(self) -> _Backward:
        if self._backward is None:
            self._backward = _Backward(autograd.running_pass())
            self._passes += 1
            backward.when_it_ends(self._forget, self._forget)
        return self._backward

    def _forget(self) -> None:
        self._backward = None


def _owner(calls: Sequence[_Call], number: int) -> _Call | None:
    """The latest of `calls` that made the node with this number."""
    found = None
    for call in reversed(calls):
        if found and call.after != found.after:
            break
        if call.start <= number < call.end:
            if found and found.mix != call.mix and found.thread != call.thread:
                raise FsdpFixError(
                    "Calls on two threads, with different adapter_names, are waiting for backward, "
                    "and a recomputation cannot tell them apart. Make the calls on one thread."
                )
            found = found or call
    return found

"""Hearing that a backward pass has failed, before its caller does.

The engine has no hook for a failure. It only drops the pass's callbacks, and on an accelerator it
may do that on its own thread, while the caller's `except` block is already at work on the model.
So the one object through which Python starts every backward pass is wrapped.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Variable


class _Engine(torch._C._ImperativeEngine):
    """Runs passes as `inner` does. When the last one returns or raises, recovers the unfinished."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._lock = threading.RLock()
        self._running = 0  # passes nest under reentrant checkpointing
        self.recoveries: list[Callable[[], None]] = []

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._running += 1
        try:
            return self._inner.run_backward(*args, **kwargs)
        finally:
            with self._lock:
                self._running -= 1
                while self.recoveries and not self._running:
                    self.recoveries.pop()()


def watch_backward() -> None:
    """Call this before a backward pass can reach a model. It changes nothing for other models."""
    if not isinstance(Variable._execution_engine, _Engine):
        Variable._execution_engine = _Engine(Variable._execution_engine)


def when_backward_ends(finish: Callable[[], None], recover: Callable[[], None]) -> None:
    """Call `finish` if the current pass succeeds, and then `recover` whether it did or not."""
    engine = Variable._execution_engine
    engine.queue_callback(finish)
    if isinstance(engine, _Engine):  # or the model's next forward pass recovers
        engine.recoveries.append(recover)

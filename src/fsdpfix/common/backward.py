"""Hearing of a backward pass: that it reaches a call's output, that it ends, or that it fails.

Autograd's engine has no hook for a failure. It only drops the pass's callbacks, and on an
accelerator it may do that on its own thread, while the caller's `except` block is already at work
on the model. So the one object through which Python starts every backward pass is wrapped.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from ..errors import refuse_backward
from .process import Patch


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

    def uninstall(self) -> None:
        if Variable._execution_engine is self:
            Variable._execution_engine = self._inner


def _install() -> Callable[[], None]:
    Variable._execution_engine = engine = _Engine(Variable._execution_engine)
    return engine.uninstall


ENGINE = Patch(_install)  # keep it from before a backward pass can reach a model


def when_it_ends(finish: Callable[[], None], recover: Callable[[], None]) -> None:
    """Call `finish` if the current pass succeeds, and then `recover` whether it did or not."""
    engine = Variable._execution_engine
    engine.queue_callback(finish)
    if isinstance(engine, _Engine):  # or the model's next forward pass recovers
        engine.recoveries.append(recover)


def forbid(output: Any) -> None:
    """Refuse a backward pass through what a call returned inside `gathered`."""
    for tensor in in_graph(output):
        tensor.register_hook(refuse_backward)


def in_graph(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]


def tensors_in(value: Any, outermost: bool = True) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part, False)
    # An object inside a container is likely a cache, with every earlier block's tensors.
    elif (outermost or dataclasses.is_dataclass(value)) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), False)

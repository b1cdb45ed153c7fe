"""Hearing that a backward pass has failed, before its caller does.

The engine gives one sign of a failure: it drops the pass's callbacks unrun. On an accelerator it
may do that on a thread of its own, while the caller's `except` block is already at work on the
model. So while a backward pass through a sharded model may come, this thread runs its backward
passes itself, as it does on CPU. A rank has one device, so no parallelism is lost.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from . import tensors


class _Graph:
    """A hook on the outputs of one forward pass. It lives as long as their graph."""

    def __init__(self, waiting: "weakref.WeakSet[_Graph]") -> None:
        self._waiting = waiting
        waiting.add(self)

    def __call__(self, grad: Tensor) -> None:
        if not _retains_graph():
            self._waiting.discard(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self.setting = ExitStack()


_thread = _Thread()


def expect_backward(outputs: Iterable[Tensor]) -> None:
    """Call this when a forward pass has built a graph."""
    graph = _Graph(_thread.waiting)
    for output in outputs:
        if output.grad_fn is not None:
            output.register_hook(graph)
    if not tensors.in_backward():  # there, the engine would undo it
        _thread.setting.close()
        _thread.setting.enter_context(torch.autograd.set_multithreading_enabled(False))


def when_backward_ends(finish: Callable[[], None], recover: Callable[[], None]) -> None:
    """Call `finish` if the current pass succeeds, and then `recover` whether it did or not."""

    def callback() -> None:
        try:
            finish()
        except BaseException:
            recover()  # the traceback keeps this function, and so its finalizer, waiting
            raise

    def dropped() -> None:
        recover()
        if not _thread.waiting and not tensors.in_backward():
            _thread.setting.close()

    weakref.finalize(callback, dropped).atexit = False
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _retains_graph() -> bool:
    """Old torch does not tell, and then a graph counts until it is freed."""
    autograd: Any = torch._C._autograd
    return getattr(autograd, "_get_current_graph_task_keep_graph", lambda: True)()

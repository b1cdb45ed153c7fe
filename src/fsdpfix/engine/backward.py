"""Hearing of a backward pass: what it is asked for, what it reaches, and that it ends or fails.

Autograd's engine has no hook for a failure. It only drops the pass's callbacks, and on an
accelerator it may do that on its own thread, while the caller's `except` block is already at work
on the model. So the one object through which Python starts every backward pass is wrapped.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable

from ..compat import tensors
from ..errors import refuse_backward
from . import calls
from .process import Patch

_PARAMETERS = (
    "tensors grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad"
)


@dataclasses.dataclass
class BackwardCall:
    """One call of `backward` or `autograd.grad`. A listener may add inputs and replace results."""

    roots: Sequence[Any]
    creates_graph: bool
    accumulates: bool  # False for `autograd.grad`
    inputs: list[Any]  # none means every leaf
    results: list[Tensor | None] = dataclasses.field(default_factory=list)  # one for each input

    def graph_outputs(self) -> list[Tensor]:
        """After a pass that creates a graph: the gradients from which another pass may start."""
        leaves = (self.inputs or calls.leaves(self.roots)) if self.accumulates else ()
        grads = [leaf.grad for leaf in leaves if getattr(leaf, "is_leaf", False)]
        return in_graph([*grads, *self.results])


class Listener(Protocol):
    """A sharded model. Each owner of `ENGINE` is one."""

    calls: calls.Calls

    def around_backward(self, request: BackwardCall) -> AbstractContextManager[None]: ...


class _Engine(torch._C._ImperativeEngine):
    """Runs passes as `inner` does. When the last one returns or raises, recovers the unfinished."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._lock = threading.RLock()
        self._running = 0  # passes nest under reentrant checkpointing
        self.recoveries: list[Callable[[], None]] = []
        vars(self)["run_backward"] = tensors.eager(self._run_with_listeners)

    def _run_with_listeners(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS.split(), args, strict=False)) | kwargs
        if tensors.in_backward():
            return self._run(*args, **kwargs)
        inputs = list(given.get("inputs") or ())
        accumulates = given.get("accumulate_grad", False)
        request = BackwardCall(given["tensors"], given["create_graph"], accumulates, list(inputs))
        frees_graph = not (given["keep_graph"] or request.creates_graph or inputs)
        with ExitStack() as stack:
            listener: Listener
            for listener in ENGINE.owners():
                stack.enter_context(listener.around_backward(request))
                for handle in listener.calls.hook_entries(request.roots, frees_graph):
                    stack.callback(handle.remove)
            if len(request.inputs) == len(inputs):
                request.results += self._run(*args, **kwargs) or ()
            else:
                more = {"inputs": tuple(request.inputs), "allow_unreachable": True}
                request.results += self._run(**given | more) or ()
        results = tuple(request.results[: len(inputs)])
        if not given.get("allow_unreachable") and any(each is None for each in results):
            raise RuntimeError(  # as torch would
                "One of the differentiated tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        return None if accumulates else results

    def _run(self, *args: Any, **kwargs: Any) -> Any:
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

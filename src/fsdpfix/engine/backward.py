"""Telling each sharded model when a backward pass starts, ends or fails.

Autograd's engine has no hook for a failure. It only drops the pass's final callbacks, and on an
accelerator it may do that on its own thread, while the caller's `except` block is already using the
model. So `process_changes.py` puts an `Engine` in place of the one object through which Python
starts every backward pass.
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

# The parameters of `run_backward`, in order.
_PARAMETERS = (
    "tensors grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad"
)


@dataclasses.dataclass
class BackwardCall:
    """One call of `backward` or `autograd.grad`. A listener may add inputs and replace results."""

    roots: Sequence[Any]  # the tensors or `GradientEdge`s that the pass starts from
    creates_graph: bool
    accumulates: bool  # into `.grad`; False for `autograd.grad`
    inputs: list[Any]  # empty means every leaf
    results: list[Tensor | None] = dataclasses.field(default_factory=list)  # one for each input

    def graph_outputs(self) -> list[Tensor]:
        """The gradients from a pass with `create_graph=True` that another pass may start from."""
        leaves = (self.inputs or calls.leaves(self.roots)) if self.accumulates else ()
        grads = [leaf.grad for leaf in leaves if getattr(leaf, "is_leaf", False)]
        return in_graph([*grads, *self.results])


class Listener(Protocol):
    """A sharded model, which is told of every backward pass in the process."""

    calls: calls.Calls

    def around_backward(self, request: BackwardCall) -> AbstractContextManager[None]: ...


class Engine(torch._C._ImperativeEngine):
    """Runs backward passes on `inner`, torch's own engine, inside each listener's context.

    Once no pass is running, whether the last one returned or raised, it calls the `recover`
    functions that were given to `when_it_ends`.
    """

    def __init__(self, inner: Any, listeners: Callable[[], list[Listener]]) -> None:
        self._inner, self._listeners = inner, listeners
        self._lock = threading.RLock()
        self._running = 0  # passes nest under reentrant checkpointing
        self.recoveries: list[Callable[[], None]] = []
        vars(self)["run_backward"] = tensors.eager(self._run_with_listeners)

    def _run_with_listeners(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS.split(), args, strict=False)) | kwargs
        if tensors.in_backward():  # the listeners were told of the outer pass
            return self._run(*args, **kwargs)
        inputs = list(given.get("inputs") or ())
        accumulates = given.get("accumulate_grad", False)
        request = BackwardCall(given["tensors"], given["create_graph"], accumulates, list(inputs))
        frees_graph = not (given["keep_graph"] or request.creates_graph or inputs)
        with ExitStack() as stack:
            for listener in self._listeners():
                stack.enter_context(listener.around_backward(request))
                for handle in listener.calls.hook_entries(request.roots, frees_graph):
                    stack.callback(handle.remove)
            if len(request.inputs) == len(inputs):
                request.results += self._run(*args, **kwargs) or ()
            else:  # a listener has added inputs, which the graph need not reach
                more = {"inputs": tuple(request.inputs), "allow_unreachable": True}
                request.results += self._run(**given | more) or ()
        results = tuple(request.results[: len(inputs)])
        if not given.get("allow_unreachable") and any(grad is None for grad in results):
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


def when_it_ends(finish: Callable[[], None], recover: Callable[[], None]) -> None:
    """Call `finish` if the running backward pass succeeds, and then `recover` in any case."""
    engine = Variable._execution_engine
    engine.queue_callback(finish)
    if isinstance(engine, Engine):  # otherwise the model's next forward pass recovers
        engine.recoveries.append(recover)


def forbid(output: Any) -> None:
    """Make a backward pass through `output` raise. It is for calls inside `gathered`."""
    for tensor in in_graph(output):
        tensor.register_hook(refuse_backward)


def in_graph(output: Any) -> list[Tensor]:
    """The tensors in `output` that have a `grad_fn`."""
    return [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]


def tensors_in(value: Any, outermost: bool = True) -> Iterator[Tensor]:
    """The tensors in a call's output: in containers, in dataclasses, and among the attributes of
    the output itself."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, False)
    # Any other object inside a container is likely a key-value cache, which holds the tensors of
    # every earlier block.
    elif (outermost or dataclasses.is_dataclass(value)) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), False)

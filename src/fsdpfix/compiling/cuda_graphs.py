"""Deciding which calls of a block run as CUDA graphs, under `compile="reduce-overhead"`.

torch records and replays the graphs. All the graphs of a process share one pool of memory, which
each replay overwrites. So only one forward pass at a time may use graphs, until its backward pass
is over, and outputs are copied out of the pool, since the caller may keep them. Every other call
runs ordinary compiled code.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compat import compiler, modules, tensors
from ..errors import FsdpFixError

MOST = 8  # the most graphs that one block gets
_MOST_SEEN = 1024  # the most kinds of call that a block remembers having seen once


class _Pass:
    """A forward pass that uses graphs. Hooks on its autograd nodes keep it alive."""

    latest: Any = staticmethod(lambda: None)  # a weak reference to the process's latest pass

    def __init__(self) -> None:
        self.waiting: set[object] = set()  # its calls that backward has not reached

    def copy_out(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        given = [value for value in inputs if isinstance(value, Tensor)]
        copies, call = list(outputs), object()
        for at, output in enumerate(outputs):
            is_alias = partial(tensors.shares_storage, output)
            if isinstance(output, Tensor) and not any(map(is_alias, given)):
                copies[at] = output.clone()
                if (node := copies[at].grad_fn) is not None:
                    self.waiting.add(call)
                    node.register_prehook(partial(self._reached, call))
        # torch keeps the graph's outputs for its next replay. Through their `grad_fn`, they would
        # keep this pass alive.
        for output, copy in zip(outputs, copies, strict=True):
            if copy is not output and (made := compiler.as_computed(output)) is not None:
                compiler.detach_in_place(made)
        return copies

    def _reached(self, call: object, grads: Any) -> None:
        if compiler.retains_graph():
            raise FsdpFixError(
                "retain_graph=True reached a CUDA graph, whose backward overwrites the saved "
                'tensors. Use compile=True in place of "reduce-overhead".'
            )
        self.waiting.discard(call)


def are_available(device: torch.device) -> bool:
    return device.type == "cuda"


class CudaGraphs:
    """One model's record of which calls have graphs."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._pass: _Pass | None = None  # set only while a forward pass with graphs runs
        self._may_begin = False  # until a block of this forward pass has tried to begin a `_Pass`
        self._tables: dict[nn.Module, list[dict[str, Any]]] = {}
        self._admitted: dict[nn.Module, set[Hashable]] = defaultdict(set)
        self._seen: dict[nn.Module, set[Hashable]] = defaultdict(set)

    def begin_forward(self) -> None:
        self._pass, self._may_begin = None, self.enabled

    def end_forward(self) -> None:
        self._pass, self._may_begin = None, False

    def admits(self, block: nn.Module, shapes: Hashable) -> bool:
        """Whether this call of `block` should run as a CUDA graph."""
        if not (self._may_begin or self._pass) or not torch.is_grad_enabled():
            return False
        if tensors.in_backward() or compiler.saved_tensors_hook():
            return False  # a recomputation would run a forward graph among the backward ones
        if self._may_begin:
            self._may_begin = False
            if (earlier := _Pass.latest()) is not None and earlier.waiting:
                return False
            torch.compiler.cudagraph_mark_step_begin()
            self._pass = _Pass()
            _Pass.latest = weakref.ref(self._pass)
        return self._has_room(block, (shapes, self._addresses(block)))

    def _addresses(self, block: nn.Module) -> tuple[int, ...]:
        """The addresses of the block's weights. They count towards `MOST`, since torch records a
        new graph whenever a weight has moved, and sets no limit on that."""
        if block not in self._tables:
            self._tables[block] = list(filter(None, map(modules.own_parameters, block.modules())))
        tables = self._tables[block]
        return tuple([p.data_ptr() for table in tables for p in table.values() if p is not None])

    def _has_room(self, block: nn.Module, key: Hashable) -> bool:
        """Whether this kind of call has a graph, or gets one.

        A block's first kind gets one at once. Any other must come twice, as padded lengths do, so
        that shapes that never repeat do not use up the limit.
        """
        admitted, seen = self._admitted[block], self._seen[block]
        if key not in admitted and len(admitted) < MOST:
            if key in seen or not admitted:
                admitted.add(key)
            elif len(seen) < _MOST_SEEN:
                seen.add(key)
        return key in admitted

    def copy_out(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """A graph's `outputs`, with those that lie in the pool replaced by copies."""
        return cast(_Pass, self._pass).copy_out(outputs, inputs)

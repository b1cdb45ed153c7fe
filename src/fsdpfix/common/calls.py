"""Finding where a backward pass enters each call of a unit.

FSDP learns of a backward pass from hooks on a unit's outputs. A loss that a forward hook took from
inside a block, or a tensor that the block returned inside an object, goes around them, and autograd
then reads freed weights. But autograd numbers its nodes as it makes them, so a node's number tells
which calls made it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..compat import autograd

_MOST = 2**14  # calls to remember; several forward passes may wait for their backward passes


@dataclass(eq=False, slots=True)
class _Call:
    kind: str  # of the unit
    start: int
    enter: Callable[..., Any]


class Calls:
    """The calls that built graphs through one model."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []  # in the order of their ends, so the inner ones come first
        self._ends: list[int] = []
        self._hidden_until = 0  # the end of the last call whose output could not be hooked

    def add(self, kind: str, start: int, enter: Callable[..., Any], hidden: bool = False) -> None:
        """Note a call that ends now. `start` is `autograd.next_number()` from when it began."""
        if (end := autograd.next_number()) == start:
            return
        if len(self._ends) > 2 * _MOST or (self._ends and end < self._ends[-1]):  # another thread
            keep = _MOST if end >= self._ends[-1] else 0
            del self._calls[: len(self._calls) - keep], self._ends[: len(self._ends) - keep]
        self._calls.append(_Call(kind, start, enter))
        self._ends.append(end)
        if hidden:
            self._hidden_until = end

    def _around(self, number: int) -> list[_Call]:
        found: list[_Call] = []
        for at in range(bisect_right(self._ends, number), len(self._calls)):
            if (call := self._calls[at]).start <= number:
                found.insert(0, call)
            if call.kind == "root":
                break
        return found

    def made(self, node: Any) -> bool:
        return bool(self._calls and self._around(autograd.number(node)))

    def hook_entries(self, roots: Sequence[Any]) -> list[Any]:
        """Hook each node at which a pass from `roots` enters a call. Return the handles.

        It stops at the first block on each path, since that block's inputs are the hooked outputs
        of others. So a usual step visits only the nodes of the loss and the head.
        """
        handles: list[Any] = []
        waiting: list[tuple[Any, list[_Call]]] = [(n, []) for n in nodes(roots) if self._calls]
        around: dict[Any, list[_Call]] = {}
        hooked: set[tuple[Any, _Call]] = set()
        while waiting:
            node, came_from = waiting.pop()
            if node not in around:
                around[node] = inside = self._around(autograd.number(node))
                hooks_follow = inside and inside[0].start >= self._hidden_until
                if not (hooks_follow and any(call.kind == "block" for call in inside)):
                    waiting += [(each, inside) for each in inputs_of(node)]
            for call in around[node]:
                if call not in came_from and (node, call) not in hooked:
                    hooked.add((node, call))
                    handles.append(node.register_prehook(_returning_nothing(call.enter)))
        return handles


def _returning_nothing(enter: Callable[..., Any]) -> Callable[[Any], None]:
    def hook(grads: Any) -> None:
        enter(None)

    return hook


def hides_tensors(output: Any, given: Iterable[Any]) -> bool:
    """Whether `output` has an object that FSDP cannot look into, other than an argument."""
    if isinstance(output, Tensor | str | int | float | None):
        return False
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return any(hides_tensors(part, given if at else ()) for at, part in enumerate(parts))
    return not any(output is each for each in given)


def nodes(roots: Iterable[Any]) -> list[Any]:
    """Those of tensors or of `GradientEdge`s."""
    found = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return [node for node in found if node is not None]


def inputs_of(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def leaves(roots: Iterable[Any]) -> Iterator[Tensor]:
    """Every leaf of the graph. It visits every node."""
    waiting = nodes(roots)
    seen = set(waiting)
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            yield node.variable
        new = [each for each in inputs_of(node) if each not in seen]
        seen.update(new)
        waiting += new

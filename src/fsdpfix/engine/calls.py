"""Finding where a backward pass enters each call of a unit.

FSDP learns of a backward pass from hooks on a unit's outputs. A loss that a forward hook took from
inside a block, or a tensor that the block returned inside an object, goes around them, and autograd
then reads freed weights. But autograd numbers its nodes as it makes them, so a node's number tells
during which calls it was made. It belongs to them if it also leads to their inputs or weights.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from torch import Tensor

from ..compat import autograd
from .arguments import Arguments

_MOST = 2**14  # calls to remember; several forward passes may wait for their backward passes

Enter = Callable[[Any], Any]


@dataclass(eq=False, slots=True)
class _Call:
    kind: str  # of the unit
    start: int
    enter: Enter


class Calls:
    """The calls that built graphs through one model. `weights` gives the `id` of its leaves."""

    def __init__(self, weights: Callable[[], Container[int]]) -> None:
        self._weights = weights
        self._calls: list[_Call] = []  # in the order of their ends, so the inner ones come first
        self._ends: list[int] = []
        self._open: deque[_Call] = deque(maxlen=64)  # outermost calls whose graphs are not freed
        self._leaf_inputs: deque[int] = deque(maxlen=64)
        self._hidden_until = 0  # the end of the last call that hooks on outputs do not cover
        self._input, self._gradient = object(), object()  # our keys in a node's metadata

    def begin(self, call: Arguments) -> int:
        """Note the inputs of a call. Pass the result to `add` when it ends."""
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, Tensor) and value.requires_grad:
                if (node := cast(Any, value.grad_fn)) is None:
                    self._leaf_inputs.append(id(value))
                else:
                    node.metadata[self._input] = True
        return autograd.next_number()

    def add(self, kind: str, start: int, enter: Enter, hidden: bool = False) -> None:
        if (end := autograd.next_number()) == start:
            return
        if len(self._ends) > 2 * _MOST or (self._ends and end < self._ends[-1]):  # another thread
            keep = _MOST if end >= self._ends[-1] else 0
            del self._calls[: len(self._calls) - keep], self._ends[: len(self._ends) - keep]
        self._calls.append(call := _Call(kind, start, enter))
        if kind == "root":
            self._open.append(call)
        self._ends.append(end)
        if hidden:
            self._hidden_until = end

    def add_gradients(self, gradients: Iterable[Any], enter: Enter) -> None:
        """Note what a pass with `create_graph=True` gave. Its nodes belong to no call, and on a
        device they have the numbers of another thread."""
        for gradient in gradients:
            gradient.grad_fn.metadata[self._gradient] = enter
            gradient.register_hook(enter)

    def _around(self, node: Any) -> list[_Call]:
        found: list[_Call] = []
        number = autograd.number(node)
        for at in range(bisect_right(self._ends, number), len(self._calls)):
            if (call := self._calls[at]).start <= number:
                found.insert(0, call)
            if call.kind == "root":
                break
        return found

    def made(self, node: Any) -> bool:
        return bool(self._calls) and (self._gradient in node.metadata or bool(self._around(node)))

    def hook_entries(self, roots: Sequence[Any], frees_graph: bool) -> list[Any]:
        """Hook each node at which a pass from `roots` enters a call. Return the handles.

        It stops at the first block on each path, since that block's inputs are the hooked outputs
        of others. So a usual step visits only the nodes of the loss and the head, and another
        model's step visits none once this model's graphs are freed.
        """
        first = nodes(roots) if self._open else []
        waiting: list[tuple[Any, list[_Call]]] = [(node, []) for node in first]
        around: dict[Any, list[_Call]] = {}
        hooks: dict[tuple[Any, Enter], None] = {}
        weights, unrelated = cache(self._weights), set[Any]()
        while waiting:
            node, came_from = waiting.pop()
            if enter := node.metadata.get(self._gradient):
                hooks |= dict.fromkeys((each, enter) for each in first)  # the same on every rank
                continue
            if node not in around:
                inside = self._around(node)
                if inside != came_from and inside and not self._leads_in(node, weights, unrelated):
                    inside = came_from
                around[node] = inside
                hooks_follow = inside and inside[0].start >= self._hidden_until
                if not (hooks_follow and any(call.kind == "block" for call in inside)):
                    waiting += [(each, inside) for each in inputs_of(node)]
            hooks |= dict.fromkeys((node, c.enter) for c in around[node] if c not in came_from)
        for call in {inside[0] for inside in around.values() if inside} if frees_graph else ():
            if call in self._open:
                self._open.remove(call)
        return [node.register_prehook(_returning_nothing(enter)) for node, enter in hooks]

    def _leads_in(self, start: Any, weights: Callable[[], Any], unrelated: set[Any]) -> bool:
        seen, waiting = {start}, deque([start])
        while waiting:
            if self._input in (node := waiting.popleft()).metadata:
                return True
            leaf = getattr(node, "variable", None)
            if leaf is not None and (id(leaf) in self._leaf_inputs or id(leaf) in weights()):
                return True
            new = [each for each in inputs_of(node) if each not in seen and each not in unrelated]
            seen.update(new)
            waiting += new
        unrelated |= seen
        return False


def hook_bases(outputs: Iterable[Tensor], start: int, enter: Enter) -> None:
    """Changing a view in place drops its node, with FSDP's hook, and keeps that of its base."""
    if (end := autograd.next_number()) != start:
        for node in map(autograd.base_node, outputs):
            if node is not None and start <= autograd.number(node) < end:
                node.register_prehook(_returning_nothing(enter))


def hook_outputs(outputs: Sequence[Tensor], start: int, enter: Callable[[Any], None]) -> None:
    """Call `enter` when backward reaches one that a call has made since `start`, or its base."""
    end = autograd.next_number()
    for node in {*(tensor.grad_fn for tensor in outputs), *map(autograd.base_node, outputs)}:
        if node is not None and start <= autograd.number(node) < end:
            node.register_prehook(enter)


def _returning_nothing(enter: Enter) -> Callable[[Any], None]:
    def hook(grads: Any) -> None:
        enter(None)

    return hook


def hides_tensors(output: Any, call: Arguments | None = None) -> bool:
    """Whether `output` has an object that FSDP cannot look into, other than a cache that `call`
    passed in and gets back."""
    if isinstance(output, Tensor | str | int | float | None):
        return False
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return any(hides_tensors(part, call if at else None) for at, part in enumerate(parts))
    return call is None or not any(output is v for v in (*call.args, *call.kwargs.values()))


def may_continue_graph(call: Arguments) -> bool:
    """Whether an argument may come from inside an earlier call, as a key-value cache does."""
    values = [*call.args, *call.kwargs.values()]
    return hides_tensors(values) or any(getattr(v, "grad_fn", None) is not None for v in values)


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

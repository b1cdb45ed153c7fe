"""Finding where a backward pass enters each call of a unit.

Note [How backward's entry into a call is found]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A unit's weights must be unsharded before autograd runs any node that was made in a call of that
unit. FSDP ensures that with hooks on the call's outputs. But a backward pass can go around those
hooks: through a loss that a forward hook computed inside a block, or through a tensor that the
block returned inside an object that FSDP does not search. Autograd then reads freed weights.

Autograd numbers the nodes of each thread in the order that it makes them. So:

1. In the forward pass, `Calls.begin` and `Calls.add` record the range of numbers that each call
   used, and mark the call's inputs.
2. A node *belongs* to a call if its number is in that range, and it leads to a marked input or to
   one of the model's weights. The second test rules out unrelated nodes with the same numbers.
3. Before each backward pass, `Calls.hook_entries` walks the graph from the loss. Wherever a path
   reaches a node that belongs to a call, from one that does not, it hooks that node with the call's
   `enter` function.
4. The walk stops at the first block on each path, since a block's inputs are the outputs of earlier
   calls, which have the usual hooks (`hook_outputs`). So an ordinary step visits only the nodes of
   the loss and the head. The walk goes on only in a forward pass where some call was `hidden`,
   which means that those hooks may not cover it.

torch 2.0 does not expose the numbers, so only FSDP's hooks on the outputs are used there.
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

_MAX_CALLS = 2**14  # to remember; several forward passes may be waiting for their backward passes

Enter = Callable[[Any], Any]  # readies a unit for backward; it ignores its argument


@dataclass(eq=False, slots=True)
class _Call:
    kind: str  # "root" for the outermost call, "block", or another kind of unit
    start: int  # the number of the first node that was made during the call
    enter: Enter


class Calls:
    """The calls of one model's units that made autograd nodes.

    `weights` returns the `id` of each of the model's leaf tensors.
    """

    def __init__(self, weights: Callable[[], Container[int]]) -> None:
        self._weights = weights
        self._calls: list[_Call] = []  # in the order of their ends, so the inner ones come first
        self._ends: list[int] = []  # for each call, the number of the first node after it
        self._open: deque[_Call] = deque(maxlen=64)  # outermost calls whose graphs are not freed
        self._leaf_inputs: deque[int] = deque(
            maxlen=64
        )  # the `id` of recent inputs that are leaves
        self._hidden_until = 0  # the end of the last call that was added as `hidden`
        self._input, self._gradient = object(), object()  # our keys in a node's metadata

    def begin(self, call: Arguments) -> int:
        """Mark the inputs of a call that is starting. Return the `start` to pass to `add`."""
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, Tensor) and value.requires_grad:
                if (node := cast(Any, value.grad_fn)) is None:
                    self._leaf_inputs.append(id(value))
                else:
                    node.metadata[self._input] = True
        return autograd.next_number()

    def add(self, kind: str, start: int, enter: Enter, hidden: bool = False) -> None:
        """Record a call that has just ended. `hidden` says that backward may go around the hooks on
        outputs: see `hides_tensors` and `may_continue_graph`."""
        if (end := autograd.next_number()) == start:
            return
        if self._ends and end < self._ends[-1]:  # another thread, which has its own numbers
            del self._calls[:], self._ends[:]
        elif len(self._ends) > 2 * _MAX_CALLS:
            del self._calls[:-_MAX_CALLS], self._ends[:-_MAX_CALLS]
        self._calls.append(call := _Call(kind, start, enter))
        if kind == "root":
            self._open.append(call)
        self._ends.append(end)
        if hidden:
            self._hidden_until = end

    def add_gradients(self, gradients: Iterable[Any], enter: Enter) -> None:
        """Call `enter` when a later pass goes through `gradients`, made with `create_graph=True`.

        Their nodes were made in backward, so they belong to no call. On an accelerator they also
        have the numbers of another thread.
        """
        for gradient in gradients:
            gradient.grad_fn.metadata[self._gradient] = enter
            gradient.register_hook(enter)

    def _around(self, node: Any) -> list[_Call]:
        """The calls whose ranges hold the number of `node`, the outermost first."""
        calls: list[_Call] = []
        number = autograd.number(node)
        for at in range(bisect_right(self._ends, number), len(self._calls)):
            if (call := self._calls[at]).start <= number:
                calls.insert(0, call)
            if call.kind == "root":
                break
        return calls

    def made(self, node: Any) -> bool:
        """Whether `node` was made during one of the model's calls, or is one of its gradients'."""
        return bool(self._calls) and (self._gradient in node.metadata or bool(self._around(node)))

    def hook_entries(self, roots: Sequence[Any], frees_graph: bool) -> list[Any]:
        """Hook each node at which a backward pass from `roots` enters a call. Return the handles.

        `frees_graph` says that no later pass can use this graph. Once all of a model's graphs are
        freed, the backward passes of other models cost it no walk.
        """
        first = nodes(roots) if self._open else []
        # Each node to visit, with the calls that the node before it on the path belongs to.
        waiting: list[tuple[Any, list[_Call]]] = [(node, []) for node in first]
        around: dict[Any, list[_Call]] = {}  # the calls that each visited node belongs to
        hooks: dict[tuple[Any, Enter], None] = {}  # an ordered set
        weights, unrelated = cache(self._weights), set[Any]()
        while waiting:
            node, came_from = waiting.pop()
            if enter := node.metadata.get(self._gradient):
                # A double backward. Enter at its roots, which are the same place on every rank.
                hooks |= dict.fromkeys((root, enter) for root in first)
                continue
            if node not in around:
                inside = self._around(node)
                if inside != came_from and inside and not self._leads_in(node, weights, unrelated):
                    inside = came_from
                around[node] = inside
                hooks_follow = inside and inside[0].start >= self._hidden_until
                if not (hooks_follow and any(call.kind == "block" for call in inside)):
                    waiting += [(source, inside) for source in inputs_of(node)]
            hooks |= dict.fromkeys((node, c.enter) for c in around[node] if c not in came_from)
        for call in {inside[0] for inside in around.values() if inside} if frees_graph else ():
            if call in self._open:
                self._open.remove(call)
        return [node.register_prehook(_returning_nothing(enter)) for node, enter in hooks]

    def _leads_in(self, start: Any, weights: Callable[[], Any], unrelated: set[Any]) -> bool:
        """Whether `start` leads to a marked input or to a weight. `unrelated` collects the nodes
        that are known not to, so that none is searched twice."""
        visited = []
        for node in _walk([start], skipping=unrelated):
            if self._input in node.metadata:
                return True
            leaf = getattr(node, "variable", None)
            if leaf is not None and (id(leaf) in self._leaf_inputs or id(leaf) in weights()):
                return True
            visited.append(node)
        unrelated.update(visited)
        return False


def hook_bases(outputs: Iterable[Tensor], start: int, enter: Enter) -> None:
    """Call `enter` when backward reaches the base of an output that is a view.

    Changing a view in place replaces its node, and FSDP's hook is lost with that. The node of its
    base stays.
    """
    _hook_new(map(autograd.base_node, outputs), start, _returning_nothing(enter))


def hook_outputs(outputs: Sequence[Tensor], start: int, enter: Callable[[Any], None]) -> None:
    """Call `enter` when backward reaches an output or its base, if that was made since `start`."""
    _hook_new({*(out.grad_fn for out in outputs), *map(autograd.base_node, outputs)}, start, enter)


def _hook_new(candidates: Iterable[Any], start: int, hook: Callable[[Any], None]) -> None:
    """Hook the nodes that were made since `start`. An older one belongs to the call's inputs."""
    if (end := autograd.next_number()) != start:
        for node in candidates:
            if node is not None and start <= autograd.number(node) < end:
                node.register_prehook(hook)


def _returning_nothing(enter: Enter) -> Callable[[Any], None]:
    """Autograd would take anything that a pre-hook returns for the new gradients."""

    def hook(grads: Any) -> None:
        enter(None)

    return hook


def hides_tensors(output: Any, call: Arguments | None = None) -> bool:
    """Whether `output` holds an object that FSDP cannot search for tensors.

    An argument of `call` that is returned after the first item, as a key-value cache is, does not
    count.
    """
    if isinstance(output, Tensor | str | int | float | None):
        return False
    if isinstance(output, Mapping | list | tuple):
        items = output.values() if isinstance(output, Mapping) else output
        return any(hides_tensors(item, call if at else None) for at, item in enumerate(items))
    return call is None or not any(output is v for v in (*call.args, *call.kwargs.values()))


def may_continue_graph(call: Arguments) -> bool:
    """Whether an argument may come from inside an earlier call, as a key-value cache does."""
    values = [*call.args, *call.kwargs.values()]
    return hides_tensors(values) or any(getattr(v, "grad_fn", None) is not None for v in values)


def nodes(roots: Iterable[Any]) -> list[Any]:
    """The autograd nodes of `roots`, which are tensors or `GradientEdge`s."""
    starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    return [node for node in starts if node is not None]


def inputs_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def leaves(roots: Iterable[Any]) -> Iterator[Tensor]:
    """Every leaf tensor of the graph behind `roots`. It visits every node, so it is slow."""
    return (node.variable for node in _walk(nodes(roots)) if hasattr(node, "variable"))


def _walk(starts: list[Any], skipping: Container[Any] = ()) -> Iterator[Any]:
    """`starts` and every node that they lead to, the nearest first."""
    seen, waiting = set(starts), deque(starts)
    while waiting:
        yield (node := waiting.popleft())
        new = [each for each in inputs_of(node) if each not in seen and each not in skipping]
        seen.update(new)
        waiting += new

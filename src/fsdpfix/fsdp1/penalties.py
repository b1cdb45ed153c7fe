"""Refusing a loss that reads FSDP1's flat shards, unless that is the same as reading the weights.

It is if the loss only adds a sum over the elements, as weight decay does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..compat import autograd
from ..engine import calls
from ..errors import USE_FSDP2, FsdpFixError

_LINEAR = "Add Sub Rsub Neg Sum Stack Cat View UnsafeView Squeeze Unsqueeze Clone ToCopy"
_ELEMENTWISE = f"{_LINEAR} Mul Div Pow Abs Sqrt Exp Log Log1P Clamp Where Relu Sigmoid Tanh"


@dataclass(frozen=True)
class _Value:
    """What a node has computed from shards."""

    name: str  # of one of them
    summed: bool = False
    wrong: str | None = None  # the operation that needed the whole weight


def check(roots: Sequence[Any], names: Mapping[int, str], in_model: Callable[[Any], bool]) -> None:
    """`names` has the trained shards by `id`. Nodes `in_model` read unsharded weights."""
    values: dict[Any, _Value | None] = {None: None}
    waiting = calls.nodes(roots)
    while waiting:
        node = waiting[-1]
        inputs = [] if in_model(node) else [each for each, _ in node.next_functions]
        if missing := [each for each in inputs if each not in values]:
            waiting += missing
        elif name := names.get(id(getattr(waiting.pop(), "variable", None))):
            values[node] = _Value(name)
        else:
            values[node] = _after(node, [values[each] for each in inputs])
    for value in map(values.get, calls.nodes(roots)):
        if value and value.wrong:
            raise FsdpFixError(
                f"The loss computes {value.wrong} from {value.name} outside a forward pass, where "
                f"FSDP1 holds only this rank's flat piece of it. {USE_FSDP2}"
            )


def _after(node: Any, inputs: list[_Value | None]) -> _Value | None:
    found, kind = [each for each in inputs if each], node.name().partition("Backward")[0]
    if not found or (kind == "Mul" and autograd.multiplies_by_zero(node)):
        return None
    if wrong := next((each for each in found if each.wrong), None):
        return wrong
    if not any(each.summed for each in found):
        return _Value(found[0].name, kind == "Sum", None if kind in _ELEMENTWISE.split() else kind)
    scales = len(found) == 1 and (kind == "Mul" or (kind == "Div" and inputs[0] is not None))
    linear = (kind in _LINEAR.split() or scales) and all(each.summed for each in found)
    return _Value(found[0].name, True, None if linear else kind)

"""A formula for logits: a tree of operations, each of which treats every token's row by itself.

So the formula can be evaluated for any chunk of the tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rows(NamedTuple):
    """A leaf with one row for each token: hidden states, or logits that are small enough to
    keep."""

    tensor: Tensor


class Call(NamedTuple):
    """`F.linear`, or the tensor method `name` of the first argument. Any argument may be a
    formula."""

    name: str
    args: tuple[Any, ...]


Formula = Rows | Call


def evaluate(formula: Any) -> Any:
    if isinstance(formula, Rows):
        return formula.tensor
    if not isinstance(formula, Call):
        return formula
    args = [evaluate(arg) for arg in formula.args]
    if formula.name == "linear":
        return F.linear(*args)
    return getattr(args[0], formula.name)(*args[1:])


def evaluate_plainly(formula: Formula) -> Tensor:
    """`evaluate` with autocast off, so that the dtypes are those from when the formula was made."""
    with torch.autocast(tensors_in(formula)[0].device.type, enabled=False):
        return evaluate(formula)


def mapped(formula: Any, change: Callable[[Tensor], Tensor], *, weights: bool) -> Any:
    """The formula with `change` applied to each `Rows`, and with `weights` to its other tensors."""
    if isinstance(formula, Rows):
        return Rows(change(formula.tensor))
    if isinstance(formula, Call):
        args = tuple(mapped(arg, change, weights=weights) for arg in formula.args)
        return Call(formula.name, args)
    return change(formula) if weights and isinstance(formula, Tensor) else formula


def tensors_in(formula: Any) -> list[Tensor]:
    if isinstance(formula, tuple):
        return [tensor for arg in formula for tensor in tensors_in(arg)]
    return [formula] if isinstance(formula, Tensor) else []


def rows_in(formula: Any) -> list[Tensor]:
    """The tensor of each `Rows`, in the order in which `mapped` visits them."""
    if isinstance(formula, Call):
        return [tensor for arg in formula.args for tensor in rows_in(arg)]
    return [formula.tensor] if isinstance(formula, Rows) else []


def weights_in(formula: Any) -> list[Tensor]:
    """The weights of the formula's `linear` calls."""
    if not isinstance(formula, Call):
        return []
    inner = [weight for arg in formula.args for weight in weights_in(arg)]
    return [*inner, formula.args[1]] if formula.name == "linear" else inner

"""A formula for logits: operations that treat each token's row by itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rows(NamedTuple):
    """A tensor with a row for each token: hidden states, or logits that are small."""

    tensor: Tensor


class Call(NamedTuple):
    """`linear`, or a method of the first argument. The others may be formulas, too."""

    name: str
    args: tuple[Any, ...]


Formula = Rows | Call


def evaluate(formula: Any) -> Any:
    if isinstance(formula, Rows):
        return formula.tensor
    if not isinstance(formula, Call):
        return formula
    args = [evaluate(each) for each in formula.args]
    return (
        F.linear(*args) if formula.name == "linear" else getattr(args[0], formula.name)(*args[1:])
    )


def evaluate_plainly(formula: Formula) -> Tensor:
    """In the dtypes that it has, whatever autocast is on by now."""
    with torch.autocast(tensors_in(formula)[0].device.type, enabled=False):
        return evaluate(formula)


def with_rows(formula: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The formula for other rows. `change` selects them from each tensor that has rows."""
    if isinstance(formula, Rows):
        return Rows(change(formula.tensor))
    if isinstance(formula, Call):
        return Call(formula.name, tuple(with_rows(each, change) for each in formula.args))
    return formula


def mapped(formula: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """With `change` applied to every tensor, the weights too."""
    if isinstance(formula, Rows):
        return Rows(change(formula.tensor))
    if isinstance(formula, Call):
        return Call(formula.name, tuple(mapped(each, change) for each in formula.args))
    return change(formula) if isinstance(formula, Tensor) else formula


def tensors_in(formula: Any) -> list[Tensor]:
    if isinstance(formula, tuple):
        return [tensor for each in formula for tensor in tensors_in(each)]
    return [formula] if isinstance(formula, Tensor) else []


def weights_in(formula: Any) -> list[Tensor]:
    """Those of its `linear` calls."""
    if not isinstance(formula, Call):
        return []
    inner = [weight for each in formula.args for weight in weights_in(each)]
    return [*inner, formula.args[1]] if formula.name == "linear" else inner

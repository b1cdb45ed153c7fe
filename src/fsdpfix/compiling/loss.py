"""Cross entropy of a formula for logits, with one chunk of them in memory at a time.

torch's `linear_cross_entropy` takes nothing between the product and the loss, such as a cap.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import formulas
from .formulas import Formula
from .function import Compiler

_LEAST_ROWS, _MOST_ROWS = 128, 2048


def cross_entropy(
    code: Compiler, formula: Formula, target: Tensor, ignore_index: int, label_smoothing: float
) -> Tensor:
    """Each row's loss, in at least float32."""
    # A chunk's logits take about as much memory as the head's weight.
    widths = [each.size(1) for each in formulas.weights_in(formula)]
    rows = min(max(_LEAST_ROWS, *widths), _MOST_ROWS) if widths else len(target)
    split = cache(lambda tensor: tensor.split(rows) if len(tensor) > rows else (tensor,))
    function = _recomputed if widths and torch.is_grad_enabled() else _losses
    losses = []
    with torch.autocast(target.device.type, enabled=False):
        for at, labels in enumerate(split(target)):
            chunk = formulas.with_rows(formula, lambda tensor, at=at: split(tensor)[at])  # type: ignore[misc]
            args = chunk, labels, ignore_index, label_smoothing
            losses.append(code.run(function, args, {}, function, labels.shape)[0])
    return torch.cat(losses) if len(losses) > 1 else losses[0]


def _losses(formula: Formula, target: Tensor, ignore_index: int, label_smoothing: float) -> Tensor:
    logits = formulas.evaluate(formula)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(logits, target, reduction="none", **options)  # type: ignore[arg-type]


def _recomputed(*args: object) -> Tensor:
    return checkpoint(lambda: _losses(*args), use_reentrant=False)  # type: ignore[arg-type]

"""Cross entropy of a formula for logits, with only one chunk of the logits in memory at a time.

torch's `linear_cross_entropy` will not do: it allows no operation between the head and the loss,
such as a soft cap.
"""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import formulas
from .formulas import Formula
from .function import Compiler

_LEAST_ROWS, _MOST_ROWS = 128, 2048


def cross_entropy(
    code: Compiler | None,
    formula: Formula,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """Each row's loss, in at least float32. `code` compiles it, unless it is None."""
    # With as many rows as the head has inputs, a chunk's logits are the size of the head's weight.
    widths = [weight.size(1) for weight in formulas.weights_in(formula)]
    rows = min(max(_LEAST_ROWS, *widths), _MOST_ROWS) if widths else len(target)
    split = cache(lambda tensor: tensor.split(rows) if len(tensor) > rows else (tensor,))

    def chunk_of(at: int, tensor: Tensor) -> Tensor:
        return split(tensor)[at]

    function = _recomputed if widths and torch.is_grad_enabled() else _losses
    losses = []
    with torch.autocast(target.device.type, enabled=False):
        for at, labels in enumerate(split(target)):
            chunk = formulas.mapped(formula, partial(chunk_of, at), weights=False)
            args = chunk, labels, ignore_index, label_smoothing
            if code is None:
                losses.append(function(*args))
            else:
                losses.append(code.run(function, args, {}, function, labels.shape)[0])
    return torch.cat(losses) if len(losses) > 1 else losses[0]


def _losses(formula: Formula, target: Tensor, ignore_index: int, label_smoothing: float) -> Tensor:
    logits = formulas.evaluate(formula)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(logits, target, reduction="none", **options)  # type: ignore[arg-type]


def _recomputed(*args: object) -> Tensor:
    """`_losses`, with the chunk's logits recomputed in backward and not saved."""
    return checkpoint(lambda: _losses(*args), use_reentrant=False)  # type: ignore[arg-type]

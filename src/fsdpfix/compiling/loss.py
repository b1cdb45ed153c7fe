"""Cross entropy of a formula for logits, with only one chunk of the logits in memory at a time.

torch's `linear_cross_entropy` will not do: it allows no operation between the head and the loss,
such as a soft cap.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..compat import compiler
from . import formulas
from .formulas import Formula
from .function import Compiler
from .gradients import refuse_create_graph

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

    losses = []
    with torch.autocast(target.device.type, enabled=False):
        for at, labels in enumerate(split(target)):
            chunk = formulas.mapped(formula, partial(chunk_of, at), weights=False)
            losses.append(_chunk_losses(code, chunk, labels, ignore_index, label_smoothing))
    return torch.cat(losses) if len(losses) > 1 else losses[0]


def _chunk_losses(
    code: Compiler | None, formula: Formula, target: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    """One chunk's losses, with none of its logits saved for backward."""

    def run(function: Callable[..., Any], formula: Formula) -> Any:
        args = formula, target, ignore_index, smoothing
        return code.run(function, args, {}, function, target.shape)[0] if code else function(*args)

    if not (formulas.weights_in(formula) and torch.is_grad_enabled()):
        return run(_losses, formula)
    if code is None or not _can_scale_gradients(formula):
        return run(_recomputed, formula)
    with torch.no_grad():
        detached = formulas.mapped(formula, Tensor.detach, weights=True)
        losses, grads = run(_losses_and_gradients, detached)
    losses = _ScalesGradients.apply([losses, *grads], *formulas.rows_in(formula))
    # A mean over no labels sends back infinite gradients, which ignored rows must not multiply.
    return torch.where(target != ignore_index, losses, 0)


def _can_scale_gradients(formula: Formula) -> bool:
    """Whether only the rows need gradients, and those can be computed before backward.

    In float16 they cannot: small ones underflow unless the loss scale reaches them first.
    """
    inputs = formulas.tensors_in(formula)
    trained_rows = sum(tensor.requires_grad for tensor in formulas.rows_in(formula))
    return (
        0 < trained_rows == sum(tensor.requires_grad for tensor in inputs)
        and all(tensor.dtype != torch.float16 for tensor in inputs)
        and not compiler.has_saved_tensors_hooks()
    )


def _losses(formula: Formula, target: Tensor, ignore_index: int, label_smoothing: float) -> Tensor:
    logits = formulas.evaluate(formula)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(logits, target, reduction="none", **options)  # type: ignore[arg-type]


def _recomputed(*args: object) -> Tensor:
    """`_losses`, with the chunk's logits recomputed in backward and not saved."""
    return checkpoint(lambda: _losses(*args), use_reentrant=False)  # type: ignore[arg-type]


def _losses_and_gradients(formula: Formula, *args: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`_losses`, and the gradient of their sum for each of `rows_in(formula)`."""

    def losses_of(*rows: Tensor) -> Tensor:
        given = list(rows)
        return _losses(formulas.mapped(formula, lambda _: given.pop(0), weights=False), *args)

    losses, backward = torch.func.vjp(losses_of, *formulas.rows_in(formula))[:2]
    return losses, backward(torch.ones_like(losses))


class _ScalesGradients(torch.autograd.Function):
    """Puts the results of `_losses_and_gradients` in the graph.

    Each loss depends on its own row alone, so backward only has to scale each row's gradient. That
    spares a frozen head the product that would recompute its logits.
    """

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *rows: Tensor) -> Tensor:
        ctx.save_for_backward(*results[1:])
        return results[0]

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> Any:
        refuse_create_graph()
        return None, *((grad * scales[:, None]).to(grad.dtype) for grad in ctx.saved_tensors)

"""Moving transformers' activation checkpoint from around a block's `__call__` to around `forward`.

Newer transformers puts it there by itself. FSDP's hooks then run only once, and the recomputation
becomes part of the compiled graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

_FUNCTION = "_gradient_checkpointing_func"  # an attribute of each block


class _Postponed:
    """Takes the place of a block's checkpoint function. It checkpoints nothing, and only tells
    `around_forward` that a checkpoint is due."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint, self.is_due = checkpoint, False

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        self.is_due = True
        try:
            return function(*args)
        finally:
            self.is_due = False


def is_around_call(block: nn.Module) -> bool:
    """Whether the block's `__call__` is that of transformers, which applies the checkpoint."""
    definers = (cls for cls in type(block).__mro__ if "__call__" in vars(cls))
    return next(definers).__name__ == "GradientCheckpointingLayer"


def postpone(block: nn.Module) -> None:
    """Replace the block's checkpoint function. Call it before each pass, since the user may turn
    checkpointing on at any time."""
    if not isinstance(function := vars(block).get(_FUNCTION), _Postponed | None):
        vars(block)[_FUNCTION] = _Postponed(function)


def around_forward(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, inside the checkpoint that this call has postponed, if any."""
    postponed = vars(block).get(_FUNCTION)
    if isinstance(postponed, _Postponed) and postponed.is_due:
        return partial(_recomputed, postponed.checkpoint, forward)
    return forward


def _recomputed(checkpoint: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args)

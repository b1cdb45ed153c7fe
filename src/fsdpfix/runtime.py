"""The public calls on a model that is sharded, by either generation of FSDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import nn

from .distributed.clip import clip_grad_norm_
from .fsdp1 import summoning
from .fsdp2 import gathering
from .fsdp2.step import steps_in

__all__ = ["clip_grad_norm_", "gathered"]
_M = TypeVar("_M", bound=nn.Module)


@contextmanager
def gathered(model: _M) -> Iterator[_M]:
    """Gather every weight once, and run no collective until the block ends.

    Every rank must enter. Inside, ranks may generate different lengths or nothing, and may call
    submodules directly. Edits to the weights are written back on exit. Backward is refused.
    """
    with ExitStack() as stack:
        gathering.require_reachable(model)
        for step in steps_in(model):
            stack.enter_context(gathering.gathered(step))
        stack.enter_context(summoning.summoned(model))
        yield model

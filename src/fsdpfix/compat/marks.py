"""The flag from which transformers decides that a module is sharded.

Seeing it, `generate` keeps ranks in step at one collective a token, and audio models turn
LayerDrop off.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from . import modules

_FLAG = "_is_fsdp_managed_module"


@contextmanager
def lowered(model: nn.Module) -> Iterator[None]:
    """Let ranks go their own ways for the length of the block."""
    raised = [own for own in map(vars, modules.walk(model)) if own.get(_FLAG)]
    for own in raised:
        own[_FLAG] = False
    try:
        yield
    finally:
        for own in raised:
            own[_FLAG] = True


def remove(unsharded: Iterable[nn.Module]) -> None:
    """Take the flag off those of `unsharded` that do not generate."""
    for module in unsharded:
        if not hasattr(module, "generate"):
            vars(module).pop(_FLAG, None)

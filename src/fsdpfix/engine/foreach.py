"""Making two of torch's `foreach` kernels tell of their writes, and take shards among tensors.

On CUDA, `zero_grad(set_to_none=False)` and `GradScaler` write without moving a version counter or
clearing a copy-on-write mark, which are how fsdpfix notices an edit without waiting for the device.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors, watching
from .process import Patch, replace


def _call(kernel: Any, batch: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    """DTensor fails on a list with a plain tensor or a second mesh in it."""
    by_layout = defaultdict(list)
    for each in batch:
        by_layout[tensors.is_dtensor(each) and tensors.placement_and_local(each)[0]].append(each)
    for layout in sorted(by_layout, key=bool):  # the DTensors' call shares `found_inf` among ranks
        kernel(by_layout[layout], *args, **kwargs)
    for each in batch:
        watching.note_write(tensors.local(each))


def _wrapped(kernel: Any) -> Any:
    @wraps(kernel)
    def run(self: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        call = kernel if tensors.is_compiling() or not self else partial(_call, kernel)
        call(self, *args, **kwargs)

    return run


def _install() -> Callable[[], None]:
    undo = ExitStack()
    for name in watching.UNSEEN_KERNELS:
        replace(undo, torch, name, _wrapped(getattr(torch, name)))
    return undo.close


KERNELS = Patch(_install)

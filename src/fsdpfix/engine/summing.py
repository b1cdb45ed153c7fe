"""Adding up the gradients of micro-batches, in a few kernels however many there are.

Under mixed precision autograd cannot do it, since the sum is kept in a wider dtype. A cast and an
addition for each adapter would launch hundreds of kernels in every micro-batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors
from ..planning.sizes import buckets


def add_up(
    totals: Sequence[Any], grads: Sequence[Tensor], dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    """Add each gradient to its total, which is None at first and may be changed in place. Each sum
    has its entry of `dtypes`, and the device of its gradient."""
    sums: dict[int, Tensor] = {}
    alike: dict[tuple[torch.dtype, bool], list[int]] = defaultdict(list)
    for at, (total, grad, dtype) in enumerate(zip(totals, grads, dtypes, strict=True)):
        if _is_plain(grad) and (
            total is None or (_is_plain(total) and total.device == grad.device)
        ):
            alike[dtype, total is None].append(at)
        else:
            sums[at] = grad.to(dtype) if total is None else total.to(grad.device, dtype) + grad
    for (dtype, is_first), positions in alike.items():
        for bucket in buckets([grads[at].nbytes for at in positions]):  # the casts take memory
            chosen = positions[bucket]
            # A `foreach` addition of two dtypes would launch a kernel for each tensor.
            found = new = tensors.cast_each([grads[at] for at in chosen], [dtype] * len(chosen))
            if not is_first:
                found = tensors.cast_each([totals[at] for at in chosen], [dtype] * len(chosen))
                tensors.add_each(found, new)
            sums.update(zip(chosen, found, strict=True))
    return [sums[at] for at in range(len(grads))]


def _is_plain(grad: Tensor) -> bool:
    """Not a DTensor, not sparse, and with no graph from `create_graph=True`."""
    return type(grad) is Tensor and grad.layout is torch.strided and not grad.requires_grad

"""Noticing that ranks no longer hold the same replicated parameters.

Each rank updates its own copy, so an update that depends on the rank would go unseen. So now and
then each rank sums the parameters' norms, and sends that in the all-reduce of the used-parameter
mask. A sum that is computed on a device is sent one step later, which avoids a host sync.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, filterfalse

import torch
from torch import Tensor

from ..compat import tensors, watching
from ..errors import FsdpFixError

_NOTHING = -(2**62)  # sent when there is no measurement: it loses every maximum
_SCALE = 2**24  # the sum travels as an integer
_TOLERANCE = 1e-6  # different kinds of device may round an optimizer's step differently


class Drift:
    def __init__(self) -> None:
        self._steps = 0
        self._versions = 0  # the sum of the parameters' version counters
        self._writes = 0  # by how much that grew in the last step
        self._which = 0  # a checksum of which parameters went into `_sum`
        self._sum: Callable[[], Tensor | None] = lambda: None  # of their norms, once on the CPU

    def bounds(self, params: Sequence[Tensor], trained: Sequence[Tensor]) -> list[int]:
        """Return four numbers, whose maxima over the ranks go to `check`. Call it once a step.

        `params` are the replicated parameters. `trained` are those that some rank trained in the
        last step, and is empty in the first.
        """
        total, which = self._sum(), self._which
        self._sum = lambda: None
        self._steps += 1
        # An optimizer writes the same number of times in each step. Any other number may mean a new
        # initialisation, so it is measured at once.
        writes = sum(map(tensors.version, params)) - self._versions
        unusual, self._writes = writes != self._writes, writes
        self._versions += writes
        if unusual or self._steps <= 4 or self._steps % 16 == 0:
            ids = set(map(id, trained or [param for param in params if param.requires_grad]))
            chosen = [id(param) in ids and param.is_floating_point() for param in params]
            self._which = zlib.crc32(bytes(chosen))
            measured = _sum_of_norms(list(compress(params, chosen)))
            if measured is not None and measured.is_cpu:
                total, which = measured, self._which
            elif measured is not None:
                self._sum = watching.fetch(measured)
        if total is None or not abs(value := total.item() * _SCALE) < -_NOTHING:
            return [_NOTHING] * 4
        return [round(value), -round(value), which, -which]


def _sum_of_norms(params: list[Tensor]) -> Tensor | None:
    batches: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for param in filterfalse(tensors.has_no_data, params):
        batches[param.dtype].append(param)
    norms = [norm.float() for same in batches.values() for norm in tensors.norms(same, 2)]
    return torch.stack(norms).sum() if norms else None


def check(most: int, least_negated: int, which: int, which_negated: int) -> None:
    comparable = which == -which_negated  # ranks may begin with different adapters
    if comparable and most + least_negated > _TOLERANCE * abs(most) + 1:
        raise FsdpFixError(
            "The replicated adapters differ between the ranks. Something has changed them by each "
            "rank's own data or random numbers: a new initialisation, a write in the forward pass, "
            "an update from autograd.grad(create_graph=True), or an optimizer that samples. Make "
            "the same update on every rank, with the same seed."
        )

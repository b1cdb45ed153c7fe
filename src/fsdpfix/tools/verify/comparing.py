"""Measuring how far a rank's run is from that of the unsharded process."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from .reading import Tensors
from .report import Gap
from .training import Trace


def distance(got: Tensor | None, want: Tensor) -> float:
    """The norm of the difference. Infinite if `got` is missing, misshapen or not finite."""
    if got is None or got.shape != want.shape:
        return math.inf
    difference = got - want if want.is_complex() else got.double() - want.double()
    return _finite(difference.norm().item())


def _finite(value: float) -> float:
    return value if math.isfinite(value) else math.inf


def compare(
    stage: str, where: str, got: Tensors, want: Tensors, sizes: Mapping[str, float], floor: float
) -> Iterator[Gap]:
    """Each tensor's distance from the expected one, as a share of its entry in `sizes`.

    A size counts as at least `floor` times the largest. Otherwise a tensor that should be zero
    would fail on rounding noise alone.
    """
    least = floor * max(sizes.values(), default=0) or 1e-30
    for name, tensor in want.items():
        yield Gap(stage, name, where, distance(got.get(name), tensor) / max(sizes[name], least))


def compare_runs(
    got: Trace, want: Trace, updates: Mapping[str, float], rank: int, batch: int, floor: float
) -> Iterator[Gap]:
    least = floor * max(map(abs, want.losses.values())) or 1e-30
    for step, (ours, theirs) in enumerate(zip(got.gradients, want.gradients, strict=True)):
        where, loss = f"rank {rank}, step {step + 1}", want.losses[step, batch]
        share = abs(got.losses[step, batch] - loss) / max(abs(loss), least)
        yield Gap("loss", "the loss", where, _finite(share))
        if ours is not None and theirs is not None:
            norms = {name: distance(0 * grad, grad) for name, grad in theirs.items()}
            yield from compare("gradients", where, ours, theirs, norms, floor)
    yield from compare("weights", f"rank {rank}", got.weights, want.weights, updates, floor)

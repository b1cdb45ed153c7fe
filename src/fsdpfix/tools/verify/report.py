"""What `verify` found."""

import math
from dataclasses import dataclass

# Each stage, and what its gaps are a share of.
STAGES = {
    "loss": "its value",
    "gradients": "its norm",
    "weights": "its update",
    "adapter": "its update",
}


@dataclass(frozen=True)
class Gap:
    """The worst disagreement of one stage."""

    stage: str  # one of STAGES
    tensor: str
    where: str  # the rank, and the step or the reader
    share: float

    def __str__(self) -> str:
        amount = f"is off by {self.share:.1e} of {STAGES[self.stage]}"
        amount = amount if math.isfinite(self.share) else "is missing, misshapen or not finite"
        amount = amount if self.share else "is equal"
        subject = f"the gradient of {self.tensor}" if self.stage == "gradients" else self.tensor
        return f"{subject} ({self.where}) {amount}"


@dataclass(frozen=True)
class Report:
    """True if the ranks trained as one process does."""

    ranks: int
    device: str
    steps: int
    tolerance: float
    gaps: tuple[Gap, ...] = ()  # one for each stage that ran
    error: str | None = None  # why the ranks stopped, if they did
    traceback: str | None = None

    @property
    def worst(self) -> Gap | None:
        """The largest gap. If the runs agree to the bit, that of a trained tensor."""
        return max(self.gaps, key=lambda gap: (gap.share, gap.stage == "gradients"), default=None)

    @property
    def ok(self) -> bool:
        return self.error is None and all(gap.share <= self.tolerance for gap in self.gaps)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.error is not None:
            return f"FAIL: {self.error}"
        ranks = f"{self.ranks} {self.device} rank{'s' * (self.ranks > 1)}"
        verdict, relation = ("PASS", "agree") if self.ok else ("FAIL", "differ")
        worst = f"Worst: {self.worst}; the limit is {self.tolerance:g}."
        return f"{verdict}: {ranks} and one process {relation}. {worst}"

    __repr__ = __str__  # so that `assert verify(...)` shows the verdict

"""The checks, in the order in which they run."""

from dataclasses import dataclass
from enum import Enum


class Group(Enum):
    """A process group that one card can hold. NCCL refuses two ranks on the same card."""

    NONE = "none"
    FAKE = "fake"  # one process acts as the first of FAKE_WORLD ranks, and sends nothing
    NATIVE = "native"  # NCCL, with one rank
    SHARED = "shared"  # gloo, with two ranks on the card

    @property
    def processes(self):
        return 2 if self is Group.SHARED else 1


FAKE_WORLD = 8


@dataclass(frozen=True)
class Check:
    name: str
    target: str  # "module:function". It takes the device, and returns a line for the report.
    group: Group
    sanitized: bool = False
    has_limit: bool = True  # or it only reports a figure


def _check(name, target, group, **options):
    return Check(name, f"{__package__}.checks.{target}", group, **options)


PROBE = _check("device", "probe:describe", Group.NONE)
CHECKS = (
    _check("peak", "memory:peak_while_sharding", Group.FAKE),
    _check("nccl", "training:one_rank", Group.NATIVE),
    _check("offload", "training:pinned_offload", Group.SHARED),
    _check("bf16", "training:bf16", Group.SHARED),
    _check("4-bit", "quantized:bytes_after_a_gather", Group.SHARED),
    # Not under the sanitizer, whose calls of `data_ptr()` clear the copy-on-write marks.
    _check("resident", "residency:gather_counts", Group.SHARED),
    _check("races", "races:two_ranks", Group.SHARED, sanitized=True),
    _check("time", "timing:step_time", Group.FAKE, has_limit=False),
)

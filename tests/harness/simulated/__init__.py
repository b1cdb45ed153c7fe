"""An accelerator for machines that have none: the device "sim" and the backend "simccl".

Real FSDP runs on it, on the code path that it takes on a GPU. Memory is host memory and kernels
run at once, but it has:

- streams and events, which report unordered accesses and memory that is reused too early;
- autograd's own thread, pinned memory, and an error when an operation mixes devices;
- a limit on memory, and counts of bytes in use, host syncs and collectives.

It does not show CUDA's kernels and allocator, NCCL's own stream and time-outs, the host's accesses
to pinned memory, or any time.
"""

from .building import build, why_unavailable
from .events import Event, require_no_hazard, take
from .registration import BACKEND, device, is_started, limit, peak, start, used

__all__ = [
    "BACKEND",
    "Event",
    "build",
    "device",
    "is_started",
    "limit",
    "peak",
    "require_no_hazard",
    "start",
    "take",
    "used",
    "why_unavailable",
]

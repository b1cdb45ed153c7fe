"""How much of a device's memory this process may use, and how much it does."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Usage(NamedTuple):
    """In bytes. A device that cannot tell has a capacity of 0."""

    capacity: int = 0  # what torch's allocator holds, and what it could still get
    used: int = 0
    peak: int = 0  # since `reset_peak`


def usage(device: torch.device, ranks: int, *, has_pools: bool = False) -> Usage:
    """It reads counters on the CPU, and does not wait for the device.

    On the CPU, all of the `ranks` are taken to share the machine. With `has_pools`, all that the
    allocator has reserved counts as used: a CUDA graph's pool looks free, and serves nothing else.
    """
    if device.type == "cpu":
        return _of_process(ranks)
    module: Any = getattr(torch, device.type)
    if not hasattr(module, "mem_get_info"):
        return Usage()
    (free, total), stats = module.mem_get_info(device), module.memory_stats(device)
    capacity = free + stats.get("reserved_bytes.all.current", 0)
    if fraction := getattr(module, "get_per_process_memory_fraction", None):
        capacity = min(capacity, int(total * fraction(device)))
    kind = "reserved_bytes" if has_pools else "allocated_bytes"
    return Usage(capacity, stats.get(f"{kind}.all.current", 0), stats.get(f"{kind}.all.peak", 0))


def reset_peak(device: torch.device) -> None:
    if hasattr(module := getattr(torch, device.type), "reset_peak_memory_stats"):
        module.reset_peak_memory_stats(device)


def empty_cache(device: torch.device) -> None:
    if hasattr(module := getattr(torch, device.type), "empty_cache"):
        module.empty_cache()


def _of_process(ranks: int) -> Usage:
    """Only Linux tells. It keeps no peak that could be reset, so the peak is the current use."""
    used = 1024 * _number_in("/proc/self/status", r"VmRSS:\s*(\d+)")
    capacity = used + 1024 * _number_in("/proc/meminfo", r"MemAvailable:\s*(\d+)") // ranks
    if container := _number_in("/sys/fs/cgroup/memory.max", r"(\d+)"):
        capacity = min(capacity, container // ranks)
    return Usage(capacity, used, used)


def _number_in(file: str, pattern: str) -> int:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return int(found[1]) if found else 0

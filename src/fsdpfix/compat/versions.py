"""Which releases of a host have a fault that fsdpfix patches."""

import re
import sys


def _at_least(package: str, release: tuple[int, int]) -> bool:
    """Of the imported package, which an installed one of the same name need not be."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= release


def accelerate_loads_optimizer_state() -> bool:
    """Whether a sharded FSDP2 checkpoint restores the state of an optimizer that has none yet."""
    return _at_least("accelerate", (1, 13))


def audiocraft_reads_handle() -> bool:
    """Whether its `purge_fsdp` knows `_handle`, which took the place of `_handles` in torch 2.1."""
    return _at_least("audiocraft", (1, 3))

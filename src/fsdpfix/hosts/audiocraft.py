"""audiocraft 1.0.0 to 1.2.0: its `purge_fsdp` reads FSDP1's `_handles`, which torch 2.1 renamed."""

from typing import Any

from ..compat import purge_fsdp, versions
from .edits import Edit, Host, NotNeeded


def _edits(module: Any) -> list[Edit]:
    if versions.audiocraft_reads_handle():
        raise NotNeeded("its purge_fsdp already handles torch 2.1 and later")
    return [Edit("purge_fsdp", "model", purge_fsdp, around=False)]


HOST = Host({"audiocraft.optim.fsdp": _edits})

"""axolotl, which replaces accelerate's FSDP2 sharding functions with its own.

The patch edits them in axolotl's module. Whether axolotl assigns them to accelerate before or after
`patch()`, accelerate then calls fsdpfix's.
"""

from .accelerate import host
from .edits import Host

HOST = Host(
    {"axolotl.monkeypatch.accelerate.fsdp2": host.sharding_edits},
    runs_on=("transformers", "accelerate", "peft", "trl"),
)

"""axolotl: the functions that it puts in the place of accelerate's.

They are replaced in axolotl's own module, so that what it assigns to accelerate is already ours.
"""

from .accelerate import host
from .edits import Host

HOST = Host(
    {"axolotl.monkeypatch.accelerate.fsdp2": host.sharding_edits},
    runs_on=("transformers", "accelerate", "peft", "trl"),
)

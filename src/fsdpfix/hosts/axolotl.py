"""axolotl: the functions that it puts in the place of accelerate's.

They are replaced in axolotl's own module, so that what it assigns to accelerate is already ours.
"""

from typing import Any

from .accelerate import host
from .edits import Edit, Host


def _edits(module: Any) -> list[Edit]:
    return host.sharding_edits()


HOST = Host(
    {"axolotl.monkeypatch.accelerate.fsdp2": _edits},
    runs_on=("transformers", "accelerate", "peft", "trl"),
)

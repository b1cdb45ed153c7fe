"""PEFT: its FSDP1 wrap policy, which Trainer imports when it wraps a model."""

from typing import Any

from .. import wrap
from .edits import Edit, Host


def _edits(module: Any) -> list[Edit]:
    return [Edit("fsdp_auto_wrap_policy", "model", wrap.fsdp_auto_wrap_policy)]


HOST = Host({"peft.utils.other": _edits})

"""TRL: its trainers shard through Trainer, accelerate and PEFT."""

from typing import Any, NoReturn

from .edits import Host, NotNeeded

_BENEATH = ("transformers", "accelerate", "peft")


def _edits(module: Any) -> NoReturn:
    raise NotNeeded(f"the patches of {', '.join(_BENEATH)} cover it")


HOST = Host({"trl": _edits}, runs_on=_BENEATH)

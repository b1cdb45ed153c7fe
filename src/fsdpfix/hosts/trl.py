"""TRL: its weight sync to vLLM. Its trainers shard through Trainer, accelerate and PEFT."""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor

from ..weights.merging import merged_parameters
from . import wrapped
from .edits import Edit, Host, NotNeeded, Original

_BENEATH = ("transformers", "accelerate", "peft")


def _named_params(original: Original, generation: Any) -> Iterator[tuple[str, Tensor]]:
    """Under FSDP1 TRL sends PEFT's names, unmerged, and under FSDP2 it cannot merge into 4 bits."""
    view = wrapped.adapted_view(generation.model)
    if view is None or "" not in view.peft_models():
        return original(generation)
    return merged_parameters(view.model)


def _sync(module: Any) -> list[Edit]:
    name = "VLLMGeneration._iter_named_params"
    return [Edit(name, "self", _named_params, around=True, optional=True)]


def _edits(module: Any) -> NoReturn:
    raise NotNeeded(f"the patches of {', '.join(_BENEATH)} cover it")


HOST = Host({"trl": _edits, "trl.generation.vllm_generation": _sync}, runs_on=_BENEATH)

"""Assisted generation, in which each rank drafts as many tokens as suit its own prompt."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..compat import fsdp1, modules, tensors
from ..errors import FsdpFixError
from .ranks import Ranks


def is_assisted(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """transformers' `synced_gpus` cannot run a finished rank on in this mode."""
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    early = kwargs.get("assistant_early_exit", getattr(config, "assistant_early_exit", None))
    return kwargs.get("assistant_model") is not None or early is not None


def refuse_sharded(kwargs: Mapping[str, Any], ranks: Ranks) -> None:
    draft = kwargs.get("assistant_model")
    if not isinstance(draft, nn.Module) or ranks.size == 1:
        return
    shards = any(tensors.is_dtensor(param) for _, _, param in modules.places(draft))
    if shards or not all(map(fsdp1.in_summon, fsdp1.units(draft))):
        raise FsdpFixError(
            "assistant_model is sharded, and ranks would call it different numbers of times. "
            "Generate inside `with fsdpfix.gathered(assistant_model):`."
        )

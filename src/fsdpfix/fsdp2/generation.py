"""Letting ranks finish `generate` at different times."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from ..engine import fsdp_flag, generating
from ..engine.arguments import Arguments
from .units import Units


def in_step(
    units: Units, module: nn.Module, name: str, call: Arguments, is_root: bool
) -> AbstractContextManager[Any]:
    """The context that keeps the ranks' all-gathers in step during one call that generates.

    `is_root` is whether that call began the forward pass. This may add keywords to `call`.
    """
    if name == generating.IN_THREAD:
        generating.prepare_thread(module, call, units.ranks.device)
        return _joining(units, is_root)
    if _generate_module(module).startswith("peft.") or units.order.is_joining:
        return nullcontext()  # PEFT hands over to the base model's, which is asked in turn
    return nullcontext() if sync_ranks(units, module, call.kwargs) else _joining(units, is_root)


def _generate_module(module: nn.Module) -> str:
    """The name of the Python module that defines this model's `generate`."""
    return next((cls.__module__ for cls in type(module).__mro__ if "generate" in vars(cls)), "")


def sync_ranks(units: Units, module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Ask transformers to keep a finished rank running the model, and return whether it will.

    Its `synced_gpus` costs one collective a token, and works only on the default process group.
    """
    if (
        _generate_module(module) != "transformers.generation.utils"
        or units.ranks.size != dist.get_world_size()
    ):
        return False
    if kwargs.get("synced_gpus") is None and not _is_assisted(module, kwargs):
        kwargs["synced_gpus"] = units.ranks.size > 1
    return bool(kwargs.get("synced_gpus"))


@contextmanager
def _joining(units: Units, is_root: bool) -> Iterator[None]:
    """Inside, a rank that has finished takes part in the others' all-gathers."""
    groups = [*units.blocks, *units.embeddings, *units.heads]
    needed = [group for group in groups if not (group.is_sharded or is_root)]
    for group in groups:
        if group.is_sharded_post_forward:
            group.invalidate()
    with fsdp_flag.cleared(units.model), units.order.joining():
        yield
    for group in groups:  # a rank that ran a unit may have cached it, and one that joined has not
        group.invalidate()
    for group in needed:
        group.unshard()


def _is_assisted(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """transformers' `synced_gpus` does not work in assisted generation."""
    early = generating.option(model, kwargs, "assistant_early_exit")
    return kwargs.get("assistant_model") is not None or early is not None

"""Letting ranks finish `generate` at different times."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from ..engine import fsdp_flag, generating
from ..engine.arguments import Arguments
from .runtime import Runtime


def in_step(
    step: Runtime, module: nn.Module, name: str, call: Arguments, is_root: bool
) -> AbstractContextManager[Any]:
    """The context for one call, which may be the forward root. This may add to `call`."""
    if name == generating.IN_THREAD:
        generating.prepare_thread(module, call, step.ranks.device)
        return _joining(step, is_root)
    if _home(module).startswith("peft.") or step.order.is_joining:
        return nullcontext()  # PEFT hands over to the base model's, which is asked in turn
    return nullcontext() if sync_ranks(step, module, call.kwargs) else _joining(step, is_root)


def _home(module: nn.Module) -> str:
    return next((cls.__module__ for cls in type(module).__mro__ if "generate" in vars(cls)), "")


def sync_ranks(step: Runtime, module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """transformers can run a finished rank on, at one collective a token, but only for the world.

    Ask for that if possible, and return whether it will.
    """
    if _home(module) != "transformers.generation.utils" or step.ranks.size != dist.get_world_size():
        return False
    if kwargs.get("synced_gpus") is None and not _is_assisted(module, kwargs):
        kwargs["synced_gpus"] = step.ranks.size > 1
    return bool(kwargs.get("synced_gpus"))


@contextmanager
def _joining(step: Runtime, is_root: bool) -> Iterator[None]:
    units = [group for groups in step.by_kind.values() for group in groups]
    needed = [group for group in units if not (group.is_sharded or is_root)]
    for group in units:
        if group.is_sharded_post_forward:
            group.invalidate()
    with fsdp_flag.cleared(step.model), step.order.joining():
        yield
    for group in units:  # a rank that ran a unit may have cached it, and one that joined has not
        group.invalidate()
    for group in needed:
        group.unshard()


def _is_assisted(model: nn.Module, kwargs: Mapping[str, Any]) -> bool:
    """transformers' `synced_gpus` cannot run a finished rank on in this mode."""
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    early = kwargs.get("assistant_early_exit", getattr(config, "assistant_early_exit", None))
    return kwargs.get("assistant_model") is not None or early is not None

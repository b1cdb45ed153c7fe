"""The generation methods, in which each rank may call the model a different number of times."""

import copy
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .arguments import Arguments

IN_THREAD = "generate_batch"  # transformers' continuous batching, which has its own thread
METHODS = "generate", IN_THREAD
_CONFIG = "continuous_batching_config"


def option(model: nn.Module, kwargs: Mapping[str, Any], name: str) -> Any:
    """What a call of `generate` with `kwargs` uses for one of transformers' options, or None."""
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    values = kwargs.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def prepare_thread(model: nn.Module, call: Arguments, device: torch.device) -> None:
    """Prepare a call of `generate_batch`: turn its CUDA graphs off, since replaying one would skip
    the hooks that keep the ranks in step."""
    names = list(inspect.signature(getattr(type(model), IN_THREAD)).parameters)[1:]
    call.args, call.kwargs = (), dict(zip(names, call.args, strict=False)) | call.kwargs
    if _CONFIG in names:
        outer = call.kwargs.get("generation_config") or getattr(model, "generation_config", None)
        given = call.kwargs.get(_CONFIG) or getattr(outer, _CONFIG, None)
        new = importlib.import_module("transformers").ContinuousBatchingConfig
        call.kwargs[_CONFIG] = config = copy.copy(given) if given else new()
        config.use_cuda_graph = False
    # The thread has a stream of its own, which would not wait for the root's all-gather.
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()

"""TRL: its weight sync to vLLM, and the scale of distillation losses.

Its trainers shard through Trainer, accelerate and PEFT.
"""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor

from ..compat.fsdp2 import setting
from ..fsdp2.runtime import runtimes_in
from ..weights.merging.merged_weights import merged_parameters
from . import wrapped
from .edits import Edit, Host, NotNeeded, Original
from .transformers.host import count_for_one_rank

_BENEATH = ("transformers", "accelerate", "peft")
_DIVIDE_BY_ALL_TOKENS = {"gkd": "GKDTrainer", "gold": "GOLDTrainer", "iw_opd": "IWOPDTrainer"}


def _merged(original: Original, generation: Any, *args: Any) -> Iterator[tuple[str, Tensor]]:
    """Under FSDP1 TRL sends PEFT's names, unmerged, and under FSDP2 it cannot merge into 4 bits."""
    view = wrapped.adapted_view(generation.model)
    if view is None or "" not in view.peft_models():
        return original(generation, *args)
    return merged_parameters(view.model)


def _as_under_fsdp(original: Original, generation: Any) -> Iterator[tuple[str, Tensor]]:
    """TRL knows only of accelerate's FSDP, and not of a model that transformers has sharded."""
    backend = generation._dist  # noqa: SLF001
    version = 2 if runtimes_in(generation.model) else backend.fsdp_version
    with setting(backend, fsdp_version=version):
        for name, value in original(generation):  # under FSDP1, a buffer keeps PEFT's prefix
            yield name.removeprefix("base_model.model."), value


def _sync(module: Any) -> list[Edit]:
    """From 1.21, TRL's own functions around the one that reads FSDP's shards rename the weights
    and add the buffers. Before that, the outermost merges the adapter in place."""
    edit = functools.partial(Edit, optional=True)
    if not hasattr(getattr(module, "VLLMGeneration", None), "_iter_model_params"):
        return [edit("VLLMGeneration._iter_named_params", "self", _merged)]
    return [
        edit("VLLMGeneration._iter_model_params", "self", _as_under_fsdp),
        edit("VLLMGeneration._iter_fsdp_params", "self model lora_layers", _merged),
    ]


def _loss(trainer: str, module: Any) -> list[Edit]:
    name = f"{trainer}.compute_loss"
    return [Edit(name, "self model inputs ...", count_for_one_rank, optional=True)]


def _edits(module: Any) -> NoReturn:
    raise NotNeeded(f"the patches of {', '.join(_BENEATH)} cover it")


HOST = Host(
    {
        "trl": _edits,
        "trl.generation.vllm_generation": _sync,
        **{
            f"trl.experimental.{name}.{name}_trainer": functools.partial(_loss, trainer)
            for name, trainer in _DIVIDE_BY_ALL_TOKENS.items()
        },
    },
    runs_on=_BENEATH,
)

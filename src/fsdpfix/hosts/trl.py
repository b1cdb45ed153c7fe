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

_RUNS_ON = ("transformers", "accelerate", "peft")
# These trainers divide one rank's loss by the token count of all ranks. The keys are module names.
_DIVIDE_BY_ALL_TOKENS = {"gkd": "GKDTrainer", "gold": "GOLDTrainer", "iw_opd": "IWOPDTrainer"}


def _merged(original: Original, generation: Any, *args: Any) -> Iterator[tuple[str, Tensor]]:
    """Give vLLM the base model's weights with the adapter merged in.

    Under FSDP1, TRL would send unmerged weights under PEFT's names. Under FSDP2 it cannot merge
    into a 4-bit base.
    """
    view = wrapped.adapted_view(generation.model)
    if view is None or "" not in view.peft_models():
        return original(generation, *args)
    return merged_parameters(view.model)


def _as_under_fsdp(original: Original, generation: Any) -> Iterator[tuple[str, Tensor]]:
    """Make TRL take its FSDP2 path for any model that `apply_fsdp2` has sharded.

    TRL goes by accelerate's FSDP settings, which are off if transformers sharded the model.
    """
    backend = generation._dist  # noqa: SLF001
    version = 2 if runtimes_in(generation.model) else backend.fsdp_version
    with setting(backend, fsdp_version=version):
        for name, value in original(generation):  # under FSDP1, a buffer keeps PEFT's prefix
            yield name.removeprefix("base_model.model."), value


def _sync(module: Any) -> list[Edit]:
    """The edits of the weight sync, which depend on TRL's version.

    From 1.21, only `_iter_fsdp_params` is replaced: the TRL functions that call it rename the
    weights and add the buffers. Before that, the outermost function merges the adapter in place, so
    that one is replaced.
    """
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
    raise NotNeeded(f"the patches of {', '.join(_RUNS_ON)} cover it")


HOST = Host(
    {
        "trl": _edits,
        "trl.generation.vllm_generation": _sync,
        **{
            f"trl.experimental.{name}.{name}_trainer": functools.partial(_loss, trainer)
            for name, trainer in _DIVIDE_BY_ALL_TOKENS.items()
        },
    },
    runs_on=_RUNS_ON,
)

"""Trainer under FSDP1: wrap once, with PEFT's policy, and always run the wrapper.

FSDP2 shards in place, so there it is enough to patch accelerate.
"""

import functools
from typing import Any

from torch import nn

from ..compat import fsdp_version
from ..unwrap import call_method, has_attr
from .edits import Edit, Host, Original, require


def _is_wrapped(model: nn.Module) -> bool:
    return any(fsdp_version(module) == 1 for module in model.modules())


def _uses_fsdp1(trainer: Any) -> bool:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    return (
        trainer.is_fsdp_enabled
        and getattr(plugin, "fsdp_version", 1) == 1
        and trainer.accelerator.distributed_type == "FSDP"
    )


def _wrap_model(host: Any, original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Both `train` and `evaluate` start here, and run the model that it returns.

    Left alone, `evaluate` wraps without PEFT's policy, and 4.53.0's `train` drops the wrapper.
    """
    model: nn.Module = original(trainer, *args, **kwargs)
    if model is not trainer.model or not _uses_fsdp1(trainer):
        return model
    if not _is_wrapped(model):
        _set_policy(host, trainer)
        model = trainer.model = trainer.model_wrapped = trainer.accelerator.prepare(model)
    if has_attr(model, "generate"):  # FSDP hands the call inward with the root still in shards
        vars(model)["generate"] = functools.partial(call_method, model, "generate")
    return model


def _unwrap_model(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Before version 5, `train` unwraps every unit of a wrapped model, leaving only shards."""
    if kwargs.get("recursive") and _is_wrapped(model):
        return model
    return original(model, *args, **kwargs)


def _set_policy(host: Any, trainer: Any) -> None:
    """Trainer's own step that chooses PEFT's policy and QLoRA's dtype."""
    if hasattr(host.Trainer, "_fsdp_qlora_plugin_updates"):
        trainer._fsdp_qlora_plugin_updates()  # noqa: SLF001
    elif host._is_peft_model(trainer.model):  # noqa: SLF001
        host.update_fsdp_plugin_peft(trainer.model, trainer.accelerator)


def _edits(module: Any) -> list[Edit]:
    if not hasattr(getattr(module, "Trainer", None), "_fsdp_qlora_plugin_updates"):
        require(module, "update_fsdp_plugin_peft _is_peft_model")
    wrap_model = functools.partial(_wrap_model, module)
    return [
        Edit("Trainer._wrap_model", "self model ...", wrap_model, around=True),
        Edit(
            "unwrap_model", "model ...", _unwrap_model, around=True, optional=True, everywhere=False
        ),
    ]


HOST = Host({"transformers.trainer": _edits}, runs_on=("accelerate", "peft"))

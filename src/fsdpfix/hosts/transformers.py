"""transformers: Trainer's wrapping under FSDP1, its choice of optimizer, and saving.

Under FSDP1 it must wrap once, with PEFT's policy, and always run the wrapper.
"""

import functools
from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from ..compat import fsdp_version
from ..unwrap import call_method, has_attr
from ..weights import host_saving
from . import peft, settings, wrapped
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
    if trainer.is_fsdp_enabled and (optimizer := _optimizer_class(trainer)):
        settings.expect_optimizer(model, optimizer)
    if model is not trainer.model or not _uses_fsdp1(trainer):
        return model
    if not _is_wrapped(model):
        flags = "activation_checkpointing", "gradient_checkpointing"
        if any(vars(trainer.args).get(flag) for flag in flags):
            settings.expect_recomputation(model)
        _set_policy(host, trainer)
        model = trainer.model = trainer.model_wrapped = trainer.accelerator.prepare(model)
    if has_attr(model, "generate"):  # FSDP hands the call inward with the root still in shards
        vars(model)["generate"] = functools.partial(call_method, model, "generate")
    return model


def _optimizer_class(trainer: Any) -> type | None:
    """The model may be sharded before the optimizer is made."""
    if trainer.optimizer is not None:
        return type(vars(trainer.optimizer).get("optimizer", trainer.optimizer))
    with suppress(Exception):  # it wants the model, which it would change; Trainer will ask again
        given = getattr(trainer, "optimizer_cls_and_kwargs", None)
        found = (given or trainer.get_optimizer_cls_and_kwargs(trainer.args))[0]
        return found if isinstance(found, type) else None
    return None


def _save_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer gathers the whole base for an adapter, or with sharded state dicts saves nothing."""
    view = wrapped.adapted_view(trainer.model) if trainer.is_fsdp_enabled else None
    if view is None:
        return original(trainer, *args, **kwargs)
    accelerator, in_checkpoint = trainer.accelerator, any(args[1:]) or kwargs.get("_internal_call")
    plugin = accelerator.state.fsdp_plugin
    with ExitStack() as undo:
        if adapters_alone := "" in view.peft_models() and hasattr(view.root, "save_pretrained"):
            call = None if in_checkpoint else "save_model()"
            state = host_saving.gathered_clone(view, view.root, call).state_dict()
            vars(accelerator)["get_state_dict"] = lambda *args, **kwargs: state
            undo.callback(vars(accelerator).pop, "get_state_dict")
        if adapters_alone or not in_checkpoint:
            undo.callback(setattr, plugin, "state_dict_type", plugin.state_dict_type)
            plugin.state_dict_type = type(plugin.state_dict_type).FULL_STATE_DICT
        return original(trainer, *args, **kwargs)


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
        Edit("Trainer.save_model", "self output_dir _internal_call ...", _save_model, around=True),
        Edit(
            "unwrap_model", "model ...", _unwrap_model, around=True, optional=True, everywhere=False
        ),
    ]


def _save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model that has adapters from transformers' own `add_adapter`."""
    if getattr(model.config, "distributed_config", None):  # transformers has sharded it itself
        return original(model, *args, **kwargs)
    return peft.save_pretrained(original, model, *args, **kwargs)


def _saving(module: Any) -> list[Edit]:
    name = "PreTrainedModel.save_pretrained"
    return [Edit(name, "self save_directory ...", _save_pretrained, around=True)]


HOST = Host(
    {"transformers.trainer": _edits, "transformers.modeling_utils": _saving},
    runs_on=("accelerate", "peft"),
)

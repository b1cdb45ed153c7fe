"""transformers: Trainer's wrapping under FSDP1, its choice of optimizer, and saving.

Under FSDP1 it must wrap once, with PEFT's policy, and always run the wrapper.
"""

import functools
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp2, fsdp_version
from ..distributed import meeting
from ..unwrap import call_method, has_attr
from ..weights import host_saving
from ..wrap import fsdp_auto_wrap_policy
from . import peft, presharded, settings, transformers_sharded, unloaded, wrapped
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
    _take_over(trainer)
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


def _take_over(trainer: Any) -> None:
    """Not in `__init__`, after which a subclass or the user may still change the model."""
    if not transformers_sharded.needs_taking_over(trainer):
        return
    if optimizer := _optimizer_class(trainer):
        settings.expect_optimizer(trainer.model, optimizer)
    presharded.take_over(trainer.model, [] if trainer.optimizer is None else [trainer.optimizer])


def _before_optimizer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _take_over(trainer)
    return original(trainer, *args, **kwargs)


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
    plugin, call = accelerator.state.fsdp_plugin, None if in_checkpoint else "save_model()"
    # A subclass may read any weight from the state dict.
    own_save = type(trainer)._save.__module__ != original.__module__  # noqa: SLF001
    with ExitStack() as undo:
        if adapters_alone := host_saving.saves_adapters_alone(view.root) and not own_save:
            state = host_saving.gathered_clone(view, host_saving.wanted(view), call).state_dict()
            vars(accelerator)["get_state_dict"] = lambda *args, **kwargs: state
            undo.callback(vars(accelerator).pop, "get_state_dict")
        elif call:
            meeting.require_all(view.ranks(), call)
        if adapters_alone or not in_checkpoint:
            undo.callback(setattr, plugin, "state_dict_type", plugin.state_dict_type)
            plugin.state_dict_type = type(plugin.state_dict_type).FULL_STATE_DICT
        return original(trainer, *args, **kwargs)


def _resume(
    original: Original, trainer: Any, resume_from_checkpoint: Any, *args: Any, **kwargs: Any
) -> Any:
    """Trainer does not see the PEFT model in an FSDP1 wrapper, as after `save_only_model`."""
    folder = resume_from_checkpoint
    _take_over(trainer)
    if transformers_sharded.is_ours(trainer):
        return transformers_sharded.load_model(trainer, folder)
    view = wrapped.adapted_view(trainer.model) if _uses_fsdp1(trainer) else None
    if (
        not view
        or not host_saving.is_peft_model(view.root)
        or any(Path(folder).glob("pytorch_model*"))
    ):
        return original(trainer, folder, *args, **kwargs)
    return transformers_sharded.load_adapters(view, folder)


def _evaluate(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer counts a batch once for each tensor-parallel rank that shares it."""
    accelerator = trainer.accelerator
    share = getattr(getattr(accelerator, "parallelism_config", None), "tp_size", 1)
    if share == 1 or not wrapped.has_adapters(trainer.model):
        return original(trainer, *args, **kwargs)
    from accelerate.utils import recursively_apply

    gather, for_metrics = accelerator.gather, trainer.gather_function

    def first_of_each(rows: Tensor) -> Tensor:
        return torch.cat(rows.tensor_split(accelerator.num_processes)[::share])

    def gather_once(data: Any) -> Any:
        vars(accelerator)["gather"] = lambda data: recursively_apply(first_of_each, gather(data))
        try:
            return for_metrics(data)
        finally:
            del vars(accelerator)["gather"]

    with fsdp2.setting(trainer, gather_function=gather_once):
        return original(trainer, *args, **kwargs)


def _unwrap_model(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Before version 5, `train` unwraps every unit of a wrapped model, leaving only shards."""
    if kwargs.get("recursive") and _is_wrapped(model):
        return model
    return original(model, *args, **kwargs)


def _set_policy(host: Any, trainer: Any) -> None:
    """Trainer's own step that chooses PEFT's policy and QLoRA's dtype."""
    plugin = trainer.accelerator.state.fsdp_plugin
    if not plugin.use_orig_params and wrapped.has_adapters(trainer.model):
        plugin.auto_wrap_policy = fsdp_auto_wrap_policy(trainer.model)  # it may be no PeftModel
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
            "Trainer._load_from_checkpoint", "self resume_from_checkpoint ...", _resume, around=True
        ),
        Edit(
            "Trainer._prepare_for_training",
            "self ...",
            _before_optimizer,
            around=True,
            optional=True,
        ),
        Edit("Trainer.evaluation_loop", "self dataloader ...", _evaluate, around=True),
        Edit("Trainer.save_model", "self output_dir _internal_call ...", _save_model, around=True),
        Edit(
            "unwrap_model", "model ...", _unwrap_model, around=True, optional=True, everywhere=False
        ),
        *transformers_sharded.edits(module),
    ]


def _model_edits(module: Any) -> list[Edit]:
    # For a model that has adapters from transformers' own `add_adapter`.
    name = "PreTrainedModel.save_pretrained"
    saving = Edit(name, "self save_directory ...", peft.save_pretrained, around=True)
    return [saving, *unloaded.edits(module)]


HOST = Host(
    {"transformers.trainer": _edits, "transformers.modeling_utils": _model_edits},
    runs_on=("accelerate", "peft"),
)

"""The edits of transformers: how Trainer wraps, scales the loss, evaluates, saves and resumes.

Under FSDP1, Trainer must wrap the model exactly once, with PEFT's policy, and from then on always
call the wrapper. In these functions `host` is the module `transformers.trainer`.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp2, fsdp_version, modules
from ...distributed import barriers
from ...distributed.optimizers import Kind
from ...engine import methods
from ...engine.arguments import Arguments
from ...errors import FsdpFixError
from ...unwrap import call_method, unwrap
from ...weights import host_saving
from ...wrap import fsdp_auto_wrap_policy
from .. import peft, presharded, settings, wrapped
from ..edits import Edit, Host, Original, require
from . import presharded_trainer, unloaded

_SPLIT = "_prepare_context_parallel_inputs"  # a method of Trainer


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
    """Around `Trainer._wrap_model`, which both `train` and `evaluate` call to get the model to run.

    Unpatched, `evaluate` wraps the model without PEFT's policy, and in 4.53.0 `train` discards the
    wrapper.
    """
    _take_over(trainer)
    model: nn.Module = original(trainer, *args, **kwargs)
    if trainer.is_fsdp_enabled and (optimizer := _optimizer_kind(trainer)):
        settings.expect_optimizer(model, optimizer, 1 if _uses_fsdp1(trainer) else 2)
    if trainer.accelerator.distributed_type == "FSDP":
        _load_as_trainer_does(host, trainer)
    if model is not trainer.model or not _uses_fsdp1(trainer):
        return model
    if not _is_wrapped(model):
        settings.expect_trainer(model, trainer.args)
        _set_policy(host, trainer)
        model = trainer.model = trainer.model_wrapped = trainer.accelerator.prepare(model)
        if "fsdpfix" not in vars(model):  # `apply_fsdp1` wraps `generate` itself
            methods.wrap(unwrap(model), "generate", functools.partial(_generate, model))
    return model


def _generate(wrapper: Any, model: nn.Module, method: Any, call: Arguments) -> Any:
    """Run `generate` with the FSDP1 root unsharded.

    FSDP1 forwards `generate` to the inner model, and trainers often unwrap the model before calling
    it. Either way the root's `forward`, which would unshard its parameters, never runs.
    """
    with fsdp2.setting(model, generate=method):
        return call.run(functools.partial(call_method, wrapper, "generate"))


def _load_as_trainer_does(host: Any, trainer: Any) -> None:
    """Make a subclass that cannot load FSDP checkpoints use Trainer's own loaders.

    Under FSDP, Trainer passes the model to `_load_from_checkpoint`. An override that takes no
    model, as in sentence-transformers, would fail to resume, and only log its failure to load the
    best model.
    """
    if len(inspect.signature(trainer._load_from_checkpoint).parameters) > 1:  # noqa: SLF001
        return
    subclass_load_best = trainer._load_best_model  # noqa: SLF001

    def load_best() -> None:
        # Run the subclass's method for its other effects, with the loading turned into a no-op.
        with fsdp2.setting(trainer, _load_from_checkpoint=id):
            subclass_load_best()
        host.Trainer._load_best_model(trainer)  # noqa: SLF001

    load = MethodType(host.Trainer._load_from_checkpoint, trainer)  # noqa: SLF001
    vars(trainer).update(_load_from_checkpoint=load, _load_best_model=load_best)


def _take_over(trainer: Any) -> None:
    """Give a model that transformers has sharded to `apply_fsdp2`, if that is still to do.

    This does not happen in `Trainer.__init__`, because a subclass or the user may change the model
    after that.
    """
    if not presharded_trainer.needs_taking_over(trainer):
        return
    if optimizer := _optimizer_kind(trainer):
        settings.expect_optimizer(trainer.model, optimizer, 2)
    presharded.take_over(trainer.model, [] if trainer.optimizer is None else [trainer.optimizer])


def _before_optimizer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _take_over(trainer)
    return original(trainer, *args, **kwargs)


def _optimizer_kind(trainer: Any) -> Kind | None:
    """The class and settings of Trainer's optimizer, which may not be built yet. None if
    unknown."""
    if trainer.optimizer is not None:
        return Kind.of(wrapped.inner_optimizer(trainer.optimizer))
    # For some optimizers this raises unless it is given the model, which it would then change. Any
    # real error comes again when Trainer builds the optimizer.
    with suppress(Exception):
        given = getattr(trainer, "optimizer_cls_and_kwargs", None)
        cls, options = given or trainer.get_optimizer_cls_and_kwargs(trainer.args)
        return Kind(cls, options) if isinstance(cls, type) else None
    return None


def _save_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `Trainer.save_model`: gather only the adapters.

    Unpatched, Trainer gathers the full base to save an adapter or, with sharded state dicts,
    silently saves nothing.
    """
    view = wrapped.adapted_view(trainer.model) if trainer.is_fsdp_enabled else None
    if view is None:
        return original(trainer, *args, **kwargs)
    accelerator, in_checkpoint = trainer.accelerator, any(args[1:]) or kwargs.get("_internal_call")
    plugin, call = accelerator.state.fsdp_plugin, None if in_checkpoint else "save_model()"
    # A subclass that overrides `_save` may read any weight, so it gets the full state dict.
    overrides_save = type(trainer)._save.__module__ != original.__module__  # noqa: SLF001
    with ExitStack() as undo:
        if adapters_alone := host_saving.saves_adapters_alone(view.root) and not overrides_save:
            state = host_saving.gathered_clone(view, host_saving.wanted(view), call).state_dict()
            vars(accelerator)["get_state_dict"] = lambda *args, **kwargs: state
            undo.callback(vars(accelerator).pop, "get_state_dict")
        elif call:
            barriers.require_all(view.ranks(), call)
        if adapters_alone or not in_checkpoint:
            undo.callback(setattr, plugin, "state_dict_type", plugin.state_dict_type)
            plugin.state_dict_type = type(plugin.state_dict_type).FULL_STATE_DICT
        return original(trainer, *args, **kwargs)


def _resume(
    original: Original, trainer: Any, resume_from_checkpoint: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `Trainer._load_from_checkpoint`.

    A checkpoint from `save_only_model` holds only the adapter's files. Trainer would not load them
    under FSDP1, because it does not recognise a PEFT model inside the wrapper.
    """
    folder = resume_from_checkpoint
    _take_over(trainer)
    if presharded_trainer.is_ours(trainer):
        return presharded_trainer.load_model(trainer, folder)
    view = wrapped.adapted_view(trainer.model) if _uses_fsdp1(trainer) else None
    if (
        not view
        or not host_saving.is_peft_model(view.root)
        or any(Path(folder).glob("pytorch_model*"))
    ):
        return original(trainer, folder, *args, **kwargs)
    return presharded_trainer.load_adapters(view, folder)


def _evaluate(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Gather each evaluation batch once. Trainer would count it once for each of the ranks that
    share it, and cut a short last batch in the wrong place."""
    accelerator = trainer.accelerator
    config = getattr(accelerator, "parallelism_config", None)
    tp_size, cp_size = getattr(config, "tp_size", 1), getattr(config, "cp_size", 1)
    if tp_size * cp_size == 1 or not wrapped.has_adapters(trainer.model):
        return original(trainer, *args, **kwargs)
    from accelerate.utils import recursively_apply

    gather, for_metrics = accelerator.gather, trainer.gather_function

    def first_of_each(rows: Tensor) -> Tensor:
        rows = torch.cat(rows.tensor_split(accelerator.num_processes)[::tp_size])
        if cp_size > 1 and rows.ndim == 1 and rows.is_floating_point():  # each piece's loss
            batches = accelerator.num_processes // (tp_size * cp_size)
            return rows.view(batches, cp_size, -1).mean(1).flatten()
        return torch.cat(rows.tensor_split(accelerator.num_processes // tp_size)[::cp_size])

    def gather_once(data: Any) -> Any:
        vars(accelerator)["gather"] = lambda data: recursively_apply(first_of_each, gather(data))
        try:
            return for_metrics(data)
        finally:
            del vars(accelerator)["gather"]

    step = trainer.prediction_step
    step = functools.partial(_predict_unsplit, trainer, step) if cp_size > 1 else step
    with fsdp2.setting(trainer, gather_function=gather_once, prediction_step=step):
        return original(trainer, *args, **kwargs)


def _predict_unsplit(
    trainer: Any, step: Any, model: nn.Module, inputs: Any, loss_only: bool, **kwargs: Any
) -> tuple[Any, ...]:
    """Trainer's `prediction_step` under context parallelism, which would return each rank's piece
    of a sequence as a row. Predict from entire sequences, and take only the loss from pieces."""
    if loss_only:
        return step(model, inputs, True, **kwargs)
    with _without_context_parallelism(trainer):
        loss, *predictions = step(model, inputs, False, **kwargs)
    if loss is not None:  # it is scaled for pieces. Splitting changes the inputs in place.
        copies = {key: v.clone() if torch.is_tensor(v) else v for key, v in inputs.items()}
        loss = step(model, copies, True, **kwargs)[0]
    return loss, *predictions


@contextmanager
def _without_context_parallelism(trainer: Any) -> Iterator[None]:
    """Split no inputs, and suspend the hooks with which accelerate drops the attention mask."""
    with ExitStack() as undo:
        unsplit = {_SPLIT: lambda model, inputs: (nullcontext, inputs)}
        undo.enter_context(fsdp2.setting(trainer, **unsplit))
        for hooks in map(modules.forward_pre_hooks, trainer.model.modules()):
            for key, hook in hooks.items():
                if getattr(hook, "__module__", None) == "accelerate.big_modeling":
                    undo.callback(hooks.update, {key: hook})
                    hooks[key] = lambda *unused: None
        yield


def _require_causal(original: Original, trainer: Any, model: Any, inputs: Any) -> Any:
    """Around the split for context parallelism, under which attention gets no mask. That is right
    only if each token is meant to see all the earlier ones in its row."""
    context, inputs = original(trainer, model, inputs)
    if context is nullcontext:
        return context, inputs
    if (mask := inputs.get("attention_mask")) is not None:
        is_wrong = mask.ndim == 2 and (mask[:, 1:].bool() > mask[:, :-1].bool()).any()
        seen, remedy = "the padding", 'Set the tokenizer\'s padding_side to "right".'
    else:
        positions = inputs.get("position_ids")
        is_wrong = getattr(positions, "ndim", 0) == 2 and (positions.diff() != 1).any()
        seen, remedy = "other sequences", "Pad the rows, without padding_free or flattening."
    if is_wrong and wrapped.has_adapters(trainer.model):
        raise FsdpFixError(
            "Context parallelism drops the attention mask, so the tokens of this batch would "
            f"attend to {seen} before them. {remedy}"
        )
    return context, inputs


def count_for_one_rank(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Around a `compute_loss`, whose `num_items_in_batch` counts the tokens of all the ranks.

    Trainer multiplies the loss by the number of ranks to make up for that count, which is wrong if
    the model ignored it, as BERT and T5 do. TRL's GKD divides by the count and does not multiply.
    So pass the mean count per rank and turn the multiplication off: FSDP's mean over the ranks is
    then right in every case.
    """
    count, accelerator = kwargs.get("num_items_in_batch"), trainer.accelerator
    is_sharded = accelerator.distributed_type == "FSDP" or presharded_trainer.is_ours(trainer)
    if count is None or not (is_sharded and trainer.args.average_tokens_across_devices):
        return original(trainer, *args, **kwargs)
    same_batch = getattr(trainer, "get_tp_size", lambda: 1)()
    kwargs["num_items_in_batch"] = count / (accelerator.num_processes // same_batch)
    with fsdp2.setting(trainer.args, average_tokens_across_devices=False):
        return original(trainer, *args, **kwargs)


def _unwrap_model(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Before transformers 5, `train` removes every FSDP1 wrapper from a model that is already
    wrapped, which leaves the layers with only their shards. Skip that."""
    if kwargs.get("recursive") and _is_wrapped(model):
        return model
    return original(model, *args, **kwargs)


def _set_policy(host: Any, trainer: Any) -> None:
    """Run the step of Trainer that sets PEFT's wrap policy and QLoRA's dtype on the FSDP plugin."""
    plugin = trainer.accelerator.state.fsdp_plugin
    if not plugin.use_orig_params and wrapped.has_adapters(trainer.model):
        # Trainer sets the policy only for a PeftModel, and other models can have adapters too.
        plugin.auto_wrap_policy = fsdp_auto_wrap_policy(trainer.model)
    if hasattr(host.Trainer, "_fsdp_qlora_plugin_updates"):
        trainer._fsdp_qlora_plugin_updates()  # noqa: SLF001
    elif host._is_peft_model(trainer.model):  # noqa: SLF001
        host.update_fsdp_plugin_peft(trainer.model, trainer.accelerator)


def _edits(module: Any) -> list[Edit]:
    if not hasattr(getattr(module, "Trainer", None), "_fsdp_qlora_plugin_updates"):
        require(module, "update_fsdp_plugin_peft _is_peft_model")
    wrap_model = functools.partial(_wrap_model, module)
    return [
        Edit("Trainer._wrap_model", "self model ...", wrap_model),
        Edit("Trainer._load_from_checkpoint", "self resume_from_checkpoint ...", _resume),
        Edit("Trainer._prepare_for_training", "self ...", _before_optimizer, optional=True),
        Edit("Trainer.compute_loss", "self model inputs ...", count_for_one_rank),
        Edit("Trainer.evaluation_loop", "self dataloader ...", _evaluate),
        Edit(f"Trainer.{_SPLIT}", "self model inputs", _require_causal, optional=True),
        Edit("Trainer.save_model", "self output_dir _internal_call ...", _save_model),
        Edit("unwrap_model", "model ...", _unwrap_model, optional=True, everywhere=False),
        *presharded_trainer.edits(module),
    ]


def _model_edits(module: Any) -> list[Edit]:
    # For a model that has adapters from transformers' own `add_adapter`.
    name = "PreTrainedModel.save_pretrained"
    saving = Edit(name, "self save_directory ...", peft.save_pretrained)
    return [saving, *unloaded.edits(module)]


HOST = Host(
    {"transformers.trainer": _edits, "transformers.modeling_utils": _model_edits},
    runs_on=("accelerate", "peft"),
)

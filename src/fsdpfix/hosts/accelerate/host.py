"""The edits of accelerate's `prepare`, activation checkpointing and gradient clipping.

accelerate compiles the model and remaps the optimizer's parameters outside `fsdp2_prepare_model`,
so replacing that function leaves both as they are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp1, fsdp_version, stock_units
from ...distributed import barriers, clip
from ...distributed.optimizers import Kind
from ...distributed.ranks import Ranks
from ...engine import replaced
from ...errors import FsdpFixError
from ...fsdp1 import listener
from ...fsdp2.runtime import runtimes_in
from ...quantization import packing
from .. import presharded, settings, wrapped
from ..edits import Edit, Host, NotNeeded, Original
from . import checkpoints, on_cpu, sharding

_BUILD_FIRST = (
    "Build it first, and pass it to prepare() together with the model, which then replicates the "
    "adapters on every rank."
)


def _uses_fsdp1(accelerator: Any) -> bool:
    return accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2


def _uses_tp(accelerator: Any) -> bool:
    return getattr(getattr(accelerator, "parallelism_config", None), "tp_enabled", False)


def _wraps(accelerator: Any) -> bool:
    """Whether `prepare` puts the model inside a wrapper module: DDP's or FSDP1's."""
    uses_ddp = accelerator.distributed_type.startswith("MULTI_") and not _uses_tp(accelerator)
    return uses_ddp or _uses_fsdp1(accelerator)


def _models_in(objects: Sequence[Any]) -> list[nn.Module]:
    return [each for each in objects if isinstance(each, nn.Module)]


def _optimizers_in(objects: Sequence[Any]) -> list[torch.optim.Optimizer]:
    return [each for each in objects if isinstance(each, torch.optim.Optimizer)]


def _prepare(original: Original, accelerator: Any, *objects: Any, **options: Any) -> Any:
    """Around `Accelerator.prepare`, the only call that sees a model together with its optimizer.

    Before sharding, record whether the optimizer needs replicated adapters. After it, under FSDP1,
    update the optimizer's parameters, and refuse one that would be wrong on flat shards.
    """
    optimizers = [wrapped.inner_optimizer(optimizer) for optimizer in _optimizers_in(objects)]
    if accelerator.distributed_type != "FSDP" or not optimizers:
        return original(accelerator, *objects, **options)
    for model in _models_in(objects):
        for optimizer in optimizers:
            settings.expect_optimizer(model, Kind.of(optimizer), 1 + accelerator.is_fsdp2)
    prepared = original(accelerator, *objects, **options)
    for optimizer in optimizers if _uses_fsdp1(accelerator) else ():
        for group in optimizer.param_groups:  # `use_orig_params=False` replaces them
            group["params"] = replaced.current(group["params"], "The optimizer")
        optimizer.register_step_pre_hook(listener.accept_sharded_scaler)
        trained = {id(p) for p in Kind.of(optimizer).params if p.requires_grad}
        for model in filter(wrapped.has_adapters, _models(accelerator)):
            if any(id(p) in trained and fsdp1.is_flattened(p) for p in model.parameters()):
                listener.require_support(optimizer, model, Ranks.of_group(), _BUILD_FIRST)
    return prepared


def _prepare_fsdp2_model(original: Original, accelerator: Any, model: nn.Module) -> nn.Module:
    """Around `fsdp2_prepare_model`: shard with fsdpfix, or fall back on the host's function."""
    if fsdp_version(model) and not presharded.is_presharded(model):
        return original(accelerator, model)
    # Go by where the original was defined, and not by where it was found: axolotl may have assigned
    # its function to accelerate before the patch.
    for_axolotl = str(getattr(original, "__module__", "")).startswith("axolotl.")
    if (ours := sharding.with_fsdp2(accelerator, model, for_axolotl)) is not None:
        return ours
    if not for_axolotl:
        return _left_to_accelerate(model, lambda: original(accelerator, model))
    wrapped.log_plain_fsdp(model := original(accelerator, model), "left to axolotl")
    return model


def _prepare_tp(original: Original, accelerator: Any, *objects: Any) -> Any:
    """Skip accelerate's tensor-parallel step for a model that fsdpfix shards. That step makes a
    DTensor of every parameter, which PEFT's layers do not expect."""
    models, optimizers = _models_in(objects), _optimizers_in(objects)
    for model in filter(presharded.needs_taking_over, models):
        if accelerator.is_fsdp2:
            return objects
        if stock_units.units(model):  # nothing in accelerate would average the adapters
            for optimizer in optimizers:
                settings.expect_optimizer(model, Kind.of(wrapped.inner_optimizer(optimizer)), 2)
            presharded.take_over(model, optimizers)
    return objects if any(map(runtimes_in, models)) else original(accelerator, *objects)


def _left_to_accelerate(model: nn.Module, shard: Callable[[], nn.Module]) -> nn.Module:
    """Let accelerate `shard` the model, and record what clipping and saving will need: which
    parameters it replaced, and the FSDP1 wrapper."""
    packing.prepare(model)
    tracker = replaced.Tracker(model)
    tracker.finish(sharded := shard())
    wrapped.remember(sharded)
    wrapped.log_plain_fsdp(sharded, "left to accelerate")
    return sharded


def _prepare_model(
    original: Original, accelerator: Any, model: nn.Module, *args: Any, **options: Any
) -> nn.Module:
    """Around `Accelerator.prepare_model`, which applies DDP or FSDP1."""
    evaluates = args[1] if len(args) > 1 else options.get("evaluation_mode")
    if not evaluates and _wraps(accelerator) and runtimes_in(model):
        raise FsdpFixError(
            "The model is already sharded with FSDP2, and accelerate would wrap it in DDP or "
            "FSDP1. Turn FSDP on, with fsdp_version 2 in accelerate's config or version 2 in "
            "Trainer's fsdp_config."
        )
    if not evaluates and accelerator.distributed_type != "FSDP":
        on_cpu.say_if_unsharded(accelerator, model)
    if not _uses_fsdp1(accelerator) or evaluates or fsdp1.units(model):
        return original(accelerator, model, *args, **options)
    if accelerator.state.fsdp_plugin.activation_checkpointing:
        sharding.turn_cache_off(model)
    if (ours := sharding.with_fsdp1(accelerator, model)) is not None:
        return original(accelerator, ours, *args, **options)
    return _left_to_accelerate(model, lambda: original(accelerator, model, *args, **options))


def _keep_random_state(original: Original, accelerator: Any, model: nn.Module) -> nn.Module:
    """Make activation checkpointing preserve the RNG state. accelerate turns that off, so the
    recomputation would draw different dropout masks and give wrong gradients."""
    sharding.turn_cache_off(model)
    model = original(accelerator, model)
    for module in model.modules():
        function = vars(module).get("checkpoint_fn")
        if getattr(function, "keywords", {}).get("preserve_rng_state") is False:
            vars(module)["checkpoint_fn"] = functools.partial(function, preserve_rng_state=True)
    return model


def _prepare_again(original: Original, accelerator: Any, *objects: Any) -> Any:
    """Leave a model that fsdpfix has already sharded, and its optimizer, as they are.

    accelerate 1.8 remaps an optimizer's parameters by `data_ptr()`, which is 0 for every DTensor.
    In a second `Trainer.train()` it would map all of them to the same parameter.
    """
    model = next(iter(_models_in(objects)), None)
    if model is None or not runtimes_in(model):
        return original(accelerator, *objects)
    groups = [group for optimizer in _optimizers_in(objects) for group in optimizer.param_groups]
    stepped = {id(param) for group in groups for param in group["params"]}
    if not stepped <= set(map(id, model.parameters())):
        return original(accelerator, *objects)
    if model not in _models(accelerator):
        _models(accelerator).append(model)
    others = iter(original(accelerator, *(each for each in objects if each is not model)))
    return [each if each is model else next(others) for each in objects]


def _models(accelerator: Any) -> list[nn.Module]:
    return accelerator._models  # noqa: SLF001


def _current(parameters: Any, user: str) -> list[Tensor]:
    """`parameters`, with any from before sharding swapped for those that replaced them."""
    return replaced.current([parameters] if isinstance(parameters, Tensor) else parameters, user)


def _clip(original: Original, accelerator: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Clip by the norm over all ranks, where accelerate would not.

    Under FSDP1, accelerate uses each rank's local norm unless it is given exactly all the
    parameters of a model. Older versions do so under FSDP2 too, and fail on replicated parameters.
    """
    models = _models(accelerator)
    if accelerator.distributed_type != "FSDP" and not any(map(runtimes_in, models)):
        return original(accelerator, parameters, *args, **kwargs)
    params = _current(parameters, "clip_grad_norm_")
    if not _uses_fsdp1(accelerator):
        ours = any(map(runtimes_in, models))
    else:
        # accelerate is right only on all the parameters of a model that `apply_fsdp1` did not wrap.
        ids, stock = [*map(id, params)], (m for m in models if "fsdpfix" not in vars(m))
        ours = not any(ids == [*map(id, model.parameters())] for model in stock)
        for model in models if ours else ():
            clip.remember(model)
    if not ours:
        return original(accelerator, params, *args, **kwargs)
    accelerator.unscale_gradients()
    return clip.clip_grad_norm_(params, *args, **kwargs)


def _clip_values(
    original: Original, accelerator: Any, parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(accelerator, _current(parameters, "clip_grad_value_"), *args, **kwargs)


def _get_state_dict(
    original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """If only some ranks make this collective call, say so in the log instead of just hanging."""
    if accelerator.distributed_type == "FSDP" and (view := wrapped.adapted_view(model)):
        barriers.wait_for_all(view.ranks(), "get_state_dict() or save_model()")
    return original(accelerator, model, *args, **kwargs)


def sharding_edits(module: Any) -> list[Edit]:
    """The edits of the functions that both accelerate and axolotl define."""
    return [
        Edit("fsdp2_prepare_model", "accelerator model", _prepare_fsdp2_model),
        Edit("fsdp2_apply_ac", "accelerator model", _keep_random_state, optional=True),
    ]


def _edits(module: Any) -> list[Edit]:
    if hasattr(module, "Accelerator") and not hasattr(module.Accelerator, "is_fsdp2"):
        raise NotNeeded("this version has no FSDP2")
    return [
        *sharding_edits(module),
        Edit("AcceleratorState.__init__", "self ...", on_cpu.use_fsdp2),
        Edit("Accelerator.prepare", "self args ...", _prepare),
        Edit(
            "Accelerator.prepare_model",
            "self model device_placement evaluation_mode",
            _prepare_model,
        ),
        Edit("Accelerator._prepare_fsdp2", "self args", _prepare_again, optional=True),
        Edit("Accelerator._prepare_tp", "self args", _prepare_tp, optional=True),
        Edit("Accelerator.clip_grad_norm_", "self parameters max_norm ...", _clip),
        Edit("Accelerator.clip_grad_value_", "self parameters ...", _clip_values),
        Edit("Accelerator.get_state_dict", "self model ...", _get_state_dict),
        Edit("Accelerator.save_state", "self output_dir ...", checkpoints.save_state),
    ]


HOST = Host(
    {
        "accelerate.accelerator": _edits,
        "accelerate.utils.fsdp_utils": checkpoints.edits,
    }
)

"""PEFT: its FSDP1 wrap policy, and adding, saving and loading the adapter of a sharded model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..compat import fsdp1, fsdp_version, modules
from ..errors import FsdpFixError
from ..fsdp2.model_parallel import takeover
from ..weights import host_saving
from ..weights.shards.view import View
from ..wrap import fsdp_auto_wrap_policy
from . import late_adapters, wrapped
from .edits import Edit, Host, Original


class _WithPlainNames:
    """A proxy for an FSDP1 wrapper, whose parameters have the names of the unwrapped model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, param in self._model.named_parameters(*args, **kwargs):
            yield name.replace(f"{modules.IN_FSDP1}.", ""), param

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Meta tensors, since PEFT reads only the keys and shapes. FSDP1's real state dict may be
        empty on every rank but the first."""
        view = View(self._model)
        empty = {
            name: torch.empty(shard.shape, device="meta") for name, shard in view.shards.items()
        }
        return empty | view.buffers()


def _load(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around `set_peft_model_state_dict`.

    peft 0.22 renames the saved keys to match an FSDP1 wrapper's parameter names, and then loads
    none of them. Trainer resumes through this function, so it would silently restart from a fresh
    adapter.
    """
    return original(_WithPlainNames(model) if fsdp_version(model) == 1 else model, *args, **kwargs)


def save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Save an adapter from an unsharded clone of the model.

    The original calls modules and takes their state dicts. On a sharded model those are
    collectives, which hang when only one rank saves.
    """
    if not host_saving.saves_adapters_alone(model):
        return original(model, *args, **kwargs)
    return host_saving.save(wrapped.outermost(model), original, model, *args, **kwargs)


def _add_adapter(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around PEFT's functions that add an adapter to `model`, which may already be sharded."""
    # A forward pass under `no_grad` leaves the root unsharded. PEFT would then freeze the unsharded
    # parameters, and their shards would stay trainable.
    takeover.reshard(model)
    result = original(model, *args, **kwargs)
    late_adapters.watch(model)
    return result


def _inject(original: Original, tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _add_adapter(functools.partial(original, tuner), model, *args, **kwargs)


def _tuners(module: Any) -> list[Edit]:
    return [Edit("BaseTuner.inject_adapter", "self model ...", _inject)]


def _peft_model(module: Any) -> list[Edit]:
    return [
        Edit("PeftModel.save_pretrained", "self save_directory ...", save_pretrained),
        Edit("PeftModel._setup_prompt_encoder", "self ...", _add_adapter),
    ]


def _policy(module: Any) -> list[Edit]:
    return [Edit("fsdp_auto_wrap_policy", "model", fsdp_auto_wrap_policy, around=False)]


def _needs_matrices(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any(fsdp1.is_flattened(param) and param.requires_grad for param in model.parameters()):
        raise FsdpFixError(
            "The Riemannian optimizer needs the full LoRA matrices, and FSDP1 has flattened them. "
            "Build it first, and pass it to prepare() or Trainer together with the model."
        )
    return original(model, *args, **kwargs)


def _riemannian(module: Any) -> list[Edit]:
    return [Edit("create_riemannian_optimizer", "model ...", _needs_matrices)]


def _loading(module: Any) -> list[Edit]:
    return [Edit("set_peft_model_state_dict", "model ...", _load)]


HOST = Host(
    {
        "peft.utils.other": _policy,
        "peft.utils.save_and_load": _loading,
        "peft.optimizers.riemannian": _riemannian,
        "peft.peft_model": _peft_model,
        "peft.tuners.tuners_utils": _tuners,
    }
)

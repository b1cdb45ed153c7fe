"""PEFT: its FSDP1 wrap policy, and its adding, saving and loading of a sharded model's adapter."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..compat import fsdp_version, modules
from ..fsdp2 import takeover
from ..weights import host_saving
from ..weights.access.view import View
from ..wrap import fsdp_auto_wrap_policy
from . import late_adapters, wrapped
from .edits import Edit, Host, Original


class _WithPlainNames:
    """An FSDP1 wrapper that gives the unwrapped model's names, the same on every rank."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, param in self._model.named_parameters(*args, **kwargs):
            yield name.replace(f"{modules.IN_FSDP1}.", ""), param

    def state_dict(self) -> dict[str, torch.Tensor]:
        """PEFT reads only keys and shapes. The real one may be empty on all ranks but the first."""
        view = View(self._model)
        empty = {name: torch.empty(part.shape, device="meta") for name, part in view.parts.items()}
        return empty | view.buffers()


def _load(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """peft 0.22 renames the keys to suit the names that the wrapper gives, and then loads none.

    Trainer resumes through this function, so it would go on from a fresh adapter with no error.
    """
    return original(_WithPlainNames(model) if fsdp_version(model) == 1 else model, *args, **kwargs)


def save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It calls modules and takes their state dicts, which hangs on one rank's shards."""
    view = wrapped.sharded_view(model) if wrapped.saves_adapters_alone(model) else None
    if view is None or view.root is not model:
        return original(model, *args, **kwargs)
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    state, call = given.get("state_dict", kwargs.get("state_dict")), "save_pretrained()"
    if state is not None and not state and not view.ranks().is_first:
        return None  # only the first rank has gathered it, and this one would empty the file
    converts = given.get("path_initial_model_for_weight_conversion") is not None
    names = host_saving.wanted(view, given.get("save_embedding_layers", "auto"), converts)
    if state is None:
        clone = host_saving.gathered_clone(view, names, call)
    else:
        clone, plain = host_saving.from_state_dict(view, names, state, call)
        kwargs |= {"state_dict": plain} if "state_dict" in kwargs else {}
    # transformers 4 would write the whole base on the other ranks.
    return original(clone, *args, **kwargs) if given.get("is_main_process", True) else None


def _add(model: nn.Module, add: Callable[[], Any]) -> Any:
    # After a pass under `no_grad`, PEFT would freeze unsharded parameters and not their shards.
    takeover.reshard(model)
    result = add()
    late_adapters.watch(model)
    return result


def _inject(original: Original, tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _add(model, lambda: original(tuner, model, *args, **kwargs))


def _add_prompt(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _add(model, lambda: original(model, *args, **kwargs))


def _tuners(module: Any) -> list[Edit]:
    return [Edit("BaseTuner.inject_adapter", "self model ...", _inject, around=True)]


def _peft_model(module: Any) -> list[Edit]:
    return [
        Edit("PeftModel.save_pretrained", "self save_directory ...", save_pretrained, around=True),
        Edit("PeftModel._setup_prompt_encoder", "self ...", _add_prompt, around=True),
    ]


def _policy(module: Any) -> list[Edit]:
    return [Edit("fsdp_auto_wrap_policy", "model", fsdp_auto_wrap_policy)]


def _loading(module: Any) -> list[Edit]:
    return [Edit("set_peft_model_state_dict", "model ...", _load, around=True)]


HOST = Host(
    {
        "peft.utils.other": _policy,
        "peft.utils.save_and_load": _loading,
        "peft.peft_model": _peft_model,
        "peft.tuners.tuners_utils": _tuners,
    }
)

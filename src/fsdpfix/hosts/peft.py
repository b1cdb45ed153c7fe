"""PEFT: its FSDP1 wrap policy, and its loading of an adapter into an FSDP1 wrapper."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..compat import fsdp_version, modules
from ..weights.access.view import View
from ..wrap import fsdp_auto_wrap_policy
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


def _policy(module: Any) -> list[Edit]:
    return [Edit("fsdp_auto_wrap_policy", "model", fsdp_auto_wrap_policy)]


def _loading(module: Any) -> list[Edit]:
    return [Edit("set_peft_model_state_dict", "model ...", _load, around=True)]


HOST = Host({"peft.utils.other": _policy, "peft.utils.save_and_load": _loading})

"""A diffusers model's config, and building the model from it."""

import difflib
import importlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import FsdpFixError
from ..weights.formats import diffusers_folder


@dataclass(frozen=True)
class Config:
    cls: Any
    values: dict[str, Any]
    notes: tuple[str, ...] = ()


def names_class(raw: dict[str, Any]) -> bool:
    return "_class_name" in raw and ("_diffusers_version" in raw or "model_type" not in raw)


def read_config(raw: dict[str, Any], source: str) -> Config:
    cls: Any = diffusers_folder.model_class(raw)
    importlib.import_module("diffusers").logging.set_verbosity_error()
    defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    values, notes = {}, []
    for key, value in raw.items():
        default = defaults.get(key)
        # diffusers checks no types, and would take "false" for true.
        if isinstance(value, str) and isinstance(default, int | float):
            raise FsdpFixError(f"{source} has {key} = {json.dumps(value)}. Write it unquoted.")
        is_whole = type(default) is int and isinstance(value, float) and value.is_integer()
        values[key] = int(value) if is_whole else value
        near = difflib.get_close_matches(key.strip().lower(), defaults.keys() - raw.keys(), 1, 0.9)
        if near and key not in defaults:
            notes.append(f"diffusers ignores the config's {key!r}. Did you mean {near[0]}?")
    return Config(cls, values, tuple(notes))


class _NoEmptyTensors(TorchFunctionMode):
    """Some parameters get their values only from a checkpoint, and would differ in each build."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (torch.zeros if func is torch.empty else func)(*args, **kwargs or {})


def instantiate(config: Config, dtype: torch.dtype) -> nn.Module:
    """With the dtypes that diffusers' `from_pretrained` gives."""
    with _NoEmptyTensors():
        model = config.cls.from_config(config.values)
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, param in model.named_parameters():
        if param.is_floating_point():
            param.data = param.data.to(torch.float32 if kept & {*name.split(".")} else dtype)
    return model


def is_model(model: Any) -> bool:
    return any(cls.__module__.startswith("diffusers.") for cls in type(model).__mro__)

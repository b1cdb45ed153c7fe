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

from ...errors import FsdpFixError
from ...weights.formats import diffusers_folder


@dataclass(frozen=True)
class Config:
    cls: Any
    values: dict[str, Any]
    notes: tuple[str, ...] = ()


def read_config(raw: dict[str, Any], source: str) -> Config:
    cls: Any = diffusers_folder.model_class(raw)
    importlib.import_module("diffusers").logging.set_verbosity_error()
    defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    values, notes = {}, []
    for key, value in raw.items():
        default = defaults.get(key)
        # diffusers checks no types, and would take "false" for true.
        if isinstance(default, int | float) and (isinstance(value, str) or value != value):
            kind = "true or false" if isinstance(default, bool) else "a number"
            raise FsdpFixError(f"{source} has {key} = {json.dumps(value)}. Give {kind}, unquoted.")
        values[key] = value if isinstance(default, float) else _as_int(value)
        near = difflib.get_close_matches(key.strip().lower(), defaults.keys() - raw.keys(), 1, 0.9)
        if near and key not in defaults:
            notes.append(f"diffusers ignores the config's {key!r}. Did you mean {near[0]}?")
    return Config(cls, values, tuple(notes))


def _as_int(value: Any) -> Any:
    """Some tools write 16 as 16.0, which torch does not take for a size."""
    if isinstance(value, list):
        return [_as_int(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _NoEmptyTensors(TorchFunctionMode):
    """Makes `torch.empty` return zeros. diffusers leaves some parameters uninitialised until a
    checkpoint is loaded, and they would differ from one build to the next."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (torch.zeros if func is torch.empty else func)(*args, **kwargs or {})


def instantiate(config: Config, dtype: torch.dtype) -> nn.Module:
    """Build the model, with the dtypes that diffusers' `from_pretrained` would give its weights."""
    try:
        with _NoEmptyTensors():
            model = config.cls.from_config(config.values)
    except TypeError as error:
        nulls = [key for key, value in config.values.items() if value is None]
        if nulls and "NoneType" in str(error):
            raise TypeError(f"{error}. These are null: {', '.join(nulls)}") from error
        raise
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, param in model.named_parameters():
        if param.is_floating_point():
            param.data = param.data.to(torch.float32 if kept & {*name.split(".")} else dtype)
    return model

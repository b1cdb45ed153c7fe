"""Reading verl's wrap config, in each of the forms that it comes in."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import FsdpFixError

CLASSES = "transformer_layer_cls_to_wrap"
ENVIRONMENT = "FSDP_TRANSFORMER_CLS_TO_WRAP"


@dataclass(frozen=True)
class WrapConfig:
    classes: tuple[str, ...] = ()
    classes_from: str = ""  # the setting that gave `classes`, for messages
    min_num_params: int = 0
    disable: bool = False
    forward_prefetch: bool = False


def read_config(config: Any) -> WrapConfig:
    """Read verl's FSDP config or its `wrap_policy`: a dict, an OmegaConf node or an object."""
    if isinstance(config, WrapConfig):
        return config
    _require_mapping(config, "config")
    policy = _get(config, "wrap_policy")
    _require_mapping(policy, "wrap_policy")
    policy = config if policy is None else policy
    classes, source = _names(_get(policy, CLASSES)), CLASSES
    minimum = _count(_get(policy, "min_num_params"))
    if not classes and not minimum:
        classes, source = _names(os.environ.get(ENVIRONMENT)), ENVIRONMENT
    return WrapConfig(
        classes=classes,
        classes_from=source,
        min_num_params=minimum,
        disable=read_flag(policy, "disable"),
        forward_prefetch=read_flag(config, "forward_prefetch"),
    )


def _require_mapping(value: Any, name: str) -> None:
    if isinstance(value, Sequence | set | int | float):
        raise FsdpFixError(
            f"{name} is a {type(value).__name__}. Pass a dict such as "
            f"{{'{CLASSES}': ['LlamaDecoderLayer']}}, or None."
        )


def _get(config: Any, key: str) -> Any:
    # Prefer `.get`: on verl's frozen dataclasses only that is safe.
    return config.get(key, None) if hasattr(config, "get") else getattr(config, key, None)


def _names(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, type):
        return (value.__name__,)
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return tuple(sorted({name for item in value for name in _names(item)}))
    raise FsdpFixError(f"{CLASSES} holds {value!r}. Give class names, as a string or a list.")


def _count(value: Any) -> int:
    try:
        count = int(float(value or 0))  # YAML reads 1e8 as a string
    except (TypeError, ValueError, OverflowError):
        count = -1
    if count < 0 or value is True:
        raise FsdpFixError(f"min_num_params is {value!r}. Give a number, or 0 to turn it off.")
    return count


def read_flag(config: Any, key: str, other_choices: str = "") -> bool:
    value = _get(config, key)
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0", "none"):
        raise FsdpFixError(f"{key} is {value!r}. Give true or false{other_choices}.")
    return text in ("true", "1")

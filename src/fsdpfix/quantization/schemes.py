"""The scheme that a transformers config names."""

from collections.abc import Mapping
from typing import Any

SUPPORTED = ("bitsandbytes", "fp8", "torchao")  # as `quant_method` spells them


def method_of(config: Any) -> str | None:
    """Of a model's config, or of the dict that is saved for one. None if it is not quantised."""
    return method(config_of(config))


def config_of(config: Any) -> Any:
    """Its quantisation config, as an object or a dict."""
    for each in config, _fields(config).get("text_config"):
        if (scheme := _fields(each).get("quantization_config")) is not None:
            return scheme
    return None


def method(scheme: Any) -> str | None:
    """Of a quantisation config."""
    fields = _fields(scheme)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):  # early configs name no method
        return "bitsandbytes"
    found = fields.get("quant_method", getattr(scheme, "quant_method", None))
    return None if found is None else str(getattr(found, "value", found))


def _fields(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})

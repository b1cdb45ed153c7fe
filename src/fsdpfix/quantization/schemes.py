"""Reading the quantisation scheme from a transformers config, given as an object or as a dict."""

from collections.abc import Mapping
from typing import Any

SUPPORTED = ("bitsandbytes", "fp8", "torchao")  # as `quant_method` spells them


def method_of(config: Any) -> str | None:
    """The name of the scheme in a model's config, or None if the model is not quantised."""
    return method(config_of(config))


def config_of(config: Any) -> Any:
    """The quantisation config in a model's config or in its `text_config`, or None."""
    for candidate in config, _fields(config).get("text_config"):
        if (scheme := _fields(candidate).get("quantization_config")) is not None:
            return scheme
    return None


def method(scheme: Any) -> str | None:
    """The name of the scheme in a quantisation config, or None."""
    fields = _fields(scheme)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):  # early configs name no method
        return "bitsandbytes"
    name = fields.get("quant_method", getattr(scheme, "quant_method", None))
    return None if name is None else str(getattr(name, "value", name))


def _fields(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})

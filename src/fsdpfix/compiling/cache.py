"""Keeping transformers' key-value cache out of a training pass.

Unless it is told otherwise, transformers fills a cache even in training. A block finds its entry in
the cache by its layer index, so with a cache each block would have to be compiled separately.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from ..engine.arguments import Arguments
from ..errors import FsdpFixError

_NAMES = "cache", "past_key_values"  # what transformers calls it, as an argument and an output


class NotFilled:
    """Takes the cache's place in the model's output, and raises if it is used. A None there could
    be passed to the next call, which would silently start from an empty cache."""

    def _refuse(self, *unused: Any) -> NoReturn:
        raise FsdpFixError(
            "Under `compile`, a pass that computes gradients fills no key-value cache unless it is "
            "asked to. Pass use_cache=True to the call whose cache you need."
        )

    __iter__ = __len__ = __getitem__ = get_seq_length = get_mask_sizes = update = _refuse


def among(call: Arguments) -> Any:
    """The cache among a call's arguments, or None."""
    values = (*call.args, *call.kwargs.values())
    return next((value for value in values if hasattr(type(value), "get_seq_length")), None)


def is_optional(parameters: list[str]) -> bool:
    """Whether a `forward` with these parameter names can be told to fill no cache."""
    return "use_cache" in parameters and any(name in parameters for name in _NAMES)


def call_without(
    is_active: Callable[[], bool],
    parameters: list[str],
    module: nn.Module,
    method: Any,
    call: Arguments,
) -> Any:
    """A `methods.Hook` for `forward`. It passes `use_cache=False` if the call computes gradients,
    and nothing but the config's default asks for a cache."""
    given = dict(zip(parameters, call.args, strict=False)) | call.kwargs
    config: Any = getattr(module, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    is_asked = any(given.get(name) is not None for name in ("use_cache", *_NAMES))
    # Given positions and no mask, transformers looks for packed sequences, but only if it has no
    # cache. Dropping the cache could change the result there.
    is_asked |= given.get("position_ids") is not None and given.get("attention_mask") is None
    by_default = getattr(config, "use_cache", False) and not is_asked
    is_keyword = parameters.index("use_cache") >= len(call.args)
    has_fields = given.get("return_dict", getattr(config, "return_dict", True)) is not False
    if not (by_default and is_keyword and has_fields and torch.is_grad_enabled() and is_active()):
        return call.run(method)
    output = method(*call.args, **call.kwargs | {"use_cache": False})
    fields = [name for name in _NAMES if name in getattr(output, "__dataclass_fields__", ())]
    return dataclasses.replace(output, **{fields[0]: NotFilled()}) if fields else output

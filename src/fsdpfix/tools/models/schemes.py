"""Which quantisation the base has: from `--quantize`, or from its config."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...errors import FsdpFixError
from ...quantization import schemes
from ..files import entries

KEY = "quantization_config"
_STORAGE = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
_TORCHAO = re.compile(r"(nf4|int8|float8)_?weight_?only(config)?", re.IGNORECASE)


@dataclass(frozen=True)
class Scheme:
    name: str  # a key of NAMED
    library: str
    # How many rows and columns share one scale; 0 means all of them. torchao's NF4 flattens the
    # weight and quantises the scales too, so there it is (scaler_block_size, block_size).
    block: tuple[int, int] = (0, 0)
    stored: bool = False  # the checkpoint is already quantised
    skipped: tuple[str, ...] | None = None  # unquantised layers; None lets transformers choose
    storage: torch.dtype = torch.uint8  # of bitsandbytes' 4-bit weights
    double_quant: bool = True  # also only for 4-bit weights
    options: Mapping[str, Any] = field(default_factory=dict)  # the rest of an FP8 config


NAMED = {
    scheme.name: scheme
    for scheme in (
        Scheme("nf4", "bitsandbytes"),
        Scheme("fp4", "bitsandbytes"),
        Scheme("int8", "bitsandbytes"),
        Scheme("fp8", "transformers", (128, 128)),
        Scheme("torchao-nf4", "torchao", (256, 64)),
        Scheme("torchao-int8", "torchao", (1, 0)),
        Scheme("torchao-float8", "torchao", (1, 0)),
    )
}


def take_out(config: dict[str, Any]) -> Any:
    """Remove every quantisation config, and return the one that transformers would load with."""
    sections = [config, *(config.get(key) for key in ("text_config", "decoder", "generator"))]
    found = next(
        (section[KEY] for section in sections if isinstance(section, dict) and section.get(KEY)),
        None,
    )
    for key, section in list(entries(config)):
        if isinstance(section, dict) and (other := section.pop(KEY, None)) and not found:
            found = {"quant_method": f"{schemes.method(other)} in its {key} alone"}
    return found


def choose(
    name: str | None, four_bit: bool, saved: Any, has_adapter: bool
) -> tuple[Scheme | None, str | None]:
    """Reconcile the flags with the checkpoint's quantisation config, `saved`.

    Return the scheme to apply, or None. With None for a quantised checkpoint, also return the
    reason.
    """
    flag = f"--quantize {name}" if name else "--load-in-4bit"
    wanted = [name] if name else ["nf4", "fp4"] * four_bit
    if four_bit and name not in (None, "nf4", "fp4"):
        raise FsdpFixError(f"--load-in-4bit contradicts {flag}. Leave one out.")
    if wanted and not has_adapter:
        raise FsdpFixError(f"{flag} needs an adapter to train. Give a --rank above 0.")
    if saved is None:
        return NAMED[wanted[0]] if wanted else None, None
    stored_scheme = _read(saved)
    label = stored_scheme.name if isinstance(stored_scheme, Scheme) else stored_scheme
    if wanted and not (isinstance(stored_scheme, Scheme) and label in wanted):
        if name is None:
            return NAMED["nf4"], None  # --load-in-4bit overrides the checkpoint's own scheme
        raise FsdpFixError(
            f"{flag} contradicts the checkpoint, which is quantised with {label}. Its own scheme "
            "comes first, as in transformers. Leave the flag out, or give an unquantised model."
        )
    has = f"The checkpoint is quantised with {label}"
    if not isinstance(stored_scheme, Scheme):
        return None, f"{has}, which this command does not support"
    if stored_scheme.options.get("dequantize"):
        return None, f"{has}, and its config asks to be dequantised"
    return (
        (stored_scheme, None)
        if has_adapter
        else (None, f"{has}, which trains only under an adapter")
    )


def _read(saved: Any) -> Scheme | str:
    """Parse a quantisation config. For a scheme that is not supported, return only its name."""
    if not isinstance(saved, dict):
        raise FsdpFixError(f"The {KEY} is {json.dumps(saved)[:60]}. It should be keys with values.")
    _get(saved, "quant_method", None, "a name", lambda value: isinstance(value, str))
    readers = {"bitsandbytes": _bitsandbytes, "fp8": _fp8, "torchao": _torchao}
    method = schemes.method(saved) or "a scheme that has no quant_method"
    found = readers[method](saved) if method in readers else method
    return replace(found, stored=True) if isinstance(found, Scheme) else found


def _bitsandbytes(saved: dict[str, Any]) -> Scheme:
    four, eight = _switch(saved, "load_in_4bit"), _switch(saved, "load_in_8bit")
    if four == eight:
        raise FsdpFixError(f"The {KEY} must set exactly one of load_in_4bit and load_in_8bit.")
    skipped = _patterns(saved, "llm_int8_skip_modules")
    if eight:
        return replace(NAMED["int8"], skipped=skipped)
    return replace(
        NAMED[_one_of(saved, "bnb_4bit_quant_type", "fp4", "nf4")],
        skipped=skipped,
        storage=getattr(torch, _one_of(saved, "bnb_4bit_quant_storage", *_STORAGE)),
        double_quant=_switch(saved, "bnb_4bit_use_double_quant"),
    )


def _fp8(saved: dict[str, Any]) -> Scheme:
    def is_pair(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(map(_is_count, value))

    # As in transformers, null means one scale for a whole weight.
    default = (0, 0) if "weight_block_size" in saved else NAMED["fp8"].block
    block = _get(saved, "weight_block_size", default, "two whole numbers above 0", is_pair)
    options = {
        "activation_scheme": _one_of(saved, "activation_scheme", "dynamic", "static"),
        "scale_fmt": _one_of(saved, "scale_fmt", "float", "ue8m0"),
        "expert_dtype": _one_of(saved, "expert_dtype", "fp8", "fp4"),
        "modules_to_convert": _patterns(saved, "modules_to_convert"),
        "dequantize": _switch(saved, "dequantize"),
    }
    key = "ignored_layers" if saved.get("modules_to_not_convert") is None else None
    skipped = _patterns(saved, key or "modules_to_not_convert")
    return replace(NAMED["fp8"], block=tuple(block), skipped=skipped, options=options)


def _torchao(saved: dict[str, Any]) -> Scheme | str:
    def unpacked(value: Any) -> tuple[Any, dict[str, Any]]:
        """torchao saves an object as its class and its fields."""
        value = value if isinstance(value, dict) else {"_type": value}
        return value.get("_type"), value["_data"] if isinstance(value.get("_data"), dict) else {}

    kind = saved.get("quant_type")
    if isinstance(kind, str):  # as transformers 4 saved it
        kind = {"default": {"_type": kind, "_data": saved.get("quant_type_kwargs")}}
    kind, fields = unpacked(kind.get("default") if isinstance(kind, dict) else None)
    if not isinstance(kind, str):
        raise FsdpFixError(f"The {KEY} is torchao's, and its quant_type names no config class.")
    if not (match := _TORCHAO.fullmatch(kind)):
        return f"torchao's {kind}"
    if _switch(saved, "include_input_output_embeddings"):
        return f"torchao's {kind} on embeddings too"
    skipped = _patterns(saved, "modules_to_not_convert")
    scheme = replace(NAMED[f"torchao-{match[1].lower()}"], skipped=skipped)
    shared, inner = unpacked(fields.get("granularity"))
    if shared not in (None, "PerRow", "PerGroup", "PerTensor") or inner.get("dim", -1) != -1:
        return f"torchao's {kind} with scales {shared} {json.dumps(inner)}"
    if group := _get(fields | inner, "group_size", 0, "a whole number above 0", _is_count):
        return replace(scheme, block=(1, group))
    return replace(scheme, block=(0, 0)) if shared == "PerTensor" else scheme


def _get(saved: Any, key: str, default: Any, expected: str, test: Callable[[Any], bool]) -> Any:
    """The value of `key`, or `default` if it is missing or null. Raise if it fails `test`."""
    if (value := saved.get(key)) is None:
        return default
    if not test(value):
        raise FsdpFixError(f"The {KEY} has {key} = {json.dumps(value)[:60]}. Give {expected}.")
    return value


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


def _switch(saved: dict[str, Any], key: str) -> bool:
    return _get(saved, key, False, "true or false", lambda value: isinstance(value, bool))


def _one_of(saved: dict[str, Any], key: str, *names: str) -> str:
    """The value of `key`, which must be one of `names`. The first of them is the default."""

    def plain(value: Any) -> str:
        return str(value).lower().removeprefix("torch.")

    return plain(_get(saved, key, names[0], " or ".join(names), lambda each: plain(each) in names))


def _patterns(saved: dict[str, Any], key: str) -> tuple[str, ...] | None:
    def are_names(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)

    found = _get(saved, key, None, "a list of module names", are_names)
    for pattern in found or ():
        try:
            re.compile(f"(?:{pattern})")
        except re.error as error:
            raise FsdpFixError(
                f"The {KEY} has {pattern!r} in {key}. transformers reads it as a regular "
                f"expression, and it is none: {error.msg}."
            ) from error
    return None if found is None else tuple(found)

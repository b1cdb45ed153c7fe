"""Which layers a scheme quantises. Where transformers has a function that decides, it is used."""

import importlib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from ...errors import FsdpFixError
from ...weights.shards.base import is_diffusers_model
from . import sources
from .schemes import Scheme


def linear_layers(model: Any, scheme: Scheme) -> dict[str, Any]:
    """The layers that bitsandbytes or torchao would quantise, by name. Neither takes fused
    experts."""

    def is_taken(layer: nn.Module) -> bool:
        if scheme.library == "torchao":
            return isinstance(layer, nn.Linear)
        return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"

    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if is_taken(layer) and id(layer.weight) not in tables  # a tied head stays as it is
    }
    return {name: layers[name] for name in _not_skipped(model, scheme, layers)}


def _not_skipped(model: Any, scheme: Scheme, names: Iterable[str]) -> list[str]:
    given = None if scheme.skipped is None else list(scheme.skipped)
    kept = list(getattr(model, "_keep_in_fp32_modules", None) or ())
    if is_diffusers_model(model):  # it skips a layer by its name, its path or a parent's name
        return [
            name
            for name in names
            if not any(
                each in (name, name.rpartition(".")[2]) or f"{each}." in name
                for each in (*(given or ()), *kept)
            )
        ]
    if converts := _from_quantizers("quantizers_utils", "should_convert_module"):
        base = _from_quantizers("base", "HfQuantizer")
        skipped = _as_one(base.get_modules_to_not_convert(model, given, kept))
        return [name for name in names if converts(name, skipped)]
    # transformers 4 looks for each skipped name anywhere in a layer's name.
    head = model.get_output_embeddings()
    heads = [name for name, module in model.named_modules() if module is head]
    skipped = [*(heads if given is None else given), *kept]
    return [name for name in names if not any(f".{each}." in f".{name}." for each in skipped)]


def _as_one(patterns: list[str]) -> list[str]:
    """Join skip patterns into one regex that matches the same names.

    transformers tries every pattern on every module. With more patterns than `re` caches, it would
    compile each of them again for each module.
    """
    endings = "|".join(map(re.escape, patterns))
    return ["|".join([*patterns, f".*(?:{endings})$"])] if patterns else []


def _from_quantizers(module: str, name: str) -> Any:
    with suppress(ImportError):
        return getattr(importlib.import_module(f"transformers.quantizers.{module}"), name, None)
    return None


def separate_experts(model: Any, scheme: Scheme) -> None:
    """Replace fused experts with linear layers where a quantised checkpoint stores them so, as
    Llama 4's does under bitsandbytes."""
    known = _from_quantizers("base", "MODULES_TO_PATCH_FOR_QUANTIZATION") or {}
    for name, module in list(model.named_modules()) if scheme.stored else ():
        entry = known.get(type(module).__name__)
        if entry and scheme.library in entry["quantization_methods"]:
            separate = entry["module_name"](model.config.get_text_config())
            model.set_submodule(name, separate.to(model.dtype))


def keep_in_float32(model: Any) -> None:
    """Cast to float32 the weights that transformers' loader keeps in float32."""
    patterns: Any = getattr(model, "_get_dtype_plan", lambda dtype: {})(model.dtype)
    for name, param in model.named_parameters():
        if any(re.search(each.replace("*", ".*"), name) for each in patterns):
            param.data = param.data.float()


def to_fp8_layers(model: Any, scheme: Scheme) -> None:
    """Put in transformers' FP8 layers and experts, with their parameters on meta."""
    hf = sources.require("transformers")
    if not _from_quantizers("quantizers_utils", "should_convert_module"):
        raise FsdpFixError("FP8 needs transformers 5. Run: pip install -U transformers")
    config = hf.FineGrainedFP8Config(
        weight_block_size=scheme.block if all(scheme.block) else None,
        modules_to_not_convert=None if scheme.skipped is None else list(scheme.skipped),
        **scheme.options,
    )
    cls = _from_quantizers("quantizer_finegrained_fp8", "FineGrainedFP8HfQuantizer")
    quantizer, dtype = cls(config, pre_quantized=scheme.stored), model.dtype
    quantizer.get_modules_to_not_convert = lambda *args, **kwargs: _as_one(
        cls.get_modules_to_not_convert(*args, **kwargs)
    )
    try:
        quantizer.preprocess_model(model)
    except Exception as error:
        raise FsdpFixError(
            f"transformers cannot hold this model in FP8. {type(error).__name__}: {error}"
        ) from error
    for layer in model.modules():
        if hasattr(layer, "weight_scale_inv") and layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.to(dtype))

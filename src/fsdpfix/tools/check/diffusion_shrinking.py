"""Shrinking a diffusers model, by the names that its configs commonly use.

As for transformers, heads keep their size and become fewer, so rotary sections still fit.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .diffusion_inputs import SIDE, TOKENS

Values = dict[str, Any]
_NARROW = 128
_HEADS = re.compile(r"(?!.*(kv|key_value))(\w*?)_?n?(um)?_?(attention_)?heads")
_WIDTH_KEYS = ("hidden_size", "dim", "model_dim", "embed_dim", "dit_dim", "d_model")
_WIDE = re.compile(r"dim|(hidden|intermediate)_size|(caption|states)_channels|d_ff|d_model")
# `input_dim` is a sum of other widths, and the other names are sizes within one head.
_NOT_WIDE = re.compile(r"input_dim|head|axes|rope")
_LEVELS = re.compile(r"\w*block_out_channels")
_CAPS = (
    (re.compile(r"(?!.*transformer)\w*layers_per_block|num_res_blocks"), 1),
    (re.compile(r"\w*(layers|_blocks|depth|layers_per_(mid_)?block)"), 2),
    (re.compile(r"sample_(size|height|width)"), SIDE),
    (re.compile(r"pos_embed_max_size"), 64),
    (re.compile(r"max_text_seq_length|text_len(_t5)?"), TOKENS),
    (re.compile(r"num_(routed_)?experts"), 4),
    (re.compile(r"(\w*norm_num_)?groups"), 8),
)


def candidates(config: Mapping[str, Any]) -> Iterator[Values]:
    """Versions of a built model's config, the smallest first."""
    full = {key: value for key, value in config.items() if not key.startswith("_")}
    depths = (n for key, n in full.items() if re.fullmatch(r"num_\w*layers", key) and n)
    blocks = sum(min(n, 2) for n in depths if type(n) is int)
    shallow = {key: _capped(key, value, blocks) for key, value in full.items()}
    tries = [_narrower(shallow, True), _narrower(shallow, False), shallow]
    yield from (each for at, each in enumerate(tries) if each not in tries[:at])


def _each(value: Any, change: Any) -> Any:
    """Apply `change` to a setting, which is an integer or has one for each level of a UNet."""
    if isinstance(value, list | tuple):
        return type(value)(_each(each, change) for each in value)
    return change(value) if type(value) is int else value


def _capped(key: str, value: Any, blocks: int) -> Any:
    if isinstance(value, list | tuple) and re.search(r"_layers$|layer_ids$", key):
        # Without repeats, the list numbers the blocks of a special kind: keep block 0 as one. With
        # repeats, it has an entry for each block.
        return type(value)([0] * (blocks if len({*value}) < len(value) else bool(value)))
    cap = next((cap for pattern, cap in _CAPS if pattern.fullmatch(key)), None)
    return _each(value, lambda each: min(each, cap)) if cap else value


def _narrower(values: Values, every_width: bool) -> Values:
    """Narrow the blocks, and with `every_width` the inputs and feed-forward layers too."""
    has_levels, widths, found = any(map(_LEVELS.fullmatch, values)), _widths(values), dict(values)
    for key, value in values.items():
        if _LEVELS.fullmatch(key) and isinstance(value, list | tuple):
            found[key] = _each(value, lambda n, first=value[0]: min(n, 32 if n <= first else 64))
        elif has_levels and re.search("heads$|head_dim$", key):
            found[key] = _each(value, lambda n: 8 if n > 2 else n)  # some UNets mix the two up
        elif type(value) is not int:
            continue
        elif key.endswith("heads"):
            is_shared = re.search("kv|key_value", key) and value not in (
                each for name, each in values.items() if _HEADS.fullmatch(name)
            )
            found[key] = min(value, 1 if is_shared else 2)
        elif _WIDE.search(key) and not _NOT_WIDE.search(key):
            found[key] = widths.get(value, _NARROW if every_width and value >= 512 else value)
    return found


def _widths(values: Values) -> dict[int, int]:
    """Map the width of each kind of attention in the config to its width with only two heads."""
    counts = {key: value for key, value in values.items() if type(value) is int and value > 0}
    widths: dict[int, int] = {}
    for key in sorted(filter(_HEADS.fullmatch, counts), key=len):
        heads = counts[key]
        named = key.replace("num_", "").replace("heads", "head_dim"), "head_dim"
        sizes = [counts[name] for name in named if name in counts]
        sizes += [counts[name] // heads for name in _WIDTH_KEYS if name in counts]
        if sizes:
            widths.setdefault(heads * sizes[0], min(heads, 2) * sizes[0])
    return widths

"""Shrinking an architecture to a few small blocks, with one block of each kind that it has.

Heads keep their size and become fewer, so whatever is sized by the head (rotary sections, latent
attention, state-space heads) still fits. These rules go by the names that transformers' configs
commonly use. The caller tries each result, and falls back on a larger one.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

Values = dict[str, Any]
_VOCABULARY, _FEED_FORWARD, _EXPERTS = 256, 96, 8

_WIDTH_KEYS = ("embed_dim", "hidden_size", "d_model", "n_embd", "n_embed", "emb_dim", "dim")
_HEAD_KEYS = (
    *("num_attention_heads", "n_head", "n_heads", "encoder_attention_heads", "num_heads"),
    *("decoder_attention_heads", "attention_heads", "encoder_num_attention_heads"),
)
_DEPTH = re.compile(
    r"(\w+_)?num_hidden_layers|n(um)?_(layers?|blocks|global_layers)|(\w+_)?(en|de)coder_layers"
    r"|layers|(\w+_)?depth"
)
_WIDE = re.compile(
    r"hidden|intermediate|ffn|d_ff|inner|mlp_dim|emb|proj|put_(dim|size)|width|d_ssm"
)
_NOT_WIDE = re.compile(r"head|position|layers|vocab|patch_embed|num_|_id$|image_emb|multiple")
_FEED = re.compile(r"intermediate_size|ffn_(dim|hidden)|d_ff|_inner|mlp_dim")
_TOKEN = re.compile(r"token_(ids?|index)$|^(pad|bos|eos|unk|mask)_index$")
_LAYER_NUMBERS = re.compile(r"(layers|_ids|_idxs|_indexes|_indices)$")
_CAPS = (
    (re.compile(r"(moe_)?n(um)?_(local_|routed_)?experts"), _EXPERTS),
    (re.compile(r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts"), 2),
    (re.compile(r"n_group|topk_group"), 1),
    (re.compile(r"(q|kv)_lora_rank|(\w+_)?chunk_size"), 32),
    (re.compile(r"max_source_positions|(ssm_)?state_size|mamba_d_state"), 16),
    (re.compile(r"(\w+_)?vocab_size(_per_layer_input)?"), _VOCABULARY),
)


def candidates(config: Any, tp: int = 1, ep: int = 1) -> Iterator[Any]:
    """Versions of `config`, the smallest first and `config` itself last.

    The heads and widths that `tp` divides, and the experts that `ep` does, stay divisible.
    """
    # Most models that state their heads' size can be narrower than their heads together.
    tries = [(True, True, True)] * (tp > 1)
    tries += [(False, True, True), (False, False, True), (False, False, False)]
    for thin, narrow, cap in tries:
        try:
            values = copy.deepcopy(config.to_dict())
            parts = list(_parts(values))
            for part in parts:
                _fewer_layers(part)
            if cap:
                _cap_counts(parts, tp, ep)
            if narrow:
                _narrower(parts, tp, thin)
            yield type(config).from_dict(values)
        except Exception:  # configs validate themselves, each in its own way
            continue
    yield config


def _parts(values: Values) -> Iterator[Values]:
    yield values
    for key, value in values.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            yield from _parts(value) if key != "per_layer_config" else value.values()


def _counts(part: Values) -> dict[str, int]:
    return {key: value for key, value in part.items() if type(value) is int and value > 0}


def _fewer_layers(part: Values) -> None:
    if isinstance(part.get("depths"), list):
        part["depths"] = [min(depth, 1) for depth in part["depths"]]
    depths = {key: value for key, value in _counts(part).items() if _DEPTH.fullmatch(key)}
    if not depths or "depths" in part:
        return
    if "stage_names" in part:  # a backbone's outputs, which default to its last layer
        for key in "stage_names", "out_features", "out_indices", "_out_features", "_out_indices":
            part.pop(key, None)
    for key, value in _counts(part).items():
        if re.search(r"layer_(period|interval)$|sparse_step$|moe_layer_step$|_pattern$", key):
            part[key] = min(value, 2)
        elif re.search(r"layer_offset$", key):
            part[key] = value % 2
        elif key in ("first_k_dense_replace", "num_dense_layers"):
            part[key] = 1
        elif key == "num_kv_shared_layers":
            part[key] = 0
    kept = _keep_each_kind(part, depths.get("num_hidden_layers", max(depths.values())))
    part.update({key: min(value, kept) for key, value in depths.items()})
    if isinstance(part.get("attention_types"), list):  # [[kinds, repeats], ...]
        part["attention_types"] = [[part.get("attention_layers"), 1]]


def _keep_each_kind(part: Values, depth: int) -> int:
    """Cut the settings that describe single layers down to a few layers. Return how many."""
    numbered, per_layer = {}, {}
    for key, value in part.items():
        if not isinstance(value, list | str) or not value or key.startswith("conv_"):
            continue
        whole = all(type(each) is int and 0 <= each < depth for each in value)
        distinct = whole and len({*value}) == len(value)
        if distinct and _LAYER_NUMBERS.search(key) and "token" not in key:
            numbered[key] = value
        elif len(value) == depth > 2 and (isinstance(value, list) or key.endswith("pattern")):
            per_layer[key] = value
    kinds = [
        repr([each[at] for each in per_layer.values()] + [at in each for each in numbered.values()])
        for at in range(depth)
    ]
    firsts = sorted(kinds.index(kind) for kind in {*kinds})[:6]
    kept = sorted({*firsts, *range(min(depth, 3))})
    for key, value in per_layer.items():
        chosen = [value[at] for at in kept]
        part[key] = chosen if isinstance(value, list) else "".join(chosen)
    for key, value in numbered.items():
        numbers = [new for new, old in enumerate(kept) if old in value]
        # Where these layers' outputs are joined end to end, their count sets a width.
        part[key] = (numbers * len(value))[: len(value)] if "intermediate" in key else numbers
    if isinstance(special := part.get("per_layer_config"), dict):
        by_number = {int(key): value for key, value in special.items()}
        part["per_layer_config"] = {
            n: by_number[old] for n, old in enumerate(kept) if old in by_number
        }
    return len(kept)


def _capped(value: int, cap: int, ways: int) -> int:
    """About `cap`, and as evenly shared among `ways` ranks as `value` is."""
    step = math.gcd(value, ways)
    return min(value, step * math.ceil(cap / step))


def _cap_counts(parts: list[Values], tp: int, ep: int) -> None:
    """Fewer tokens, experts and image patches."""
    moved: dict[int, int] = {}

    def token(value: Any) -> Any:
        if isinstance(value, list):
            return [token(each) for each in value]
        large = type(value) is int and value >= _VOCABULARY // 2
        return moved.setdefault(value, _VOCABULARY - 1 - len(moved)) if large else value

    tiled = any("image_grid_pinpoints" in part for part in parts)
    for part in parts:
        part.update({key: token(value) for key, value in part.items() if _TOKEN.search(key)})
        counts = _counts(part)
        for key, value in counts.items():
            ways = (
                ep if key.endswith("experts") and "top" not in key else tp if "vocab" in key else 1
            )
            caps = (_capped(value, cap, ways) for pattern, cap in _CAPS if pattern.fullmatch(key))
            part[key] = min([value, *caps])
        if {"image_size", "patch_size"} <= {*counts} and "depths" not in part and not tiled:
            part["image_size"] = min(part["image_size"], 4 * part["patch_size"])
        if "mm_tokens_per_image" in part:
            part["mm_tokens_per_image"] = 4


def _narrower(parts: list[Values], tp: int, thin: bool) -> None:
    scales = [_scale(part, tp, thin) for part in parts]
    # A projector's width is another part's, so a width changes alike wherever it appears.
    for at, (part, (old, new, heads)) in enumerate(zip(parts, scales, strict=True)):
        elsewhere = {each[0]: each[1] for each in reversed(scales[:at] + scales[at + 1 :])}
        part.pop("mamba_headdim", None)  # it follows from the width
        for key, value in _counts(part).items():
            if key in _WIDTH_KEYS or (_WIDE.search(key) and not _NOT_WIDE.search(key)):
                if value == old and not (key.startswith("out") and value in elsewhere):
                    part[key] = new
                elif value in elsewhere and not _FEED.search(key):
                    part[key] = elsewhere[value]
                elif old and (value % old == 0 or "ssm" in key):
                    part[key] = value * new // old
                elif _FEED.search(key):
                    part[key] = _capped(value, _FEED_FORWARD, tp)
            elif heads and re.search(r"(^|_)heads?$", key) and key not in ("d_head", "dim_head"):
                fewer = _capped(value, max(1, value * _heads_kept(heads, tp) // heads), tp)
                part[key] = value if key.endswith("d_head") else fewer
            elif heads and re.fullmatch(r"(mamba_)?n_groups|num_query_groups", key):
                part[key] = 1


def _heads_kept(heads: int, tp: int) -> int:
    """Two on each rank, so that they can share a key-value head."""
    return min(heads, 2 * math.gcd(heads, tp))


def _scale(part: Values, tp: int, thin: bool) -> tuple[int, int, int]:
    """A part's width, the width that it gets, and its number of heads if they become fewer."""
    counts = _counts(part)
    width = next((counts[key] for key in _WIDTH_KEYS if key in counts), 0)
    heads = next((counts[key] for key in _HEAD_KEYS if key in counts), 0)
    if not width or "depths" in part or "hidden_sizes" in part:
        return 0, 0, 0
    if not heads:
        return width, min(width, 64), 0
    if heads <= 2:
        return width, width, 0
    kept = _heads_kept(heads, tp)
    if not part.get("head_dim"):
        return width, kept * width // heads, heads
    narrow, step = (2 if thin else kept) * width // heads, math.lcm(16, kept)
    return width, step * math.ceil(narrow / step), heads


def parts_of(config: Any) -> Iterator[Any]:
    """`config` and the configs inside it."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from parts_of(value)

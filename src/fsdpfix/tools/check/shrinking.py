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

    Head counts and widths that are divisible by `tp` stay so, as do expert counts that are by `ep`.
    """
    # Each try is (thin, narrow, cap). `thin` makes the hidden size less than heads times head_dim,
    # which most models with an explicit head_dim allow.
    tries = [(True, True, True)] * (tp > 1)
    tries += [(False, True, True), (False, False, True), (False, False, False)]
    for thin, narrow, cap in tries:
        try:
            values = copy.deepcopy(config.to_dict())
            sections = list(_sections(values))
            for section in sections:
                _fewer_layers(section)
            if cap:
                _cap_counts(sections, tp, ep)
            if narrow:
                _narrower(sections, tp, thin)
            yield type(config).from_dict(values)
        except Exception:  # configs validate themselves, each in its own way
            continue
    yield config


def _sections(values: Values) -> Iterator[Values]:
    """`values` and the dicts of the sub-configs inside it, such as `vision_config`."""
    yield values
    for key, value in values.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            yield from _sections(value) if key != "per_layer_config" else value.values()


def _counts(section: Values) -> dict[str, int]:
    """The settings that are positive integers."""
    return {key: value for key, value in section.items() if type(value) is int and value > 0}


def _fewer_layers(section: Values) -> None:
    if isinstance(section.get("depths"), list):
        section["depths"] = [min(depth, 1) for depth in section["depths"]]
    depths = {key: value for key, value in _counts(section).items() if _DEPTH.fullmatch(key)}
    if not depths or "depths" in section:
        return
    if "stage_names" in section:  # a backbone's outputs, which default to its last layer
        for key in "stage_names", "out_features", "out_indices", "_out_features", "_out_indices":
            section.pop(key, None)
    for key, value in _counts(section).items():
        if re.search(r"layer_(period|interval)$|sparse_step$|moe_layer_step$|_pattern$", key):
            section[key] = min(value, 2)
        elif re.search(r"layer_offset$", key):
            section[key] = value % 2
        elif key in ("first_k_dense_replace", "num_dense_layers"):
            section[key] = 1
        elif key == "num_kv_shared_layers":
            section[key] = 0
    kept = _keep_each_kind(section, depths.get("num_hidden_layers", max(depths.values())))
    section.update({key: min(value, kept) for key, value in depths.items()})
    if isinstance(section.get("attention_types"), list):  # [[kinds, repeats], ...]
        section["attention_types"] = [[section.get("attention_layers"), 1]]


def _keep_each_kind(section: Values, depth: int) -> int:
    """Choose a few layers that include one of each kind, and shorten the per-layer settings to
    those. Return how many layers are kept."""
    numbered, per_layer = {}, {}
    for key, value in section.items():
        if not isinstance(value, list | str) or not value or key.startswith("conv_"):
            continue
        are_layer_numbers = all(type(each) is int and 0 <= each < depth for each in value)
        distinct = are_layer_numbers and len({*value}) == len(value)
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
        section[key] = chosen if isinstance(value, list) else "".join(chosen)
    for key, value in numbered.items():
        numbers = [new for new, old in enumerate(kept) if old in value]
        # Where these layers' outputs are joined end to end, their count sets a width.
        section[key] = (numbers * len(value))[: len(value)] if "intermediate" in key else numbers
    if isinstance(special := section.get("per_layer_config"), dict):
        by_number = {int(key): value for key, value in special.items()}
        section["per_layer_config"] = {
            n: by_number[old] for n, old in enumerate(kept) if old in by_number
        }
    return len(kept)


def _capped(value: int, cap: int, ways: int) -> int:
    """`value` limited to about `cap`, keeping the factors that it has in common with `ways`."""
    step = math.gcd(value, ways)
    return min(value, step * math.ceil(cap / step))


def _cap_counts(sections: list[Values], tp: int, ep: int) -> None:
    """Reduce the vocabulary, the experts and the image patches, and renumber special tokens to
    fit."""
    moved: dict[int, int] = {}

    def token(value: Any) -> Any:
        if isinstance(value, list):
            return [token(each) for each in value]
        large = type(value) is int and value >= _VOCABULARY // 2
        return moved.setdefault(value, _VOCABULARY - 1 - len(moved)) if large else value

    tiled = any("image_grid_pinpoints" in section for section in sections)
    for section in sections:
        section.update({key: token(value) for key, value in section.items() if _TOKEN.search(key)})
        counts = _counts(section)
        for key, value in counts.items():
            ways = (
                ep if key.endswith("experts") and "top" not in key else tp if "vocab" in key else 1
            )
            caps = (_capped(value, cap, ways) for pattern, cap in _CAPS if pattern.fullmatch(key))
            section[key] = min([value, *caps])
        if {"image_size", "patch_size"} <= {*counts} and "depths" not in section and not tiled:
            section["image_size"] = min(section["image_size"], 4 * section["patch_size"])
        if "mm_tokens_per_image" in section:
            section["mm_tokens_per_image"] = 4


def _narrower(sections: list[Values], tp: int, thin: bool) -> None:
    scales = [_scale(section, tp, thin) for section in sections]
    # A projector has the width of another section, so a width must change alike in all sections.
    for at, (section, (old, new, heads)) in enumerate(zip(sections, scales, strict=True)):
        elsewhere = {each[0]: each[1] for each in reversed(scales[:at] + scales[at + 1 :])}
        section.pop("mamba_headdim", None)  # it follows from the width
        for key, value in _counts(section).items():
            if key in _WIDTH_KEYS or (_WIDE.search(key) and not _NOT_WIDE.search(key)):
                if value == old and not (key.startswith("out") and value in elsewhere):
                    section[key] = new
                elif value in elsewhere and not _FEED.search(key):
                    section[key] = elsewhere[value]
                elif old and (value % old == 0 or "ssm" in key):
                    section[key] = value * new // old
                elif _FEED.search(key):
                    section[key] = _capped(value, _FEED_FORWARD, tp)
            elif heads and re.search(r"(^|_)heads?$", key) and key not in ("d_head", "dim_head"):
                fewer = _capped(value, max(1, value * _heads_kept(heads, tp) // heads), tp)
                section[key] = value if key.endswith("d_head") else fewer
            elif heads and re.fullmatch(r"(mamba_)?n_groups|num_query_groups", key):
                section[key] = 1


def _heads_kept(heads: int, tp: int) -> int:
    """Two heads for each tensor-parallel rank, so that two can still share a key-value head."""
    return min(heads, 2 * math.gcd(heads, tp))


def _scale(section: Values, tp: int, thin: bool) -> tuple[int, int, int]:
    """A section's width, its new width, and its head count, which is 0 if the heads are
    unchanged."""
    counts = _counts(section)
    width = next((counts[key] for key in _WIDTH_KEYS if key in counts), 0)
    heads = next((counts[key] for key in _HEAD_KEYS if key in counts), 0)
    if not width or "depths" in section or "hidden_sizes" in section:
        return 0, 0, 0
    if not heads:
        return width, min(width, 64), 0
    if heads <= 2:
        return width, width, 0
    kept = _heads_kept(heads, tp)
    if not section.get("head_dim"):
        return width, kept * width // heads, heads
    narrow, step = (2 if thin else kept) * width // heads, math.lcm(16, kept)
    return width, step * math.ceil(narrow / step), heads

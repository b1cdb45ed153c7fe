"""Telling whether a save belongs to this base model and to these adapter settings."""

import json
import math
import os
import re
from typing import Any

import torch

from ..compat import tensors
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from .access import base
from .access.local_shards import LocalShard
from .access.view import View

Sample = dict[str, list[float]]
_TENSORS, _VALUES = 48, 8

# Settings that the keys and shapes already show, or that have no say in what the weights compute.
_HARMLESS = re.compile(
    r"inference_mode|base_model_name_or_path|revision|peft_version|auto_mapping|task_type"
    r"|target_.*|exclude_modules|modules_to_(save|tie)|layers_.*|.*dropout.*|.*init.*|.*_config"
    r"|tokenizer_.*|megatron_core|total_step|tfinal|deltaT|beta\d|orth_reg_weight|_.*"
    r"|num_attention_heads|num_layers|num_transformer_submodules|token_dim"
)


def frozen_weights(view: View, skip: Any = ()) -> dict[str, LocalShard]:
    """The base's untrained weights, under its own names."""
    found = {}
    for layer in base.layers(view.root):
        if layer.adapted and getattr(layer.module, "merged", False):
            continue
        for key, part in view.tables[base.original(layer.module)].items():
            plain = part.local.is_floating_point() and not tensors.is_packed(part.owner)
            if plain and part.nbytes and not part.owner.requires_grad and part not in skip:
                found[layer.prefix + key] = part
    return found


def sample(view: View, ranks: Ranks, skip: Any = ()) -> Sample:
    """A few values from across the base. They depend on neither the sharding nor its name."""
    named = list(frozen_weights(view, skip).items())
    return _read(dict(named[:: max(1, math.ceil(len(named) / _TENSORS)) | 1]), ranks)


def _read(parts: dict[str, LocalShard], ranks: Ranks) -> Sample:
    values = torch.zeros(len(parts), _VALUES, device=ranks.device)
    for row, part in zip(values, parts.values(), strict=True):
        if part.local.is_meta or (
            part.group is None and ranks.size > 1 and ranks.shard_group.rank()
        ):
            continue
        total = part.shape.numel()
        length = total if part.dim is None else part.shape[part.dim]
        width = 1 if part.dim is None else part.shape[part.dim + 1 :].numel()
        start, stop = (0, length) if part.group is None else part.bounds[part.group.rank()]
        for column in range(_VALUES):
            # The same places for any number of rows, so that a resized embedding still matches.
            outer, rest = divmod((column * 4099 + 1031) % total, length * width)
            if start <= rest // width < stop:
                at = outer * (stop - start) * width + rest - start * width
                row[column] = part.local.reshape(-1)[at]
    if ranks.size > 1 and parts:
        ranks.shards().all_reduce(values)
    return dict(zip(parts, values.nan_to_num().tolist(), strict=True))


def differing_weight(view: View, ranks: Ranks, saved: Sample) -> str | None:
    """A frozen weight that is further from `saved` than a cast to 16 bits explains."""
    frozen = frozen_weights(view)
    for name, now in _read({key: frozen[key] for key in saved if key in frozen}, ranks).items():
        limit = max(map(abs, now)) * 2**-7 + 1e-7
        if any(abs(a - b) > limit for a, b in zip(now, saved[name], strict=True)):
            return name
    return None


def name_of(view: View) -> str:
    return str(getattr(base.pretrained(view), "name_or_path", None) or "")


def same_name(first: str, second: str) -> bool:
    """Whether two hub names or folders may be one model, as a download keeps the last word."""

    def last(name: str) -> str:
        name = re.sub(r"/snapshots/\w+$", "", name.replace("\\", "/").rstrip("/"))
        return re.split("/|--", name)[-1].casefold()

    if not first or not second or last(first) == last(second):
        return True
    return os.path.realpath(first) == os.path.realpath(second)


def refuse_base(evidence: str, saved_name: Any) -> FsdpFixError:
    return FsdpFixError(
        f"It was trained on another base model{f' ({saved_name})' if saved_name else ''}: "
        f"{evidence}. Load that model, or pass check_base=False to use this one anyway."
    )


def settings(config: Any) -> dict[str, Any]:
    """The entries of a PEFT config that change what the same weights compute."""
    found = {key: value for key, value in vars(config).items() if not _HARMLESS.fullmatch(key)}
    found["init_lora_weights"] = rewrites_base(config)
    return json.loads(json.dumps(found, default=lambda v: sorted(v) if type(v) is set else str(v)))


def rewrites_base(config: Any) -> str | None:
    """The config's way of starting, if it takes the adapter out of the base's weights."""
    start = str(getattr(config, "init_lora_weights", "")).lower()
    return (
        start
        if start.startswith(("pissa", "olora", "corda", "loftq", "lora_ga", "astra"))
        else None
    )


def require_settings(saved: dict[str, Any], config: Any, name: str) -> None:
    ours = settings(config)
    for key in sorted(
        saved.keys() & ours.keys(), key=lambda key: (key != "peft_type", key != "r", key)
    ):
        if (saved[key] or None) != (ours[key] or None):
            raise FsdpFixError(
                f"It was saved with {key}={saved[key]!r}, but the model's adapter {name!r} has "
                f"{key}={getattr(config, key, None)!r}. Build the adapter with the saved settings."
            )

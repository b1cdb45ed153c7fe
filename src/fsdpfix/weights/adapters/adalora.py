"""A pruned AdaLoRA adapter. Its config's `rank_pattern` is a result of training, not a setting.

PEFT saves only the ranks that are left, and loads them into new, smaller parameters. A sharded
model keeps its parameters, so the pruned ranks are filled with zeros, which computes the same.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def is_adalora(config: Any) -> bool:
    return hasattr(config, "target_r")


def pattern_to_save(config: Any, name: str) -> Any:
    """As PEFT writes it: without the adapter's name, so that it loads under any."""
    pattern = config.rank_pattern
    return pattern and {key.removesuffix(f".{name}"): kept for key, kept in pattern.items()}


def unpruned(
    weights: Mapping[str, Tensor], pattern: Any, wanted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`weights`, with their pruned ranks put back wherever `wanted` has room for them."""
    masks = {key.partition(".lora_E")[0]: kept for key, kept in (pattern or {}).items()}
    result = dict(weights)
    for key, value in weights.items():
        layer, _, kind = key.rpartition(".")
        kept = next(
            (mask for name, mask in masks.items() if f".{layer}".endswith(f".{name}")), None
        )
        if kept is None or key not in wanted or kind not in ("lora_A", "lora_B", "lora_E"):
            continue
        dim = int(kind == "lora_B")
        if (value.size(dim), wanted[key].size(dim)) == (sum(kept), len(kept)):
            shape = list(value.shape)
            shape[dim] = len(kept)
            ranks = torch.tensor(kept, device=value.device).nonzero().view(-1)
            result[key] = value.new_zeros(shape).index_copy_(dim, ranks, value)
    return result

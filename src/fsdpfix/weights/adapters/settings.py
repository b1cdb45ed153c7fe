"""Comparing the PEFT config of a saved adapter with that of the model's."""

import json
import re
from typing import Any

from ...errors import FsdpFixError
from . import adalora

# Settings that the keys and shapes already show, or that have no say in what the weights compute.
_NOT_COMPARED = re.compile(
    r"inference_mode|base_model_name_or_path|revision|peft_version|auto_mapping|task_type"
    r"|target_.*|exclude_modules|modules_to_(save|tie)|layers_.*|.*dropout.*|.*init.*|.*_config"
    r"|tokenizer_.*|megatron_core|total_step|tfinal|deltaT|beta\d|orth_reg_weight|_.*"
    r"|num_attention_heads|num_layers|num_transformer_submodules|token_dim"
)


def of(config: Any) -> dict[str, Any]:
    """The entries of a PEFT config that change what the same weights compute, as JSON values."""
    entries = {
        key: value for key, value in vars(config).items() if not _NOT_COMPARED.fullmatch(key)
    }
    entries["init_lora_weights"] = rewrites_base(config)
    if adalora.is_adalora(config):
        entries.pop("rank_pattern", None)
    return json.loads(
        json.dumps(entries, default=lambda v: sorted(v) if type(v) is set else str(v))
    )


def rewrites_base(config: Any) -> str | None:
    """The config's `init_lora_weights`, if that initialisation changes the base's weights."""
    init = str(getattr(config, "init_lora_weights", "")).lower()
    rewrites = init.startswith(("pissa", "olora", "corda", "loftq", "lora_ga", "astra"))
    return init if rewrites else None


def require_same(saved: dict[str, Any], config: Any, name: str) -> None:
    ours = of(config)
    for key in sorted(saved.keys() & ours.keys(), key=lambda k: (k != "peft_type", k != "r", k)):
        if (saved[key] or None) != (ours[key] or None):
            raise FsdpFixError(
                f"It was saved with {key}={saved[key]!r}, but the model's adapter {name!r} has "
                f"{key}={getattr(config, key, None)!r}. Build the adapter with the saved settings."
            )

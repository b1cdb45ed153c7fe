"""diffusers' LoRA file: the adapters of a pipeline's components, each under its name."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import FsdpFixError, listed
from ..formats import folders
from . import adapter_folder
from .adapter_folder import SavedAdapter
from .settings import rewrites_base

_SETTINGS, _FINGERPRINTS = "lora_adapter_metadata", "fsdpfix_base_samples"
_PEFT = "base_model.model."
# Settings that are written even if they have their defaults, and settings that never are.
_ALWAYS = ("r", "lora_alpha", "target_modules", "rank_pattern")  # diffusers 0.35 reads the last
_NEVER = ("base_model_name_or_path", "inference_mode", "peft_version", "revision", "auto_mapping")
_TRAINING = ("lora_dropout",)  # a pipeline leaves new layers in training mode, and would apply it
_FACTOR = re.compile(r"\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)\b")
_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_\d)?\.")
# Keys that only other trainers' formats have, such as kohya's.
_FOREIGN = re.compile(r"^lora_|^diffusion_model\.|\.(lora_down|lora_up|alpha|dora_scale)\b")
# diffusers has had several names for the factors.
_RENAMED = {
    r"\.processor\.": ".",
    r"\.to_out_lora\.": ".to_out.0_lora.",
    r"[._]lora(_linear_layer)?\.down\.": ".lora_A.",
    r"[._]lora(_linear_layer)?\.up\.": ".lora_B.",
    r"(?<=lora_magnitude_vector)\.weight$": "",
}


def obstacle(saved: SavedAdapter) -> str | None:
    """Why a pipeline would not compute what this adapter does, or None if it would."""
    if (kind := saved.config.peft_type) != "LORA":
        return f"it is {getattr(kind, 'value', kind)}, not LoRA"
    if others := [key.removeprefix(_PEFT) for key in saved.weights if not _FACTOR.search(key)]:
        return f"it has more than LoRA's factors ({listed(others)})"
    if init := rewrites_base(saved.config):
        return f"init_lora_weights={init!r} has changed the base's weights"
    return None


def write(file: Path, components: Mapping[str, SavedAdapter]) -> None:
    """Write each component's adapter under its name.

    The name "" is for a model that no pipeline loads, as in diffusers' `save_lora_adapter`.
    """
    from safetensors.torch import save_file

    weights, settings = {}, dict[str, Any]()
    for name, saved in components.items():
        prefix = f"{name}." if name else ""
        for key, value in saved.weights.items():
            if name.startswith("text_encoder"):  # with PEFT's names, only attention layers load
                key = key.replace(".lora_A.", ".lora_linear_layer.down.")
                key = key.replace(".lora_B.", ".lora_linear_layer.up.")
                key += ".weight" * key.endswith("lora_magnitude_vector")
            weights[prefix + key.removeprefix(_PEFT)] = value
        settings |= {prefix + key: value for key, value in _settings(saved.config).items()}
    metadata = {
        "format": "pt",
        _SETTINGS: json.dumps(settings, default=sorted, sort_keys=True),
        _FINGERPRINTS: json.dumps({name: saved.fingerprint for name, saved in components.items()}),
    }
    save_file(weights, str(file), metadata)


def _settings(config: Any) -> dict[str, Any]:
    """The settings to write. Defaults are left out: diffusers fails on any that its peft lacks."""
    defaults = type(config)().to_dict()
    return {
        key: value
        for key, value in config.to_dict().items()
        if key in _ALWAYS or (key not in _NEVER + _TRAINING and value != defaults.get(key))
    }


def read(file: Path) -> dict[str, SavedAdapter]:
    """Each component's adapter, with the keys of PEFT's folder."""
    stored, metadata = adapter_folder.read_tensors(file)
    if foreign := list(filter(_FOREIGN.search, stored)):
        raise FsdpFixError(
            f"{file} is in another trainer's format (it has {foreign[0]}). Load it with the "
            "pipeline's load_lora_weights, and call apply_fsdp2 afterwards."
        )
    with folders.reading(file):
        settings = dict(json.loads(metadata.get(_SETTINGS) or "{}"))
        fingerprints = dict(json.loads(metadata.get(_FINGERPRINTS, "{}")))
    named = {key[:-2] for key in settings if key.endswith(".r")}
    components: dict[str, dict[str, Tensor]] = {}
    for key, value in stored.items():
        first = key.partition(".")[0]
        name = first if first in named or ("r" not in settings and _COMPONENT.match(key)) else ""
        key = key.removeprefix(f"{name}.").removeprefix(_PEFT)
        for old, new in _RENAMED.items():
            key = re.sub(old, new, key)
        components.setdefault(name, {})[key] = value
    adapters = {}
    for name, weights in components.items():
        prefix = f"{name}." if name else ""
        its_settings = {
            k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)
        }
        entries = (its_settings or _implied_settings(file, weights)) | {"peft_type": "LORA"}
        weights = {_PEFT + key: value for key, value in weights.items()}
        config = adapter_folder.as_config(file, entries)
        adapters[name] = SavedAdapter(config, weights, fingerprints.get(name))
    return adapters


def _implied_settings(file: Path, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """What diffusers assumes of a file without settings: each alpha is its layer's rank."""
    end = ".lora_A.weight"
    ranks = {key.removesuffix(end): len(v) for key, v in weights.items() if key.endswith(end)}
    if not ranks:
        raise FsdpFixError(f"{file} has {listed(weights)}, which are no factors of LoRA.")
    rank = Counter(ranks.values()).most_common(1)[0][0]
    others = {f"^{re.escape(layer)}": each for layer, each in ranks.items() if each != rank}
    # The layers' own names, with or without what transformers 4 had in front of CLIP's.
    layers = (re.escape(layer.removeprefix("text_model.")) for layer in ranks)
    return {
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": dict(others),
        "target_modules": rf"(text_model\.)?({'|'.join(layers)})",
        "use_dora": any("lora_magnitude_vector" in key for key in weights),
        "lora_bias": any(key.endswith(".lora_B.bias") for key in weights),
    }

"""The adapters of a diffusers pipeline's components, which share one LoRA file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import FsdpFixError, warn
from ..formats.diffusers_folder import DENOISERS
from ..shards import base
from ..shards.view import View
from . import adapter_folder, lora_file
from .adapter_folder import LORA, SavedAdapter

# By the component's name in a LoRA file. None stands for a model that does not go in such a file.
Views = dict[str | None, View]


def views(given: Any, *, saves: bool = False) -> Views:
    """A view of each component that has adapters, with the denoiser first.

    `given` is a model, a pipeline, a dict of its components, or a module that holds those.
    """
    if isinstance(given, nn.Module):
        view = View(given)
        held = {key[:-1].rpartition(".")[2]: model for key, model in view.peft_models().items()}
        if len(held) < 2 or view.is_fsdp1 or not any(map(_denoiser_name, held.values())):
            return {_denoiser_name(next(iter(held.values()))) if len(held) == 1 else None: view}
        given = held
    elif not isinstance(given, Mapping):
        if not isinstance(components := getattr(given, "components", None), Mapping):
            return {None: View(given)}  # which refuses it
        given = {k: m for k, m in components.items() if isinstance(m, nn.Module) and _is_adapted(m)}
    by_name: Views = {}
    for key, model in given.items():
        view = View(model)
        name = _denoiser_name(view.peft_model()) or key
        if name in by_name or not re.fullmatch(r"\w+", str(name)):
            raise FsdpFixError(
                f"{key!r} cannot go in this {LORA}, which has one denoiser, and names as in a "
                "pipeline, such as 'text_encoder'. Give each denoiser a folder of its own."
            )
        if saves and str(key).startswith(f"{name}_"):
            warn(
                f"A LoRA file calls {key} {name}, so a pipeline loads it into that unless it is "
                f"told otherwise, as with load_lora_weights(path, load_into_{key}=True)."
            )
        by_name[str(name)] = view
    if not by_name:
        raise FsdpFixError("No component has a PEFT adapter. Add one before sharding.")
    return dict(sorted(by_name.items(), key=lambda item: item[0] not in DENOISERS))


def _is_adapted(model: nn.Module) -> bool:
    return bool(View(model).peft_configs())


def _denoiser_name(peft_model: nn.Module) -> str | None:
    """`name_of` the diffusers model inside `peft_model`, or None for any other model."""
    model = base.without_peft(peft_model)
    return name_of(type(model)) if base.is_diffusers_model(model) else None


def name_of(cls: type) -> str:
    """What a pipeline calls a model of this class, or "" if none loads LoRA into one."""
    names = " ".join(each.__name__ for each in cls.__mro__ if issubclass(each, nn.Module))
    if "unet" in names.lower():
        return "unet"
    return "transformer" if re.search("Transformer|DiT|UVit", names) else ""


def for_file(
    given: Views, saved: Mapping[str | None, SavedAdapter], file: Path
) -> dict[str, SavedAdapter]:
    """What the LoRA `file` is to hold after this save; nothing if it cannot hold the adapters."""
    adapters = {name: adapter for name, adapter in saved.items() if name is not None}
    if not adapters:
        if file.exists():
            warn(
                f"{file} does not get this adapter, so a pipeline will not load it. For a text "
                'encoder, call save_adapter({"unet": unet, "text_encoder": encoder}, path).'
            )
        return {}
    for name, adapter in adapters.items():
        if why := lora_file.obstacle(adapter):
            text = f"A pipeline cannot load the adapter of {name or 'this model'}, since {why}"
            if len(adapters) > 1:
                raise FsdpFixError(f"{text}. Save each component to a folder of its own.")
            stale = f", and {file} stays as it was" * file.exists()
            warn(f"{text}. It is saved for PEFT alone{stale}. For a pipeline, use save_merged.")
            return {}
        is_clip = "CLIP" in type(base.without_peft(given[name].peft_model())).__name__
        if name not in ("", *DENOISERS) and not (is_clip and re.match("text_encoder(_2)?$", name)):
            warn(
                f"Most pipelines load LoRA only into the denoiser and a CLIP text_encoder or "
                f"text_encoder_2, and skip {name}. fsdpfix.load_adapter reads it."
            )
    kept = _other_components(file, adapters)
    if kept and "" in adapters:
        warn(f"{file} stays as it was, since it is a pipeline's. This adapter is saved for PEFT.")
        return {}
    if kept:
        warn(
            f"{file} keeps the adapter of {' and '.join(kept)} from an earlier save, and a "
            "pipeline will load that too. Save them together, or delete the file first."
        )
    return adapters | kept


def _other_components(file: Path, adapters: Mapping[str, Any]) -> dict[str, SavedAdapter]:
    """The adapters in an existing LoRA `file` that saving `adapters` does not replace."""
    try:
        before = lora_file.read(file) if file.exists() else {}
    except FsdpFixError:  # a damaged save is replaced like any other
        return {}
    replaced = {"", *adapters, *(DENOISERS if any(name in DENOISERS for name in adapters) else ())}
    return {name: adapter for name, adapter in before.items() if name not in replaced}


def read(place: Path, name: str | None, model: nn.Module | None = None) -> SavedAdapter:
    """The adapter of the component `name`, from a LoRA file, or from a folder with either format.

    With no name, it is PEFT's, or else that of the only component that suits `model`.
    """
    file = place if place.is_file() else adapter_folder.file_in(place, LORA)
    has_peft = place.is_dir() and adapter_folder.file_in(place, adapter_folder.CONFIG).is_file()
    from_peft = adapter_folder.read(place) if has_peft else None
    if from_peft and not file.exists():
        return from_peft
    try:
        adapters = {
            key: _with_clip_names(adapter, model) for key, adapter in lora_file.read(file).items()
        }
    except FsdpFixError:
        if from_peft and _suits(from_peft, model):
            return from_peft
        raise
    if name is None:
        fitting = [key for key, adapter in adapters.items() if _suits(adapter, model)]
    else:
        fitting = [key for key in (name, "") if key in adapters][:1]
    if from_peft and _suits(from_peft, model) and (name is None or not fitting):
        return from_peft
    if len(fitting) != 1:
        raise FsdpFixError(
            f"{file} has adapters for {' and '.join(fitting or adapters) or 'an unnamed model'}, "
            + (f"and none for {name}. " if name else "and no single one suits this model. ")
            + 'Pass the model under its name there, as in {"text_encoder_2": model}.'
        )
    from_lora = adapters[fitting[0]]
    if from_peft is None or not _are_same_component(from_peft, from_lora, fitting[0], adapters):
        return from_lora
    if not _are_close(from_peft, from_lora):
        warn(f"{file} differs from PEFT's files beside it, which are loaded. Pass it to load it.")
    return from_peft


def _are_same_component(
    from_peft: SavedAdapter, from_lora: SavedAdapter, name: str, adapters: Mapping[str, Any]
) -> bool:
    """Whether PEFT's files hold the component `name` of the LoRA file beside them."""
    shares_keys = not from_peft.weights.keys().isdisjoint(from_lora.weights)
    shares_base = bool(from_peft.fingerprint) and from_peft.fingerprint == from_lora.fingerprint
    return shares_keys and (shares_base or name in DENOISERS or len(adapters) == 1)


def _are_close(first: SavedAdapter, second: SavedAdapter) -> bool:
    """Whether two adapters have the same weights, up to a cast to 16 bits."""
    pairs = ((value, second.weights.get(key)) for key, value in first.weights.items())
    return all(
        b is not None and a.shape == b.shape and torch.allclose(a.float(), b.float(), 2**-7, 1e-6)
        for a, b in pairs
    )


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {layer.prefix: base.original(layer.module) for layer in base.layers(model)}


def _suits(saved: SavedAdapter, model: nn.Module | None) -> bool:
    """Whether the model has each layer that `saved` adapts, with as many inputs."""
    layers = {} if model is None else _layers(model)
    for key, value in saved.weights.items() if layers else ():
        if match := re.fullmatch(r"base_model\.model\.(.*\.)lora_A\.weight", key):
            inputs = getattr(layers.get(match[1]), "in_features", value.size(1))
            if match[1] not in layers or inputs != value.size(1):
                return False
    return True


def _with_clip_names(saved: SavedAdapter, model: nn.Module | None) -> SavedAdapter:
    """`saved`, without "text_model." in its keys if the model lacks it, as in transformers 5."""
    if model is None or "text_model." in _layers(model):
        return saved
    weights = {key.replace(".model.text_model.", ".model."): v for key, v in saved.weights.items()}
    return replace(saved, weights=weights)

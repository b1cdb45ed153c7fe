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

Views = dict[str | None, View]  # by name in the file; None is a model that has no place there


def views(given: Any, *, saves: bool = False) -> Views:
    """`given` is a model, a pipeline, a dict of its components, or a module that holds those."""
    if isinstance(given, nn.Module):
        view = View(given)
        held = {key[:-1].rpartition(".")[2]: model for key, model in view.peft_models().items()}
        if len(held) < 2 or view.is_fsdp1 or not any(map(_own_name, held.values())):
            return {_own_name(next(iter(held.values()))) if len(held) == 1 else None: view}
        given = held
    elif not isinstance(given, Mapping):
        if not isinstance(every := getattr(given, "components", None), Mapping):
            return {None: View(given)}  # which refuses it
        given = {k: m for k, m in every.items() if isinstance(m, nn.Module) and _is_adapted(m)}
    found: Views = {}
    for key, model in given.items():
        view = View(model)
        name = _own_name(view.peft_model()) or key
        if name in found or not re.fullmatch(r"\w+", str(name)):
            raise FsdpFixError(
                f"{key!r} cannot go in this {LORA}, which has one denoiser, and names as in a "
                "pipeline, such as 'text_encoder'. Give each denoiser a folder of its own."
            )
        if saves and str(key).startswith(f"{name}_"):
            _warn(
                f"A LoRA file calls {key} {name}, so a pipeline loads it into that unless it is "
                f"told otherwise, as with load_lora_weights(path, load_into_{key}=True)."
            )
        found[str(name)] = view
    if not found:
        raise FsdpFixError("No component has a PEFT adapter. Add one before sharding.")
    return dict(sorted(found.items(), key=lambda item: item[0] not in DENOISERS))


def _is_adapted(model: nn.Module) -> bool:
    return bool(View(model).peft_configs())


def _own_name(peft_model: nn.Module) -> str | None:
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
    parts = {name: each for name, each in saved.items() if name is not None}
    if not parts:
        if file.exists():
            _warn(
                f"{file} does not get this adapter, so a pipeline will not load it. For a text "
                'encoder, call save_adapter({"unet": unet, "text_encoder": encoder}, path).'
            )
        return {}
    for name, each in parts.items():
        if why := lora_file.obstacle(each):
            text = f"A pipeline cannot load the adapter of {name or 'this model'}, since {why}"
            if len(parts) > 1:
                raise FsdpFixError(f"{text}. Save each component to a folder of its own.")
            stale = f", and {file} stays as it was" * file.exists()
            _warn(f"{text}. It is saved for PEFT alone{stale}. For a pipeline, use save_merged.")
            return {}
        is_clip = "CLIP" in type(base.without_peft(given[name].peft_model())).__name__
        if name not in ("", *DENOISERS) and not (is_clip and re.match("text_encoder(_2)?$", name)):
            _warn(
                f"Most pipelines load LoRA only into the denoiser and a CLIP text_encoder or "
                f"text_encoder_2, and skip {name}. fsdpfix.load_adapter reads it."
            )
    kept = _other_components(file, parts)
    if kept and "" in parts:
        _warn(f"{file} stays as it was, since it is a pipeline's. This adapter is saved for PEFT.")
        return {}
    if kept:
        _warn(
            f"{file} keeps the adapter of {' and '.join(kept)} from an earlier save, and a "
            "pipeline will load that too. Save them together, or delete the file first."
        )
    return parts | kept


def _other_components(file: Path, parts: Mapping[str, Any]) -> dict[str, SavedAdapter]:
    try:
        before = lora_file.read(file) if file.exists() else {}
    except FsdpFixError:  # a damaged save is replaced like any other
        return {}
    replaced = {"", *parts, *(DENOISERS if any(name in DENOISERS for name in parts) else ())}
    return {name: each for name, each in before.items() if name not in replaced}


def _warn(text: str) -> None:
    warn(text)


def read(place: Path, name: str | None, model: nn.Module | None = None) -> SavedAdapter:
    """The adapter of the component `name`, from a LoRA file, or from a folder with either format.

    With no name, it is PEFT's, or else that of the only component that suits `model`.
    """
    file = place if place.is_file() else adapter_folder.file_in(place, LORA)
    has_peft = place.is_dir() and adapter_folder.file_in(place, adapter_folder.CONFIG).is_file()
    own = adapter_folder.read(place) if has_peft else None
    if own and not file.exists():
        return own
    try:
        parts = {key: _renamed(each, model) for key, each in lora_file.read(file).items()}
    except FsdpFixError:
        if own and _suits(own, model):
            return own
        raise
    if name is None:
        fitting = [key for key, each in parts.items() if _suits(each, model)]
    else:
        fitting = [key for key in (name, "") if key in parts][:1]
    if own and _suits(own, model) and (name is None or not fitting):
        return own
    if len(fitting) != 1:
        raise FsdpFixError(
            f"{file} has adapters for {' and '.join(fitting or parts) or 'an unnamed model'}, "
            + (f"and none for {name}. " if name else "and no single one suits this model. ")
            + 'Pass the model under its name there, as in {"text_encoder_2": model}.'
        )
    part = parts[fitting[0]]
    if own is None or not _is_beside(own, part, fitting[0], parts):
        return part
    if not _are_close(own, part):
        _warn(f"{file} differs from PEFT's files beside it, which are loaded. Pass it to load it.")
    return own


def _is_beside(own: SavedAdapter, part: SavedAdapter, name: str, parts: Mapping[str, Any]) -> bool:
    """Whether PEFT's files are of this component."""
    shares_keys = not own.weights.keys().isdisjoint(part.weights)
    shares_base = bool(own.fingerprint) and own.fingerprint == part.fingerprint
    return shares_keys and (shares_base or name in DENOISERS or len(parts) == 1)


def _are_close(first: SavedAdapter, second: SavedAdapter) -> bool:
    """One may have been cast to 16 bits."""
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


def _renamed(saved: SavedAdapter, model: nn.Module | None) -> SavedAdapter:
    """transformers 5 took a level out of CLIP's text model."""
    if model is None or "text_model." in _layers(model):
        return saved
    weights = {key.replace(".model.text_model.", ".model."): v for key, v in saved.weights.items()}
    return replace(saved, weights=weights)

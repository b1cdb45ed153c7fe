"""PEFT's folder format: `adapter_config.json` beside `adapter_model.safetensors`."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import FsdpFixError
from ..fingerprint import Sample
from . import folders

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SAMPLE = "fsdpfix_base_sample"  # in the metadata of the weights, which PEFT ignores


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]
    sample: Sample | None  # of the base that it was trained on


def write(folder: Path, saved: SavedAdapter, auto_mapping: dict[str, str] | None) -> None:
    from safetensors.torch import save_file

    stage = folders.stage_of(folder, "adapter")
    if (current := _config_file(folder)).parent == stage:
        folders.publish(current, folder / CONFIG)
    (stage / CONFIG).unlink(missing_ok=True)  # first, or it would pass for a finished save's
    folders.begin(stage)
    try:
        metadata = {"format": "pt", _SAMPLE: json.dumps(saved.sample)}
        save_file(saved.weights, str(stage / WEIGHTS), metadata)
        config = copy.deepcopy(saved.config)
        config.inference_mode = True
        config.save_pretrained(str(stage), auto_mapping_dict=auto_mapping)
        folders.flush(stage / CONFIG)
        folders.publish(stage / WEIGHTS, folder / WEIGHTS)
    except Exception:
        (stage / CONFIG).unlink(missing_ok=True)
        folders.discard(stage)
        raise
    folders.publish(stage / CONFIG, folder / CONFIG)
    folders.discard(stage)


def _config_file(folder: Path) -> Path:
    """A save that was killed between its two renames left the weights' own config on the stage."""
    stage = folders.stage_of(folder, "adapter")
    between = (stage / CONFIG).is_file() and not (stage / WEIGHTS).exists()
    return (stage if between else folder) / CONFIG


def find(path: folders.StrPath, name: str, **hub_options: Any) -> Path:
    """The folder of the adapter `name`. PEFT puts all but "default" in a subfolder."""
    folder = folders.as_path(path)
    on_hub = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)
    if on_hub and not folder.parent.exists():
        from huggingface_hub import snapshot_download

        wanted = [prefix + file for prefix in ("", f"{name}/") for file in (CONFIG, WEIGHTS)]
        try:
            folder = Path(snapshot_download(str(path), allow_patterns=wanted, **hub_options))
        except Exception as error:
            raise FsdpFixError(
                f"{path} is no folder, and the hub did not give it ({type(error).__name__}). "
                "Check the name."
            ) from error
    if not folder.is_dir():
        raise FsdpFixError(
            f"The folder {folder} does not exist. Every rank must be able to read it."
        )
    for candidate in (folder / name, folder):
        if _config_file(candidate).is_file():
            return candidate
    inside = sorted(str(file.parent) for file in folder.glob(f"[!.]*/{CONFIG}"))
    remedy = (
        f"Pass {' or '.join(inside[:3])}." if inside else "Pass a folder that save_adapter wrote."
    )
    raise FsdpFixError(f"{folder} has no {CONFIG}. {remedy}")


def read_config(folder: Path) -> Any:
    import peft

    file = _config_file(folder)
    try:
        entries = json.loads(file.read_bytes())  # from bytes, it takes a BOM and UTF-16 too
    except ValueError as error:
        raise FsdpFixError(f"{file} is cut off or is not JSON ({error}). Restore it.") from error
    kind = entries.get("peft_type") if isinstance(entries, dict) else None
    if not isinstance(kind, str) or kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise FsdpFixError(
            f"{file} has peft_type={kind!r}, which peft {peft.__version__} does not know. "
            "Correct it, or upgrade peft."
        )
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    fields = cls.__dataclass_fields__
    entries.pop("runtime_config", None)
    # PEFT drops what it does not know, and then computes something else with the weights.
    for key, value in entries.items():
        if key not in fields and value and key not in _INERT:
            raise FsdpFixError(
                f"{file} sets {key}={value!r}, which peft {peft.__version__} does not know. "
                "Upgrade peft, or remove the entry if it does not matter."
            )
        default = fields[key].default if key in fields else None
        if isinstance(default, int | float) and "init" not in key and isinstance(value, str):
            raise FsdpFixError(f"{file} has {key}={value!r}. Write it without quotes.")
    try:
        config = cls(**{k: v for k, v in entries.items() if k in fields and fields[k].init})
    except Exception as error:
        raise FsdpFixError(f"PEFT does not accept {file}: {error}") from error
    vars(config)["_peft_version_missing"] = "peft_version" not in entries  # as PEFT's reader notes
    return config


_INERT = ("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size")


def read(folder: Path) -> SavedAdapter:
    from safetensors import safe_open

    config, file = read_config(folder), folder / WEIGHTS
    if not file.is_file():
        pickled = (folder / "adapter_model.bin").exists()
        raise FsdpFixError(
            f"{folder} has no {WEIGHTS}. "
            + (
                "Its adapter_model.bin is a pickle, which can run code. If you trust it, load it "
                "with PEFT and save it again with safe_serialization=True."
                if pickled
                else "Copy it there, or save the adapter again."
            )
        )
    try:
        with safe_open(os.fspath(file), "pt") as source:
            weights = {key: source.get_tensor(key) for key in source.keys()}  # noqa: SIM118
            sample = json.loads((source.metadata() or {}).get(_SAMPLE, "null"))
    except Exception as error:
        raise FsdpFixError(f"{file} is cut off or damaged ({error}). Restore it.") from error
    return SavedAdapter(config, weights, sample)

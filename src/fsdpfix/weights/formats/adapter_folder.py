"""PEFT's folder format: `adapter_config.json` beside `adapter_model.safetensors`."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import FsdpFixError
from ..fingerprint import Fingerprint
from . import folders

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FINGERPRINT = "fsdpfix_base_sample"  # in the metadata of the weights, which PEFT ignores
# Entries of a config that an older peft may drop without computing anything else.
_OPTIONAL = ("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size")


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]
    fingerprint: Fingerprint | None  # of the base that it was trained on


def write(folder: Path, saved: SavedAdapter, auto_mapping: dict[str, str] | None) -> None:
    from safetensors.torch import save_file

    staging = folders.staging_path(folder, "adapter")
    if (current := _config_file(folder)).parent == staging:
        folders.publish(current, folder / CONFIG)
    (staging / CONFIG).unlink(missing_ok=True)  # first, or it would pass for a finished save's
    folders.make_empty(staging)
    try:
        metadata = {"format": "pt", _FINGERPRINT: json.dumps(saved.fingerprint)}
        save_file(saved.weights, str(staging / WEIGHTS), metadata)
        saved.config.save_pretrained(str(staging), auto_mapping_dict=auto_mapping)
        folders.flush(staging / CONFIG)
        folders.publish(staging / WEIGHTS, folder / WEIGHTS)
    except Exception:
        (staging / CONFIG).unlink(missing_ok=True)
        shutil.rmtree(staging, ignore_errors=True)
        raise
    folders.publish(staging / CONFIG, folder / CONFIG)
    shutil.rmtree(staging, ignore_errors=True)


def _config_file(folder: Path) -> Path:
    """After a save killed between its two renames, the weights' config is in the staging folder."""
    staging = folders.staging_path(folder, "adapter")
    between = (staging / CONFIG).is_file() and not (staging / WEIGHTS).exists()
    return (staging if between else folder) / CONFIG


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
    folders.require_folder(folder)
    for candidate in (folder / name, folder):
        if _config_file(candidate).is_file():
            return candidate
    inside = sorted(str(file.parent) for file in folder.glob(f"[!.]*/{CONFIG}"))
    remedy = (
        f"Pass {' or '.join(inside[:3])}." if inside else "Pass a folder that save_adapter wrote."
    )
    raise FsdpFixError(f"{folder} has no {CONFIG}. {remedy}")


def _read_config(folder: Path) -> Any:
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
        if key not in fields and value and key not in _OPTIONAL:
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


def read(folder: Path) -> SavedAdapter:
    from safetensors import safe_open

    config, file = _read_config(folder), folder / WEIGHTS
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
    with folders.reading(file), safe_open(str(file), "pt") as source:
        weights = {key: source.get_tensor(key) for key in source.keys()}  # noqa: SIM118
        fingerprint = json.loads((source.metadata() or {}).get(_FINGERPRINT, "null"))
    return SavedAdapter(config, weights, fingerprint)

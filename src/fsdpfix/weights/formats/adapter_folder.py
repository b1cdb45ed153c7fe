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
LORA = "pytorch_lora_weights.safetensors"  # diffusers' file, which may lie beside them
# In the metadata of the weights, which PEFT ignores. Without a version, it is 1.
_FINGERPRINT, _VERSION, FORMAT = "fsdpfix_base_sample", "fsdpfix_format", 1
# Entries of a config that an older peft may drop without computing anything else.
_OPTIONAL = ("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size")


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]
    fingerprint: Fingerprint | None  # of the base that it was trained on


# A save of any number of adapters is staged whole, each one's weights before its config. Then the
# weights are renamed into place, and then the configs. So it counts from the first rename on, which
# a staged config without weights shows, and readers take what is still staged from there.


def staging_of(folder: Path) -> Path:
    return folders.staging_path(folder, "adapter")


def _is_committed(staging: Path) -> bool:
    return any(not config.with_name(WEIGHTS).exists() for config in staging.rglob(CONFIG))


def settle(folder: Path) -> None:
    """Finish the staged save if it is committed, and otherwise drop it."""
    staging = staging_of(folder)
    if _is_committed(staging):
        for file in (*staging.rglob(WEIGHTS), *staging.rglob(LORA), *staging.rglob(CONFIG)):
            folders.publish(file, folder / file.relative_to(staging))
    for config in list(staging.rglob(CONFIG)):  # first, or it would pass for committed
        config.unlink()
    shutil.rmtree(staging, ignore_errors=True)


def stage(folder: Path, inside: str, saved: SavedAdapter, auto_mapping: Any) -> None:
    """Write an adapter that `commit` will put in the subfolder `inside`, which may be ""."""
    from safetensors.torch import save_file

    (staging := staging_of(folder) / inside).mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", _VERSION: str(FORMAT), _FINGERPRINT: json.dumps(saved.fingerprint)}
    save_file(saved.weights, str(staging / WEIGHTS), metadata)
    folders.flush(staging / WEIGHTS)
    saved.config.save_pretrained(str(staging), auto_mapping_dict=auto_mapping)
    folders.flush(staging / CONFIG)


def commit(folder: Path) -> None:
    staging = staging_of(folder)
    targets = {file: folder / file.relative_to(staging) for file in sorted(staging.rglob(WEIGHTS))}
    for target in targets.values():
        target.parent.mkdir(parents=True, exist_ok=True)
        if file_in(target.parent, CONFIG).is_relative_to(staging_of(target.parent.parent)):
            settle(target.parent.parent)  # a killed save of the folder above
        elif target.parent != folder:
            settle(target.parent)
        if target.parent.stat().st_dev != staging.stat().st_dev:
            raise FsdpFixError(
                f"{target.parent} is on another file system. Save each adapter by its adapter_name."
            )
    folders.publish(*next(iter(targets.items())))
    settle(folder)


def file_in(folder: Path, name: str) -> Path:
    for top in folder, folder.parent:
        staged = staging_of(top) / folder.relative_to(top) / name
        if staged.is_file() and _is_committed(staging_of(top)):
            return staged
    return folder / name


def find(path: folders.StrPath, name: str, **hub_options: Any) -> Path:
    """The folder or LoRA file of the adapter `name`. PEFT puts all but "default" in a subfolder."""
    if str(path).endswith(".safetensors") and (file := Path(path).expanduser()).is_file():
        return file.parent if file.name == WEIGHTS else file
    folder = folders.as_path(path)
    on_hub = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)
    if on_hub and not folder.parent.exists():
        from huggingface_hub import snapshot_download

        wanted = [prefix + file for prefix in ("", f"{name}/") for file in (CONFIG, WEIGHTS, LORA)]
        try:
            folder = Path(snapshot_download(str(path), allow_patterns=wanted, **hub_options))
        except Exception as error:
            raise FsdpFixError(
                f"{path} is no folder, and the hub did not give it ({type(error).__name__}). "
                "Check the name."
            ) from error
    folders.require_folder(folder)
    for candidate in (folder / name, folder):
        if file_in(candidate, CONFIG).is_file() or file_in(candidate, LORA).is_file():
            return candidate
    inside = sorted(str(file.parent) for file in folder.glob(f"[!.]*/{CONFIG}"))
    inside += sorted(str(file) for file in folder.glob("*.safetensors") if "lora" in file.name)
    remedy = (
        f"Pass {' or '.join(inside[:3])}." if inside else "Pass a folder that save_adapter wrote."
    )
    raise FsdpFixError(f"{folder} has no {CONFIG}. {remedy}")


def _read_config(folder: Path) -> Any:
    file = file_in(folder, CONFIG)
    try:
        entries = json.loads(file.read_bytes())  # from bytes, it takes a BOM and UTF-16 too
    except ValueError as error:
        raise FsdpFixError(f"{file} is cut off or is not JSON ({error}). Restore it.") from error
    return as_config(file, entries)


def as_config(file: Path, entries: Any) -> Any:
    import peft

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


def read_tensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata."""
    from safetensors import safe_open

    with folders.reading(file), safe_open(str(file), "pt") as source:
        tensors = {key: source.get_tensor(key) for key in source.keys()}  # noqa: SIM118
        return tensors, source.metadata() or {}


def read(folder: Path) -> SavedAdapter:
    config, file = _read_config(folder), file_in(folder, WEIGHTS)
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
    weights, metadata = read_tensors(file)
    with folders.reading(file):
        version = int(metadata.get(_VERSION, 1))
        fingerprint = json.loads(metadata.get(_FINGERPRINT, "null")) if version <= FORMAT else None
    if version > FORMAT:
        raise FsdpFixError(f"A later fsdpfix wrote {file}. Upgrade fsdpfix.")
    return SavedAdapter(config, weights, fingerprint)

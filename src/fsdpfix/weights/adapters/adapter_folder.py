"""PEFT's folder format: `adapter_config.json` beside `adapter_model.safetensors`."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...compat import watching
from ...errors import FsdpFixError
from ..fingerprint import Fingerprint
from ..formats import commit, folders

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LORA = "pytorch_lora_weights.safetensors"  # diffusers' file, which may lie beside them
KIND = "adapter"  # the kind of save, for `commit.saving`
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false", re.IGNORECASE)
# Keys in the weight file's metadata, which PEFT ignores. A file without a version has version 1.
_FINGERPRINT, _VERSION, FORMAT = "fsdpfix_base_sample", "fsdpfix_format", 1
# Entries of a config that an older peft may drop without computing anything else.
_OPTIONAL = ("peft_version", "auto_mapping", "revision", "megatron_core", "qalora_group_size")


@dataclass(frozen=True)
class SavedAdapter:
    config: Any
    weights: dict[str, Tensor]
    fingerprint: Fingerprint | None  # of the base that it was trained on


def write(folder: Path, saved: SavedAdapter, auto_mapping: Any) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", _VERSION: str(FORMAT), _FINGERPRINT: json.dumps(saved.fingerprint)}
    save_file(saved.weights, str(folder / WEIGHTS), metadata)
    saved.config.save_pretrained(str(folder), auto_mapping_dict=auto_mapping)


def file_in(folder: Path, name: str) -> Path:
    """The path of the file `name`. After a killed save, it may still be in the hidden folder."""
    staged = commit.unmoved(folder, KIND, Path(name))
    return staged or commit.unmoved(folder.parent, KIND, Path(folder.name, name)) or folder / name


def is_also_on_top(folder: Path, name: str) -> bool:
    """Whether the LoRA file in `folder` is that of the adapter `name`, and not of "default"."""

    def checksums(file: Path) -> set[int]:
        with suppress(FsdpFixError):
            return set(watching.checksums([*read_tensors(file)[0].values()]))
        return set()

    if not (named := checksums(folder / name / LORA)) or named != checksums(folder / LORA):
        return False
    default = checksums(folder / WEIGHTS)
    return not (default and default <= named)


def find(path: folders.StrPath, name: str, **hub_options: Any) -> Path:
    """The folder or LoRA file of the adapter `name`. PEFT puts all but "default" in a subfolder."""
    if str(path).endswith(".safetensors") and (file := Path(path).expanduser()).is_file():
        return file.parent if file.name == WEIGHTS else file
    folders.require_no_file(folder := folders.as_path(path))
    on_hub = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)
    if on_hub and not folder.parent.exists():
        from huggingface_hub import snapshot_download

        wanted = [prefix + file for prefix in ("", f"{name}/") for file in (CONFIG, WEIGHTS, LORA)]
        try:
            folder = Path(snapshot_download(str(path), allow_patterns=wanted, **hub_options))
        except Exception as error:
            raise FsdpFixError(
                f"{path} is no folder, and the hub did not give it ({type(error).__name__}: "
                f"{error}). Check the name, the revision and the token."
            ) from error
    folders.require_folder(folder)
    for candidate in (folder / name, folder):
        if file_in(candidate, CONFIG).is_file() or file_in(candidate, LORA).is_file():
            return candidate
    candidates = sorted(str(file.parent) for file in folder.glob(f"[!.]*/{CONFIG}"))
    candidates += sorted(str(file) for file in folder.glob("*.safetensors") if "lora" in file.name)
    remedy = (
        f"Pass {' or '.join(candidates[:3])}."
        if candidates
        else "Pass a folder that save_adapter wrote."
    )
    raise FsdpFixError(f"{folder} has no {CONFIG}. {remedy}")


def _read_config(folder: Path) -> Any:
    file = file_in(folder, CONFIG)
    try:
        entries = json.loads(file.read_bytes())  # from bytes, it takes a BOM and UTF-16 too
    except ValueError as error:
        raise FsdpFixError(f"{file} is cut off or is not JSON ({error}). Restore it.") from error
    return as_config(file, entries)


def config_class(file: Path, entries: Any) -> Any:
    """PEFT's config class for the `entries` of `file`. Refuse an entry that PEFT would misread."""
    import peft

    kind = entries.get("peft_type") if isinstance(entries, dict) else None
    if not isinstance(kind, str) or kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        is_lower = str(kind).upper() in peft.PEFT_TYPE_TO_CONFIG_MAPPING
        raise FsdpFixError(
            f"{file} has peft_type={kind!r}, which peft {peft.__version__} does not know. "
            + (
                f"Write it as {str(kind).upper()!r}."
                if is_lower
                else "Correct it, or upgrade peft."
            )
        )
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    for key in entries.keys() & cls.__dataclass_fields__.keys():
        field, value = cls.__dataclass_fields__[key], entries[key]
        takes_numbers = re.search(r"\b(int|float|bool|dict)\b", str(field.type))
        takes_no_text = isinstance(field.default, int | float) and "init" not in key
        if (takes_numbers and _has_quoted_number(value)) or (
            takes_no_text and isinstance(value, str)
        ):
            raise FsdpFixError(f"{file} has {key}={entries[key]!r}. Write it without quotes.")
    return cls


def _has_quoted_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_quoted_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_NUMBER.fullmatch(value.strip()))


def as_config(file: Path, entries: Any) -> Any:
    """The PEFT config with the `entries` of `file`. Refuse one that this PEFT would drop."""
    import peft

    cls = config_class(file, entries)
    fields = cls.__dataclass_fields__
    entries.pop("runtime_config", None)
    # PEFT drops what it does not know, and then computes something else with the weights.
    for key, value in entries.items():
        if key not in fields and value and key not in _OPTIONAL:
            raise FsdpFixError(
                f"{file} sets {key}={value!r}, which peft {peft.__version__} does not know. "
                "Upgrade peft, or remove the entry if it does not matter."
            )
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

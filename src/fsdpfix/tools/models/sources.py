"""From a hub name or a folder to a transformers or diffusers config. No weights are read."""

import difflib
import importlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import FsdpFixError
from ...weights.formats import diffusers_folder
from ..files import entries, read_json
from . import diffusion, schemes

MOST_LAYERS = 2048  # Llama 3.1 405B has 126
_INDEX = diffusers_folder.PIPELINE
_LIMITS = (
    (re.compile(r"(^|_)(layers?|blocks|depths?)$"), MOST_LAYERS),
    (re.compile(r"(^|_)experts$"), 2**16),
    (re.compile(r"^num_labels$"), 10**6),
)
# These may name a kernel on the hub, which is remote code.
_KERNEL_CHOICE = re.compile(r"_?(attn|experts)_implementation(_internal)?")


def require(package: str, install: str = "transformers peft") -> Any:
    """Import `package`, or raise an error that says what to `install`."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise FsdpFixError(
            f"This command needs {package} ({error}). Run: pip install {install}"
        ) from error


def locate(source: str, filename: str) -> Path:
    """`filename` in a folder or a hub repository. `source` may also be the file itself."""
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        if path.is_dir() and not (path / filename).exists():
            raise FsdpFixError(f"The folder {source} has no {filename}.")
        return path / filename if path.is_dir() else path
    if not (name := re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)((?:/\w[\w.-]*)*)/?", source)):
        raise FsdpFixError(f"{source!r} is neither a folder nor a name such as 'owner/model'.")
    hub = require("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name[1], f"{name[2]}/{filename}".lstrip("/")))
    except Exception as error:  # the exception types differ between its versions
        raise FsdpFixError(
            f"{source} is not a folder, and the hub gave no {filename} for it "
            f"({type(error).__name__}). Check the name, the connection and, for a gated model, "
            "your login."
        ) from error


def _find_config(source: str, subfolder: str | None) -> tuple[Path, dict[str, Any]]:
    """The path and contents of a model's config.json. For a pipeline, those of its denoiser."""
    given = Path(os.path.expanduser(source))
    folder = str(given.parent) if os.path.isfile(given) else source
    if subfolder:
        path = locate(folder, f"{subfolder.strip('/')}/config.json")
        return path, read_json(path)
    try:
        path = locate(source, "config.json")
    except FsdpFixError as error:
        try:
            path = locate(source, _INDEX)
        except FsdpFixError:
            raise error from error.__cause__
    raw = read_json(path)
    if path.name != _INDEX and not raw.keys() & {"_class_name", "model_type", "auto_map"}:
        with suppress(FsdpFixError):  # some pipelines have a config.json that describes no model
            path = locate(source, _INDEX)
            raw = read_json(path)
    if path.name == _INDEX or re.search("Pipeline", str(raw.get("_class_name"))):
        return _find_config(folder, diffusers_folder.denoiser(raw))
    return path, raw


def load_config(source: str, subfolder: str | None, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model's config without its quantisation config, and that as it was saved, or None."""
    path, raw = _find_config(source, subfolder)
    quantization = schemes.take_out(raw)  # transformers fails obscurely on some of them
    _check_limits(raw, source)
    if not trust_remote_code:
        os.environ["USE_HUB_KERNELS"] = "0"
    if diffusers_folder.is_config(raw):
        return diffusion.read_config(raw, source), quantization
    hf = require("transformers")
    hf.logging.set_verbosity_error()
    remote = _needs_remote_code(raw, source, trust_remote_code)
    for _, value in entries(raw):
        for key in list(filter(_KERNEL_CHOICE.fullmatch, value)) if isinstance(value, dict) else ():
            del value[key]
    try:
        if remote:
            is_local = os.path.exists(os.path.expanduser(source))
            location, inside = (str(path.parent), "") if is_local else (source, subfolder or "")
            config = hf.AutoConfig.from_pretrained(
                location, subfolder=inside, trust_remote_code=True
            )
            for inner in all_configs(config):
                vars(inner).pop(schemes.KEY, None)
            return config, quantization
        with tempfile.TemporaryDirectory() as folder:  # transformers reads only strict JSON
            Path(folder, "config.json").write_text(json.dumps(raw))
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise FsdpFixError(f"transformers rejects the config of {source}: {error}") from error
    config.name_or_path = ""
    return config, quantization


def all_configs(config: Any) -> Iterator[Any]:
    """`config` and the configs inside it."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from all_configs(value)


def _check_limits(raw: dict[str, Any], source: str) -> None:
    """Refuse counts that are negative, or so large that building the model would not end."""
    for key, value in entries({k: v for k, v in raw.items() if k not in ("id2label", "label2id")}):
        if not isinstance(value, int | float):
            continue
        for pattern, limit in _LIMITS:
            if value > limit and pattern.search(key) and not re.search("size|dim", key):
                raise FsdpFixError(f"{source} has {key} = {value:,}, over the limit of {limit:,}.")
        if value < 0 and re.fullmatch(r"n(um)?_(\w+_)?layers?", key) and value != -1:
            raise FsdpFixError(f"{source} has {key} = {value}, which is not a count.")
        if value < 1 and key in ("num_hidden_layers", "n_layer") and raw.get(key) is value:
            raise FsdpFixError(f"{source} has {key} = {value}. A model needs at least one layer.")


def _needs_remote_code(raw: dict[str, Any], source: str, trusted: bool) -> bool:
    known = list(require("transformers").CONFIG_MAPPING.keys())
    kind = raw.get("model_type")
    if raw.get("auto_map") and trusted:
        return True
    if raw.get("auto_map") and kind not in known:
        raise FsdpFixError(
            f"{source} is defined by Python code of its own. Read that code, and pass "
            "--trust-remote-code to run it."
        )
    if kind is None:
        raise FsdpFixError(
            f"The config of {source} has no model_type and no _class_name. Is it a transformers "
            "or diffusers model?"
        )
    if kind not in known:
        near = difflib.get_close_matches(str(kind), known, n=1)
        raise FsdpFixError(
            f"{source} has the model_type {kind!r}, which this transformers does not know. "
            + (f"Upgrade it, or did you mean {near[0]!r}?" if near else "Upgrade it.")
        )
    return False

"""`from_pretrained` for a diffusers model: finding it, and keeping its casts out of memory."""

import importlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...compat.fsdp2 import setting
from ...errors import FsdpFixError
from ..formats import diffusers_folder, folders
from ..formats.tensor_files import DIFFUSERS

_HUB = ("cache_dir", "token", "local_files_only", "revision")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SET = "set_module_tensor_to_device"


@dataclass(frozen=True)
class Source:
    """Where a model's files are, on disk or on the hub."""

    name: str  # a folder or a hub name
    subfolder: str
    hub: Mapping[str, Any]
    # Errors from downloads. Offline, asking for a file that never existed fails too, so they are
    # raised only if a file turns out to be needed.
    failures: list[Exception] = field(default_factory=list)

    def file(self, name: str) -> Path | None:
        if Path(self.name).is_dir():
            return file if (file := Path(self.name, self.subfolder, name)).is_file() else None
        from huggingface_hub import hf_hub_download, utils

        try:
            return Path(hf_hub_download(self.name, name, subfolder=self.subfolder, **self.hub))
        except Exception as error:
            is_absent = isinstance(error, utils.EntryNotFoundError)
            if not is_absent or isinstance(error, utils.LocalEntryNotFoundError):
                self.failures.append(error)
        return None

    def require_no_failure(self) -> None:
        """Raise the last download error, if any. Call this when a file that is needed is absent."""
        for error in self.failures[-1:]:
            raise FsdpFixError(
                f"The hub did not give {self.name} ({type(error).__name__}: {error}). Check the "
                "name, the revision, the token and the connection."
            ) from error

    def entries(self, name: str) -> dict[str, Any]:
        """The contents of the JSON file `name`, or nothing if it is absent."""
        if (file := self.file(name)) is None:
            return {}
        with folders.reading(file):
            return dict(json.loads(file.read_bytes()))


def find(name: str, given: Mapping[str, Any]) -> Source | None:
    """Where the diffusers model is, if `name` is one, or a pipeline with one denoiser."""
    inside = [given.get("subfolder") or ""]
    if not Path(name).is_dir() and name.count("/") > 1:  # such as org/name/transformer
        owner, repository, rest = name.split("/", 2)
        name, inside = f"{owner}/{repository}", [rest, *inside]
    hub = {key: given[key] for key in _HUB if key in given}
    source = Source(name, "/".join(filter(None, inside)), hub)
    config = source.entries("config.json")
    if config and not diffusers_folder.is_config(config):
        return None
    if index := source.entries(diffusers_folder.PIPELINE):
        subfolder = Path(source.subfolder, diffusers_folder.denoiser(index)).as_posix()
        if (inner := replace(source, subfolder=subfolder)).entries("config.json"):
            return inner
    if not config and "config" not in given:
        source.require_no_failure()
    return source if config else None  # the oldest pipelines keep their only model at the top


def model_class(source: Source, given: Any) -> Any:
    if given is None or isinstance(given, str):
        named = {diffusers_folder.CLASS: given} if given else source.entries("config.json")
        return diffusers_folder.model_class(named)
    return given


def options(source: Source, given: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the keywords `given` for transformers' loader into those for diffusers'."""
    keywords = dict(given, subfolder=source.subfolder or None)
    dtype = keywords.pop("dtype", None) or keywords.pop("torch_dtype")
    stored = _stored_dtype(source, keywords.get("variant"))
    # diffusers would take any string for float32.
    wanted = stored if dtype == "auto" else getattr(torch, str(dtype).removeprefix("torch."), None)
    if not isinstance(wanted, torch.dtype):
        raise FsdpFixError(f"dtype is {dtype!r}. Give one such as torch.bfloat16.")
    return keywords | {"torch_dtype": wanted}


def _stored_dtype(source: Source, variant: str | None) -> torch.dtype:
    """The dtype of most stored weights. The config does not say, and diffusers assumes float32."""
    from safetensors import safe_open

    suffix = f".{variant}" if variant else ""
    index = source.entries(f"{DIFFUSERS}.safetensors.index{suffix}.json")
    index = index or source.entries(f"{DIFFUSERS}{suffix}.safetensors.index.json")
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for name in set(index.get("weight_map", {}).values()) or [f"{DIFFUSERS}{suffix}.safetensors"]:
        if (file := source.file(name)) is None:
            source.require_no_failure()
            raise FsdpFixError(
                f"{Path(source.name, source.subfolder)} has no {name}. Restore it, or give the "
                'variant, such as variant="fp16". A pickle (.bin) can run code and is not read: if '
                "you trust one, load it with diffusers and call apply_fsdp2."
            )
        with folders.reading(file), safe_open(str(file), "pt") as weights:
            for weight in map(weights.get_slice, weights.keys()):
                if weight.get_dtype() in _DTYPES:
                    sizes[_DTYPES[weight.get_dtype()]] += math.prod(weight.get_shape())
    return sizes.most_common(1)[0][0]


@contextmanager
def calling_on_each_parameter(on_arrival: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Inside, call `on_arrival` with each parameter that diffusers loads.

    diffusers sets parameters through accelerate, which runs none of torch's registration hooks.
    """
    loader = importlib.import_module("diffusers.models.model_loading_utils")
    original = getattr(loader, _SET)

    def set_tensor(model: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        original(model, name, *args, **kwargs)
        owner, _, key = name.rpartition(".")
        on_arrival(getattr(model.get_submodule(owner), key))

    with setting(loader, **{_SET: set_tensor}):
        yield

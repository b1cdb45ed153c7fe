"""Checks on a transformers or diffusers model's folder, before loading from it or saving to it."""

from pathlib import Path

from ...errors import FsdpFixError
from .. import fingerprint
from ..adapters import adapter_folder
from ..shards import base
from ..shards.view import View
from . import folders
from .tensor_files import INDEX, MERGED, SINGLE, indexed


def _weight_files(folder: Path) -> list[str]:
    """The weight files that transformers would read. It prefers a single file to an index."""
    if (folder / SINGLE).exists():
        return [SINGLE]
    return sorted(indexed(folder / INDEX)) if (folder / INDEX).exists() else []


def require_loadable(folder: Path) -> None:
    """Refuse an adapter, pickled weights, or a damaged file, which transformers would not name."""
    from safetensors import safe_open

    folders.require_folder(folder)
    if (folder / adapter_folder.CONFIG).exists():
        raise FsdpFixError(
            f"{folder} holds an adapter, which transformers would load by itself. Pass the base "
            "model as source, and the adapter's own folder as adapter=."
        )
    files = _weight_files(folder)
    if not any(folder.glob("*.safetensors")) or any(not f.endswith(".safetensors") for f in files):
        raise FsdpFixError(
            f"{folder} has no safetensors weights, and a pickle (.bin) can run code. If you trust "
            "one, load it with transformers and save it again."
        )
    for file in files:
        with folders.reading(folder / file), safe_open(str(folder / file), "pt"):
            pass


def require_no_other_model(folder: Path, adapted: fingerprint.Sums) -> None:
    """Refuse to save an adapter beside a model other than its base: transformers combines them."""
    files = _weight_files(folder) if (folder / "config.json").exists() else []
    same, merged = _compare([folder / file for file in files], adapted)
    # There are no sums for a quantised base, or for one that the adapter's initialisation changed.
    # Then only the mark that save_merged leaves can tell.
    if not all(same) or (merged and not same):
        raise FsdpFixError(
            f"{folder} holds a model that is not this adapter's base, such as a merged one, and "
            "transformers would apply the adapter on top of it. Choose another folder."
        )


def require_fit_for_merged(folder: Path, view: View, adapted: fingerprint.Sums) -> None:
    """Refuse to save a merged model beside an adapter, or over the files of its own base."""
    if (folder / adapter_folder.CONFIG).exists():
        raise FsdpFixError(
            f"The folder holds an {adapter_folder.CONFIG}, so transformers would apply that "
            "adapter again on top of the merged weights. Choose another folder."
        )
    files = sorted(folder.glob("*.safetensors"))
    for layer in base.layers_of(view):
        if not base.is_library_model(layer.module):
            continue
        source, real = getattr(layer.module.config, "_name_or_path", None), folder.resolve()
        if not source or not (files or (folder / "config.json").exists()):
            continue
        # The name does not say which subfolder, or which snapshot in the hub's cache, was loaded.
        is_inside = real.is_relative_to(Path(source).resolve())
        is_inside |= f"models--{source}".replace("/", "--") in real.parts
        same, merged = _compare(files if is_inside else [], adapted)
        if real == Path(source).resolve() or (is_inside and (not merged or (same and all(same)))):
            raise FsdpFixError(
                "The base model was loaded from this folder, and its adapters and checkpoints are "
                "useless without it. Choose another folder."
            )


def _compare(files: list[Path], adapted: fingerprint.Sums) -> tuple[list[bool], bool]:
    """Whether each weight of `adapted` in `files` has its sum, and if `save_merged` wrote them."""
    from safetensors import safe_open

    same, merged = [], False
    for file in files:
        with folders.reading(file), safe_open(str(file), "pt") as source:
            merged |= MERGED in (source.metadata() or {})
            for name in adapted.keys() & set(source.keys()):
                same.append(fingerprint.has_sum(source.get_tensor(name), adapted[name]))
    return same, merged

"""diffusers' folders: a model's `config.json`, and a pipeline's `model_index.json`."""

from collections.abc import Mapping
from typing import Any

from ...errors import FsdpFixError

PIPELINE, CLASS = "model_index.json", "_class_name"
DENOISERS = ("unet", "transformer")  # what pipelines call them, and their LoRA files too


def is_config(entries: Mapping[str, Any]) -> bool:
    """Whether these entries of a `config.json` are diffusers', and not transformers'."""
    return CLASS in entries and ("_diffusers_version" in entries or "model_type" not in entries)


def model_class(entries: Mapping[str, Any]) -> Any:
    """The class that a model's config names."""
    try:
        import diffusers
    except ImportError as error:
        raise FsdpFixError(
            f'This is a diffusers model ({error}). Run pip install "fsdpfix[diffusers]".'
        ) from error
    cls = getattr(diffusers, str(entries.get(CLASS)), None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        raise FsdpFixError(
            f"Its config names the class {entries.get(CLASS)!r}, which is no model in diffusers "
            f"{diffusers.__version__}. Give a model's folder, or upgrade diffusers."
        )
    return cls


def denoiser(index: Mapping[str, Any]) -> str:
    """The subfolder of a pipeline's only denoiser."""
    components = [key for key, value in index.items() if isinstance(value, list) and all(value)]
    denoisers = [key for key in components if key.startswith(DENOISERS)]
    if len(denoisers) != 1:
        raise FsdpFixError(
            f"It is a pipeline with {len(denoisers) or 'no'} denoisers. Give the subfolder of one "
            f"model: {', '.join(denoisers or components)}."
        )
    return denoisers[0]

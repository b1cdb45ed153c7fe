"""`save_merged`: a folder that plain transformers loads."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FsdpFixError
from ..planning.sizes import parse_budget
from . import malloc, merging
from .access import base, clone
from .access.clone import UnshardedClone
from .access.view import View
from .formats import adapter_folder, folders
from .formats.tensor_files import Files


def save_merged(
    model: nn.Module, path: folders.StrPath, *, max_shard_size: int | str | None = None
) -> None:
    """Write the base model with the active adapters merged in. Every rank must call this.

    Rank 0 writes, one block at a time. `model` is not changed.

    Args:
        model: any module, sharded or wrapped in any way. A transformers model gets its config too.
        path: a folder. A previous save there is replaced, and other files are left alone.
        max_shard_size: bytes a file, or a size such as "5GB". By default, as in transformers.
    """
    view, action = View(model), f"save the merged model to {path}"
    ranks = view.ranks()
    with ranks.raise_on_all_ranks(action):
        folder = folders.as_path(path)
        outline = None if view.sharded else merging.make_outline(view)
    outline = outline or merging.make_outline(view)
    stage = folders.stage_of(folder, "model")
    with folders.discarding(stage, ranks.is_first):
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                writer = _Writer(view, outline, folder, stage, max_shard_size)
        for block in outline.blocks:
            with ranks.raise_on_all_ranks(action):
                merged = merging.merge_block(view, block) if view.sharded or ranks.is_first else {}
                if ranks.is_first:
                    writer.put(merged)
                del merged
                malloc.trim()
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                writer.publish()


class _Writer:
    def __init__(
        self, view: View, outline: merging.Outline, folder: Path, stage: Path, size: Any
    ) -> None:
        if (folder / adapter_folder.CONFIG).exists():
            raise FsdpFixError(
                f"The folder holds an {adapter_folder.CONFIG}, so transformers would apply that "
                "adapter again on top of the merged weights. Choose another folder."
            )
        self._folder, self._stage = folder, stage
        self._prefix, self._model = _transformers_model(view)
        limit = _limit(size, self._model)
        shapes = self._named(outline.tensors)
        self._dropped: set[str] = set()
        folders.begin(stage)
        if self._model is not None:
            copies = _declared_copies(self._model, shapes)
            uses = Counter(map(id, shapes.values()))
            untied = bool(outline.untied) or any(uses[id(shapes[name])] == 1 for name in copies)
            for name in () if untied else reversed(copies):
                uses[id(shapes[name])] -= 1
                self._dropped |= {name} if uses[id(shapes[name])] else set()
            _save_configs(self._model, shapes, untied, stage)
        self._configs = list(stage.iterdir())
        shapes = {name: value for name, value in shapes.items() if name not in self._dropped}
        self._reverts = True
        try:
            stored = self._as_stored(shapes)
        except Exception:  # a conversion with no inverse; transformers reads its own names too
            self._reverts, stored = False, shapes
        self._files = Files(stage, stored, limit)

    def _named(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name.removeprefix(self._prefix): value for name, value in tensors.items()}

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """transformers 5 renames and fuses weights as it loads. Other tools want them as before."""
        if self._model is None or not self._reverts:
            return tensors
        from transformers import modeling_utils

        revert = getattr(modeling_utils, "revert_weight_conversion", None)
        return revert(self._model, tensors) if revert else tensors

    def put(self, merged: Mapping[str, Tensor]) -> None:
        wanted = {k: v for k, v in self._named(merged).items() if k not in self._dropped}
        for name, tensor in self._as_stored(wanted).items():
            self._files.put(name, tensor)

    def publish(self) -> None:
        for file in self._configs:
            folders.flush(file)
        self._files.publish(self._folder)
        for file in self._configs:
            folders.publish(file, self._folder / file.name)


def _transformers_model(view: View) -> tuple[str, Any]:
    """The prefix and a twin of the one transformers model that there is, if there is just one."""
    found = [layer for layer in base.layers(view.root) if base.is_pretrained(layer.module)]
    if not found or not all(layer.prefix.startswith(found[0].prefix) for layer in found):
        return "", None
    return found[0].prefix, UnshardedClone(view, found[0].module).module


def _limit(size: Any, model: Any) -> float:
    if size is None:
        known = inspect.signature(model.save_pretrained).parameters if model is not None else {}
        size = known["max_shard_size"].default if "max_shard_size" in known else "5GB"
    try:
        limit = parse_budget(size)
    except FsdpFixError:
        limit = 0
    if not limit:
        raise FsdpFixError(f"max_shard_size is {size!r}. Give bytes, or a size such as '5GB'.")
    return limit


def _declared_copies(model: Any, shapes: Mapping[str, Tensor]) -> list[str]:
    """The names that transformers fills from another weight when it loads."""
    patterns = [
        re.escape(f"{prefix}." if prefix else "") + f"(.*\\.)?{key}"
        for prefix, module in model.named_modules()
        if base.is_pretrained(module) and getattr(module.config, "tie_word_embeddings", False)
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    return [name for name in shapes if any(re.match(pattern, name) for pattern in patterns)]


def _save_configs(model: Any, shapes: Mapping[str, Tensor], untied: bool, stage: Path) -> None:
    config = copy.deepcopy(model.config)
    for key in ("quantization_config", "_pre_quantization_dtype"):
        vars(config).pop(key, None)
    config.architectures = [clone.own_class(model).__name__]
    sizes: Counter[torch.dtype] = Counter()
    for tensor in shapes.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    key = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    setattr(config, key, sizes.most_common(1)[0][0])
    if untied:
        _untie(config)
    config.save_pretrained(str(stage))
    if getattr(model, "_auto_class", None):  # code that came with the checkpoint
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, str(stage), config=config)
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.save_pretrained(str(stage))


def _untie(config: Any) -> None:
    # In T5 and its kin, the same flag also scales the decoder's output.
    scales = hasattr(config, "d_kv") and not hasattr(config, "scale_decoder_outputs")
    if scales and config.is_encoder_decoder and getattr(config, "tie_word_embeddings", False):
        raise FsdpFixError(
            "The adapter unties the embedding from the head, and this model computes something "
            "else with tie_word_embeddings=False. Use save_adapter."
        )
    config.tie_word_embeddings = False
    for value in vars(config).values():
        if hasattr(value, "tie_word_embeddings"):
            value.tie_word_embeddings = False

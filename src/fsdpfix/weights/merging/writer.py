"""Writing a merged model's weights and configs as transformers or diffusers would."""

import copy
import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import FsdpFixError
from ...planning.sizes import parse_budget
from ..formats.tensor_files import DIFFUSERS, TRANSFORMERS, Files
from ..shards import base
from ..shards.clone import UnshardedClone, own_class
from ..shards.view import View


class Writer:
    """Writes the configs to the folder `staging`, and then the tensors that `put` is given.

    The tensors will be like `shapes`, and come in `blocks` of names. `untied` says that the merge
    separates tied weights, and `size` is the user's `max_shard_size`.
    """

    def __init__(
        self,
        view: View,
        shapes: Mapping[str, Tensor],
        blocks: Iterable[list[str]],
        untied: bool,
        staging: Path,
        size: Any,
    ) -> None:
        self._prefix, model = _only_model(view)
        self._dropped: set[str] = set()  # tied weights, which are stored under one name
        self._as_stored: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
        in_blocks = [{name: shapes[name] for name in names} for names in blocks]
        limit, shapes = _bytes_per_file(size, model), self._wanted(shapes)
        self.stem = stem = DIFFUSERS if base.is_diffusers_model(model) else TRANSFORMERS
        if stem == DIFFUSERS:
            _save_diffusers_config(model, staging)
        elif model is not None:
            tied, uses = _declared_tied(model, shapes), Counter(shapes.values())
            untied = untied or any(uses[shapes[name]] == 1 for name in tied)
            _save_configs(model, shapes, untied, staging)
            for name in () if untied else reversed(tied):
                uses[shapes[name]] -= 1
                if uses[shapes[name]]:
                    self._dropped.add(name)
                    del shapes[name]
            # transformers 5 renames and fuses weights as it loads, and other tools expect the
            # original form. If that cannot be restored, transformers also reads the converted one.
            with suppress(Exception):
                from transformers.modeling_utils import revert_weight_conversion

                # Even with nothing to convert, each call may search the entire model.
                if (stored := revert_weight_conversion(model, shapes)) is not shapes:
                    shapes, self._as_stored = stored, partial(revert_weight_conversion, model)
        arrival = [name for block in in_blocks for name in self._as_stored(self._wanted(block))]
        self.files = Files(staging, shapes, limit, stem, arrival)

    def _wanted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The `tensors` that go in the files, under the names that the inner model has for them."""
        named = {name.removeprefix(self._prefix): value for name, value in tensors.items()}
        return {name: value for name, value in named.items() if name not in self._dropped}

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self._as_stored(self._wanted(tensors)).items():
            self.files.put(name, tensor)


def _only_model(view: View) -> tuple[str, Any]:
    """The prefix and a clone of the transformers or diffusers model, if there is exactly one."""
    models = [layer for layer in base.layers_of(view) if base.is_library_model(layer.module)]
    if not models or not all(layer.prefix.startswith(models[0].prefix) for layer in models):
        return "", None
    return models[0].prefix, UnshardedClone(view, models[0].module).module


def _bytes_per_file(size: Any, model: Any) -> float:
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


def _declared_tied(model: Any, shapes: Mapping[str, Tensor]) -> list[str]:
    """The names that transformers fills from another weight when it loads."""
    patterns = [
        re.escape(f"{prefix}." if prefix else "") + f"(.*\\.)?{key}"
        for prefix, module in model.named_modules()
        if base.is_transformers_model(module)
        and getattr(module.config, "tie_word_embeddings", False)
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    return [name for name in shapes if any(re.match(pattern, name) for pattern in patterns)]


def _save_configs(model: Any, shapes: Mapping[str, Tensor], untied: bool, staging: Path) -> None:
    config = copy.deepcopy(model.config)
    _unquantize(config)
    config.architectures = [own_class(model).__name__]
    sizes: Counter[torch.dtype] = Counter()
    for tensor in shapes.values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    key = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    setattr(config, key, sizes.most_common(1)[0][0])
    if untied:
        _untie(config)
    config.save_pretrained(str(staging))
    if getattr(model, "_auto_class", None):  # code that came with the model's files
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, str(staging), config=config)
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.save_pretrained(str(staging))


def _save_diffusers_config(model: Any, staging: Path) -> None:
    entries = json.loads(model.to_json_string())
    entries.pop("quantization_config", None)
    (staging / model.config_name).write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")


def _unquantize(config: Any) -> None:
    for key in ("quantization_config", "_pre_quantization_dtype"):
        vars(config).pop(key, None)
    for value in vars(config).values():
        if hasattr(value, "model_type"):  # such as `text_config`
            _unquantize(value)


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

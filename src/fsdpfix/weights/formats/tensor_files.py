"""A model's safetensors files, filled one tensor at a time.

`safetensors.save_file` wants all of a file's tensors in memory, and by default transformers puts
up to 50 GB in a file. The header needs only shapes, so each file is laid out first instead.
"""

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...errors import FsdpFixError
from . import folders

TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"  # how each begins its files' names
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MERGED = "fsdpfix_merged"  # in the metadata
_SHARD_FILE = r"(fsdpfix-[0-9a-f]{8}-)?%s-\d{5}-of-\d{5}\.safetensors"


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def split(
    shapes: Mapping[str, Tensor], limit: float, stem: str = TRANSFORMERS
) -> dict[str, list[str]]:
    """The names in each file, as transformers would divide them."""
    if sum(map(_size, shapes.values())) <= limit:
        return {f"{stem}.safetensors": list(shapes)}
    try:
        from huggingface_hub import split_state_dict_into_shards_factory

        # Its torch variant goes by storage, but here each name is written out by itself.
        return split_state_dict_into_shards_factory(
            dict(shapes),
            get_storage_size=_size,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=int(limit),
        ).filename_to_tensors
    except (ImportError, TypeError):  # before huggingface_hub 0.24, transformers had the function
        from transformers.modeling_utils import shard_checkpoint

        # It would take meta tensors of one size for tied weights.
        apart = {k: torch.empty(1, dtype=v.dtype).expand(v.shape) for k, v in shapes.items()}
        files, _ = shard_checkpoint(apart, int(limit), f"{stem}.safetensors")
        return {file: [*held] for file, held in files.items()}


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    from safetensors import deserialize
    from safetensors.torch import save

    return dict(deserialize(save({"x": torch.empty(1, dtype=dtype)})))["x"]["dtype"]


class Files:
    """Files in a staging folder, with a place for each of `shapes`."""

    def __init__(
        self, staging: Path, shapes: Mapping[str, Tensor], limit: float, stem: str = TRANSFORMERS
    ) -> None:
        self._staging, self._shapes, self._files = staging, shapes, split(shapes, limit, stem)
        self._stem, self._index = stem, f"{stem}.safetensors.index.json"
        self._places: dict[str, tuple[str, int]] = {}  # of what is yet to be written
        for file, names in self._files.items():
            header: dict[str, object] = {"__metadata__": {"format": "pt", MERGED: "true"}}
            starts, end = {}, 0
            for name in sorted(names, key=lambda name: -shapes[name].element_size()):  # aligned
                tensor = shapes[name]
                starts[name], end = end, end + _size(tensor)
                header[name] = {
                    "dtype": _dtype_name(tensor.dtype),
                    "shape": list(tensor.shape),
                    "data_offsets": [starts[name], end],
                }
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)
            (staging / file).write_bytes(len(text).to_bytes(8, "little") + text)
            self._places |= {name: (file, 8 + len(text) + at) for name, at in starts.items()}

    def put(self, name: str, tensor: Tensor) -> None:
        if name not in self._places or tensor.shape != self._shapes[name].shape:
            raise FsdpFixError(
                f"The merge gave {name} {tuple(tensor.shape)}, for which the base model has no "
                "place. Use save_adapter."
            )
        file, offset = self._places.pop(name)
        data = tensor.to("cpu", self._shapes[name].dtype).contiguous().view(-1)
        with open(self._staging / file, "r+b") as out:
            out.seek(offset)
            out.write(data.view(torch.uint8).numpy().data if data.numel() else b"")

    def publish(self, folder: Path) -> None:
        """Replace the folder's weights. At each step, a loader finds the old or the new."""
        if self._places:
            raise FsdpFixError(f"The merge gave no {next(iter(self._places))}. Use save_adapter.")
        for file in self._files:
            folders.flush(self._staging / file)
        single, index = f"{self._stem}.safetensors", folder / self._index
        try:
            previous = indexed(index)
        except FsdpFixError:  # there is no index, or a damaged one
            previous = set()
        if single in self._files:
            folders.publish(self._staging / single, folder / single)
            index.unlink(missing_ok=True)
            current = set()
        else:
            self._publish_many(folder, previous)
            (folder / single).unlink(missing_ok=True)
            current = indexed(index)
        spare = {file.name for file in folder.glob(f"fsdpfix-*-{self._stem}-*")}
        for file in (previous | spare) - current:
            if re.fullmatch(_SHARD_FILE % self._stem, file):
                (folder / file).unlink(missing_ok=True)

    def _publish_many(self, folder: Path, previous: set[str]) -> None:
        # The previous save has files of the same names, and replacing them one by one would mix
        # the two. So the index first turns to the new files under other names.
        prefix = f"fsdpfix-{os.urandom(4).hex()}-"
        if not previous.isdisjoint(self._files):
            try:
                for file in self._files:
                    os.link(self._staging / file, folder / (prefix + file))
            except OSError:  # this file system has no hard links, so those names have to stay
                return self._publish_as(folder, prefix)
            self._publish_index(folder, prefix)
        self._publish_as(folder, "")

    def _publish_as(self, folder: Path, prefix: str) -> None:
        for file in self._files:
            folders.publish(self._staging / file, folder / (prefix + file))
        self._publish_index(folder, prefix)

    def _publish_index(self, folder: Path, prefix: str) -> None:
        index = {
            "metadata": {"total_size": sum(map(_size, self._shapes.values()))},
            "weight_map": {n: prefix + file for file, names in self._files.items() for n in names},
        }
        (self._staging / self._index).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        folders.publish(self._staging / self._index, folder / self._index)


def indexed(index: Path) -> set[str]:
    """The files that `index` names."""
    with folders.reading(index):
        return set(json.loads(index.read_bytes())["weight_map"].values())

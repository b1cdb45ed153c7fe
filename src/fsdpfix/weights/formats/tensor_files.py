"""A model's safetensors files, each written once from start to end, as a bucket mount needs.

`safetensors.save_file` wants all of a file's tensors in memory, and by default transformers puts
up to 50 GB in a file. The header needs only shapes, so it is written first instead.
"""

import functools
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...errors import FsdpFixError
from . import folders

TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"  # stems of their files' names
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MERGED = "fsdpfix_merged"  # a key in the metadata of the files that save_merged writes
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

        # The hub's function for torch counts tied tensors once, but here each name is written out.
        return split_state_dict_into_shards_factory(
            dict(shapes),
            get_storage_size=_size,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=int(limit),
        ).filename_to_tensors
    except (ImportError, TypeError):  # before huggingface_hub 0.24, transformers had the function
        from transformers.modeling_utils import shard_checkpoint

        # `shard_checkpoint` would take meta tensors of equal size for tied weights.
        apart = {k: torch.empty(1, dtype=v.dtype).expand(v.shape) for k, v in shapes.items()}
        files, _ = shard_checkpoint(apart, int(limit), f"{stem}.safetensors")
        return {file: [*held] for file, held in files.items()}


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """What a safetensors header calls `dtype`. The library has no public table of that."""
    from safetensors import deserialize
    from safetensors.torch import save

    return dict(deserialize(save({"x": torch.empty(1, dtype=dtype)})))["x"]["dtype"]


class Files:
    """Writes tensors like `shapes` to `folder` as they come, in files of at most `limit` bytes.

    `arrival` is the order in which they are expected. One that comes early waits in memory.
    """

    def __init__(
        self,
        folder: Path,
        shapes: Mapping[str, Tensor],
        limit: float,
        stem: str = TRANSFORMERS,
        arrival: Iterable[str] = (),
    ) -> None:
        self._folder, self._shapes, self._stem = folder, shapes, stem
        turn = {name: at for at, name in enumerate(dict.fromkeys([*arrival, *shapes]))}

        def place(name: str) -> tuple[int, int]:
            """Readers need each tensor aligned, so those of odd sizes come last, widest first."""
            is_odd = _size(shapes[name]) % 8 != 0
            return is_odd * (32 - shapes[name].element_size()), turn[name]

        files = split(shapes, limit, stem).items()
        # For each file, the names that are still to be written, in order.
        self._due = {file: deque(sorted(names, key=place)) for file, names in files}
        self._file_of = {name: file for file, names in files for name in names}
        self._missing = set(shapes)
        self._early: dict[str, Tensor] = {}  # those that came before their turn
        self._open: dict[str, BinaryIO] = {}

    def _header(self, names: Iterable[str]) -> bytes:
        header: dict[str, object] = {"__metadata__": {"format": "pt", MERGED: "true"}}
        end = 0
        for name in names:
            tensor = self._shapes[name]
            header[name] = {
                "dtype": _dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "data_offsets": [end, end := end + _size(tensor)],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def put(self, name: str, tensor: Tensor) -> None:
        if name not in self._missing or tensor.shape != self._shapes[name].shape:
            raise FsdpFixError(
                f"The merge gave {name} {tuple(tensor.shape)}, for which the base model has no "
                "place. Use save_adapter."
            )
        self._missing.remove(name)
        self._early[name] = tensor.to("cpu", self._shapes[name].dtype).contiguous().view(-1)
        due = self._due[file := self._file_of[name]]
        if file not in self._open:
            self._open[file] = open(self._folder / file, "wb")  # noqa: SIM115
            self._open[file].write(self._header(due))
        while due and due[0] in self._early:
            data = self._early.pop(due.popleft())
            self._open[file].write(data.view(torch.uint8).numpy().data if data.numel() else b"")
        if not due:
            self._open.pop(file).close()
        elif name in self._early:  # it must wait, and may be a view of a much larger buffer
            self._early[name] = self._early[name].clone()

    def finish(self) -> None:
        """Check that every tensor came, and write the index if there are several files."""
        if self._missing:
            raise FsdpFixError(f"The merge gave no {min(self._missing)}. Use save_adapter.")
        if f"{self._stem}.safetensors" not in self._due:
            size = sum(map(_size, self._shapes.values()))
            index = {"metadata": {"total_size": size}, "weight_map": self._file_of}
            text = json.dumps(index, indent=2, sort_keys=True)
            (self._folder / f"{self._stem}.safetensors.index.json").write_text(text + "\n")

    def close(self) -> None:
        """Close the files that a failure has left open."""
        for file in self._open.values():
            with suppress(OSError):
                file.close()


def of_model(folder: Path, stem: str) -> list[Path]:
    """The files that hold the weights of the model in `folder`, and their index."""
    index = folder / f"{stem}.safetensors.index.json"
    try:
        shards = [name for name in indexed(index) if re.fullmatch(_SHARD_FILE % stem, name)]
    except FsdpFixError:  # there is no index, or a damaged one
        shards = []
    return [index, *(folder / name for name in (f"{stem}.safetensors", *shards))]


def indexed(index: Path) -> set[str]:
    """The files that `index` names."""
    with folders.reading(index):
        return set(json.loads(index.read_bytes())["weight_map"].values())

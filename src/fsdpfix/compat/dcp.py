"""`torch.distributed.checkpoint`, the same on every torch from 2.0."""

import importlib
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import FsdpFixError


def _api() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")


def save(state: dict[str, Tensor], folder: Path, group: Any) -> None:
    """Write what the ranks of `group` hold between them. With None, this process is alone."""
    api = _api()
    call = getattr(api, "save", None) or api.save_state_dict
    _run(call, state, storage_writer=api.FileSystemWriter(folder), process_group=group)


def load(state: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors of `state`, or this rank's shards of them. No collective."""
    api = _api()
    call = getattr(api, "load", None) or api.load_state_dict
    _run(call, state, storage_reader=api.FileSystemReader(folder), process_group=None)


def _run(call: Any, state: dict[str, Tensor], **options: Any) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(single process|TypedStorage)")
            call(state, no_dist=options["process_group"] is None, **options)
    except _api().CheckpointException as error:  # which is no `Exception`
        cause = error.failures[min(error.failures)][0]
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise FsdpFixError(f"{type(cause).__name__}: {cause}") from error


def contents(folder: Path) -> tuple[dict[str, tuple[Any, Any]], dict[str, int]]:
    """The (shape, dtype) of each tensor in a checkpoint, and the size that each file must have."""
    metadata = _api().FileSystemReader(folder).read_metadata()
    sizes: dict[str, int] = {}
    for place in metadata.storage_data.values():
        end = place.offset + place.length
        sizes[place.relative_path] = max(end, sizes.get(place.relative_path, 0))
    entries = metadata.state_dict_metadata.items()
    return {k: (v.size, v.properties.dtype) for k, v in entries if hasattr(v, "size")}, sizes

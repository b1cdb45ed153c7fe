"""`torch.distributed.checkpoint` (DCP), with one interface for every torch from 2.0."""

import functools
import importlib
import inspect
import io
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import FsdpFixError
from . import unpickling


def _api() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")


def save(state: dict[str, Any], folder: Path, group: Any) -> None:
    """Write the tensors and shards that the ranks of `group` hold. If `group` is None, this process
    writes alone."""
    api = _api()
    call = _choose(api, "save")

    class Planner(api.DefaultSavePlanner):  # type: ignore[name-defined]
        def create_local_plan(self) -> Any:
            self.is_coordinator = True  # torch 2.0 saves only the coordinator's plain tensors
            return super().create_local_plan()

    writer = api.FileSystemWriter(folder)
    if hasattr(writer, "fs"):  # it renames its index file, and some bucket mounts cannot rename
        writer.fs.rename = functools.partial(shutil.move, copy_function=shutil.copyfile)
    _run(call, state, storage_writer=writer, planner=Planner(), process_group=group)


def load(state: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors of `state`, or this rank's shards of them. No collective."""
    api = _api()

    class Reader(api.FileSystemReader):  # type: ignore[name-defined]
        """Reads through `unpickling`. torch's reader would run any code that the files name."""

        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return _metadata(folder)

        def read_data(self, plan: Any, planner: Any) -> Any:
            for item in plan.items:
                _read_item(folder, self.storage_data[item.storage_index], item, planner)
            (done := torch.futures.Future[None]()).set_result(None)
            return done

    _run(_choose(api, "load"), state, storage_reader=Reader(folder), process_group=None)


def _metadata(folder: Path) -> Any:
    with open(folder / ".metadata", "rb") as file:
        return unpickling.Unpickler(file).load()


def _read_item(folder: Path, place: Any, item: Any, planner: Any) -> None:
    with open(folder / place.relative_path, "rb") as file:
        file.seek(place.offset)
        value = unpickling.load(raw := file.read(place.length))
    if item.type.name == "BYTE_IO":
        planner.load_bytes(item, io.BytesIO(raw))  # unpickles it again, but it has proved safe
        return
    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        value = value.narrow(dim, start, length)
    planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(value))


def _choose(api: Any, name: str) -> Any:
    """DCP's function to `save` or `load`. From torch 2.2 to 2.6, only the older `save_state_dict`
    and `load_state_dict` work without a process group."""
    new = getattr(api, name, None)
    usable = new and {"no_dist", "checkpoint_id"} <= inspect.signature(new).parameters.keys()
    return new if usable else getattr(api, f"{name}_state_dict")


def _run(call: Any, state: dict[str, Tensor], **options: Any) -> None:
    """Call DCP without its warnings, and turn the lowest rank's failure into an `FsdpFixError`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*(single process|TypedStorage|_state_dict` is deprecated)"
            )
            call(state, no_dist=options["process_group"] is None, **options)
    except _api().CheckpointException as error:  # it derives from `BaseException`
        cause = error.failures[min(error.failures)][0]
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        kind = "" if isinstance(cause, FsdpFixError) else f"{type(cause).__name__}: "
        raise FsdpFixError(f"{kind}{cause}") from error


def paths(folder: Path) -> dict[str, tuple[str | int, ...]]:
    """For each key in the checkpoint, its path in the nested dicts and lists that were saved."""
    metadata = _metadata(folder)
    nested = metadata.planner_data or {}
    return {key: nested.get(key, (key,)) for key in metadata.state_dict_metadata}


def put(tree: dict[str, Any], path: tuple[str | int, ...], value: Any) -> None:
    """Set the entry at `path`, making the dicts and lists on the way."""
    importlib.import_module("torch.distributed.checkpoint._traverse").set_element(tree, path, value)


def contents(folder: Path) -> tuple[dict[str, tuple[Any, Any]], dict[str, int]]:
    """The (shape, dtype) of each tensor in a checkpoint, and the size that each file must have."""
    metadata = _metadata(folder)
    sizes: dict[str, int] = {}
    for place in metadata.storage_data.values():
        end = place.offset + place.length
        sizes[place.relative_path] = max(end, sizes.get(place.relative_path, 0))
    entries = metadata.state_dict_metadata.items()
    return {k: (v.size, v.properties.dtype) for k, v in entries if hasattr(v, "size")}, sizes

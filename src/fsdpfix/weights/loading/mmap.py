"""Keeping a model that is being loaded out of each rank's own memory.

transformers maps the weights that it can use as they are, and the ranks of a machine share those
pages. But what it casts or fuses, every rank would hold in full. So each such tensor is moved to a
scratch file as it arrives, once for each machine, and mapped from there.
"""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import modules, watching
from ...errors import warn
from .. import malloc

_MIN_BYTES = 2**16  # a smaller tensor is not worth a file


@contextmanager
def mapped_parameters(load_id: str) -> Iterator[Callable[[nn.Parameter], None]]:
    """Inside, a parameter that replaces one on meta is mapped from a file.

    Yields a function that does the same to a parameter that was set without torch's hooks.
    Ranks that pass the same `load_id` share the files, and must leave at the same time.
    """
    # On a shared disk, a mapping fails once another machine has removed its file.
    folder = Path(tempfile.gettempdir(), f"fsdpfix-{load_id}-{socket.gethostname()}")
    failures: list[OSError] = []

    def on_parameter(module: nn.Module, name: str, param: Any) -> None:
        if getattr(modules.own_parameters(module).get(name), "is_meta", False):
            move(param)

    def move(param: Any) -> None:
        if not failures and _is_private(param):
            try:
                param.data = _through_file(param.data, folder)
            except OSError as error:
                failures.append(error)
            malloc.trim()

    hook = nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    try:
        yield move
    finally:
        hook.remove()
        shutil.rmtree(folder, ignore_errors=True)  # the mappings outlive the names
    if failures:
        warn(
            f"Cannot write to {folder.parent} ({failures[0]}), so this rank held the converted "
            "weights in memory. Set TMPDIR to a disk with room for the model."
        )


def _is_private(param: Any) -> bool:
    """Whether it is a large, plain parameter in this process's own CPU memory."""
    if type(param) is not nn.Parameter or param.device.type != "cpu":
        return False
    storage = param.untyped_storage()
    allocated = getattr(storage, "resizable", lambda: True)()  # a mapped one is not
    return allocated and param.numel() * param.element_size() >= _MIN_BYTES


def _through_file(tensor: Tensor, folder: Path) -> Tensor:
    """`tensor`, mapped from a file. Ranks with the same contents share it, by its checksum."""
    import fcntl

    raw = tensor.contiguous().view(-1).view(torch.uint8)
    folder.mkdir(mode=0o700, exist_ok=True)
    file = folder / f"{raw.numel()}-{watching.checksum(raw)}"
    with open(file, "ab") as out:
        fcntl.flock(out, fcntl.LOCK_EX)  # the first rank to come writes, and the others wait
        if os.fstat(out.fileno()).st_size == 0:
            out.write(raw.numpy().data)
            out.flush()
        if os.fstat(out.fileno()).st_size != raw.numel():
            raise OSError("another rank could not finish the file")
    mapped = torch.from_file(str(file), shared=False, size=raw.numel(), dtype=torch.uint8)
    # A checksum can collide.
    return mapped.view(tensor.dtype).view(tensor.shape) if mapped.equal(raw) else tensor

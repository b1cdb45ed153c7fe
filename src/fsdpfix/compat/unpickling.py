"""Unpickling a checkpoint's files without running code that they choose.

Only the classes and functions listed here are allowed, with those that the user has declared safe
to fsdpfix or to torch. `torch.load(weights_only=True)` cannot serve: it knows only some of the
pickle protocol, and what a user can add to it differs between versions.
"""

import io
import pickle
import re
import zipfile
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import FsdpFixError

# What a pickle may name: a regular expression for the module, and one for the names in it.
_ALLOWED = {
    r"builtins|__builtin__": "set|frozenset|bytes|bytearray|complex|range|xrange|slice|int|long"
    "|float|bool|str|unicode|list|tuple|dict",
    r"_codecs": "encode",
    r"collections": "OrderedDict|Counter|defaultdict|deque",
    r"argparse|types": "Namespace|SimpleNamespace",
    r"datetime": "date|time|datetime|timedelta|timezone",
    r"pathlib(\._local)?": "(Pure)?PosixPath|Path",
    r"numpy": "ndarray|dtype",
    r"numpy\._?core\.(multiarray|numeric)": "_reconstruct|scalar|_frombuffer",
    r"torch": "Size|Tensor|device",
    r"torch\.nn\.parameter": "Parameter",
    r"torch\._utils": r"_rebuild_\w+",
    r"torch\._tensor": "_rebuild_from_type_v[2-9]",
    r"torch\.storage": "UntypedStorage",
    r"torch\.serialization": "_get_layout",
    # The index of torch.distributed.checkpoint
    r"torch\.distributed\.checkpoint\.metadata": r"\w*Metadata(Index)?|StorageMeta|TensorProperties"
    "|_MEM_FORMAT_ENCODING",
    r"torch\.distributed\.checkpoint\.filesystem": "_StorageInfo",
    r"torch\.distributed\._shard\.sharded_tensor\.metadata": "TensorProperties|MEM_FORMAT_ENCODING",
}
_added: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load_checkpoint` rebuild objects of these classes, or through these functions.

    From torch 2.4, `torch.serialization.add_safe_globals` does the same.
    """
    _added.extend(safe_globals)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for entry in (*_added, *getattr(torch.serialization, "get_safe_globals", list)()):
            allowed, path = entry if isinstance(entry, tuple) else (entry, _path(entry))
            if path == f"{module}.{name}":
                return allowed
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if any(re.fullmatch(m, module) and re.fullmatch(n, name) for m, n in _ALLOWED.items()):
            return super().find_class(module, name)
        through = "torch.serialization" if hasattr(torch.serialization, "get_safe_globals") else ""
        raise FsdpFixError(
            f"It holds a {module}.{name}, and unpickling that could run code. If you trust the "
            f"folder, first call {through or 'fsdpfix'}.add_safe_globals([{name}]) on every rank."
        )


def _path(safe: Any) -> str:
    return f"{safe.__module__}.{safe.__qualname__}"


def load(raw: bytes) -> Any:
    """Load the bytes that `torch.save` wrote, with their tensors on the CPU."""
    # torch would give its legacy format, or a TorchScript archive, to readers that bypass ours.
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if raw[:2] != b"PK" or any("constants.pkl" in name.lower() for name in archive.namelist()):
            raise FsdpFixError("It holds an entry that torch.save did not write. Restore it.")
    reader: Any = SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
    return torch.load(io.BytesIO(raw), "cpu", pickle_module=reader, weights_only=False)

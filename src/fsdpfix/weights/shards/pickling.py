"""Taking the tensors out of any object that pickles, and putting others in their places."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...compat import unpickling


def split(value: Any) -> tuple[bytes, list[Tensor]]:
    """A pickle of `value` without its tensors, and each of them once."""
    found: dict[int, tuple[int, Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if not isinstance(each, Tensor):
                return None
            return found.setdefault(id(each), (len(found), each))[0]

    Pickler(raw := io.BytesIO(), 4).dump(value)
    return raw.getvalue(), [tensor for _, tensor in found.values()]


def join(rest: bytes, tensors: Sequence[Any], *, from_disk: bool = False) -> Any:
    base: Any = unpickling.Unpickler if from_disk else pickle.Unpickler

    class Unpickler(base):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    return Unpickler(io.BytesIO(rest)).load()

"""Taking the tensors out of any object that pickles, and putting others in their places."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...compat import unpickling


def split(value: Any) -> tuple[bytes, list[Tensor]]:
    """A pickle of `value` without its tensors, and a list with each of those tensors once."""
    by_id: dict[int, tuple[int, Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not isinstance(obj, Tensor):
                return None
            return by_id.setdefault(id(obj), (len(by_id), obj))[0]

    Pickler(raw := io.BytesIO(), 4).dump(value)
    return raw.getvalue(), [tensor for _, tensor in by_id.values()]


def join(rest: bytes, tensors: Sequence[Any], *, from_disk: bool = False) -> Any:
    """The inverse of `split`. A pickle `from_disk` may rebuild only classes that are allowed."""
    base: Any = unpickling.Unpickler if from_disk else pickle.Unpickler

    class Unpickler(base):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    return Unpickler(io.BytesIO(rest)).load()

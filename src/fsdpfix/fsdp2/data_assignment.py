"""Making `shard.data = other` take effect.

On a DTensor that statement swaps the metadata and keeps the old values, with no error. EMA swaps
are often written so. Only fsdpfix's own shards behave differently under this setter.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..common.process import Patch
from ..compat import tensors


def _install() -> Callable[[], None]:
    cls = tensors.dtensor_api().DTensor
    if "data" in vars(cls):  # torch's own, or another library's
        return lambda: None
    original: Any = Tensor.data

    def assign(self: Any, value: Any) -> None:
        if tensors.is_our_shard(self) and tensors.is_dtensor(value):
            value = value.detach().redistribute(self.device_mesh, self.placements)
            tensors.replace_local(self, value)
        original.__set__(self, value)

    cls.data = property(original.__get__, assign)
    return lambda: delattr(cls, "data")


SETTER = Patch(_install)

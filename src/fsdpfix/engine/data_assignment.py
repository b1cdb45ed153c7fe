"""Making `shard.data = other` take effect, and a write to `.data` or `detach()` of a shard seen.

On a DTensor that statement swaps the metadata and keeps the old values, with no error. EMA swaps
are often written so. Others write to a state dict's tensors with `foreach` kernels, which on CUDA
only the local tensor's version tells of. Only fsdpfix's own shards behave differently.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..compat import tensors
from . import copies
from .process import Patch, replace


def _install() -> Callable[[], None]:
    cls = tensors.dtensor_api().DTensor
    copies.follow_freezing(undo := ExitStack(), cls)
    if vars(cls).keys() & {"data", "detach"}:  # torch's own, or another library's
        return undo.close
    original: Any = Tensor.data

    def assign(self: Any, value: Any) -> None:
        if tensors.is_our_shard(self) and tensors.is_dtensor(value):
            value = value.detach().redistribute(self.device_mesh, self.placements)
            tensors.replace_local(self, value)
        original.__set__(self, value)

    def sharing_version(make_alias: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def alias(self: Any) -> Any:
            result = make_alias(self)
            if not tensors.is_compiling() and tensors.is_our_shard(self):
                tensors.share_version(result, self)
            return result

        return alias

    replace(undo, cls, "data", property(sharing_version(copies.data_of), assign))
    replace(undo, cls, "detach", sharing_version(Tensor.detach))
    return undo.close


SETTER = Patch(_install)

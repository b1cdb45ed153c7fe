"""Making `shard.data = other` take effect, and a write to `shard.detach()` seen.

On a DTensor that statement swaps the metadata and keeps the old values, with no error. EMA swaps
are often written so. Others write to a state dict's tensors with `foreach` kernels, which on CUDA
only the local tensor's version tells of. Only fsdpfix's own shards behave differently.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..common.process import Patch
from ..compat import tensors


def _install() -> Callable[[], None]:
    cls = tensors.dtensor_api().DTensor
    if vars(cls).keys() & {"data", "detach"}:  # torch's own, or another library's
        return lambda: None
    original: Any = Tensor.data

    def assign(self: Any, value: Any) -> None:
        if tensors.is_our_shard(self) and tensors.is_dtensor(value):
            value = value.detach().redistribute(self.device_mesh, self.placements)
            tensors.replace_local(self, value)
        original.__set__(self, value)

    def detach(self: Any) -> Any:
        result = Tensor.detach(self)
        if not tensors.is_compiling() and tensors.is_our_shard(self):
            tensors.share_version(result, self)
        return result

    def uninstall() -> None:
        del cls.data, cls.detach

    cls.data, cls.detach = property(original.__get__, assign), detach
    return uninstall


SETTER = Patch(_install)

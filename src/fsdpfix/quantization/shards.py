"""Going between a shard and its whole parameter, whatever the quantisation, outside any pass."""

from typing import Any

import torch
from torch import Tensor, nn

from ..compat import subclasses, tensors
from . import bnb, packing

_EARLY = "_fsdpfix_early"


def cut(param: nn.Parameter, mesh: Any, home: torch.device) -> nn.Parameter:
    """This rank's shard of a quantised parameter, on `home`, for `apply_fsdp2` to take over."""
    api, data = tensors.dtensor_api(), packing.payload(param)
    placements = [*[api.Replicate()] * (mesh.ndim - 1), api.Shard(0)]
    empty = torch.empty_like(data, device="meta")
    like = api.DTensor.from_local(empty, mesh, placements, shape=data.shape, stride=empty.stride())
    mine = tensors.local_slice(data, like).to(
        home, copy=True, memory_format=torch.contiguous_format
    )
    shard = nn.Parameter(tensors.with_local(like, mine), param.requires_grad)
    vars(shard).update({key: True for key in vars(param) if key == "_is_hf_initialized"})
    (packing.of(param) or packing.Packing()).attach(shard)
    vars(shard)[_EARLY] = True
    return shard


def is_early(param: Tensor) -> bool:
    """Whether it comes from `cut`."""
    return _EARLY in vars(param)


def whole(shard: Any, device: torch.device) -> nn.Parameter:
    """A new, unsharded parameter, of the class that its layer computes with. It all-gathers."""
    how = packing.of(shard)
    value = tensors.whole(shard, device)
    if how is not None and not how.is_plain:
        return how.restore(value)
    return nn.Parameter(value, shard.requires_grad)


def write(shard: Any, value: Tensor) -> str | None:
    """Copy in this rank's part of a whole parameter, or else return why that cannot be done."""
    if not tensors.is_dtensor(shard):
        pairs = [(shard, value)]
    elif subclasses.is_wrapper(local := tensors.local(shard)):
        mesh = shard.device_mesh
        same = type(value) is type(local) and value.shape == shard.shape
        pairs = [(local, value.chunk(mesh.size(-1))[mesh.get_local_rank(-1)])] if same else []
    else:
        data = packing.payload(value)
        same = data.shape == shard.shape and _kind(shard) == _kind(value)
        pairs = [(local, tensors.local_slice(data, shard))] if same else []
        pairs += zip(bnb.scales(shard), bnb.scales(value), strict=True) if same else ()
    if not pairs:
        return "it no longer has the shape and the quantisation that it was sharded with"
    with torch.no_grad():
        for mine, theirs in pairs:
            for old, new in zip(subclasses.leaves(mine), subclasses.leaves(theirs), strict=True):
                old.copy_(new)
    return None


def _kind(param: Tensor) -> Any:
    """Equal for parameters whose bytes decode alike, once they have the same scales."""
    how = packing.of(param) or packing.Packing()
    if how.layout:
        return how.layout.cls, [(leaf.shape, leaf.dtype) for leaf in how.layout.leaves()]
    return how.attributes.get("quant_type"), [each.shape for each in bnb.scales(param)]

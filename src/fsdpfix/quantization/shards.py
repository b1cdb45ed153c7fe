"""Going between a shard and its whole parameter, whatever the quantisation, outside any pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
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


def full_parameter(shard: Any, device: torch.device) -> nn.Parameter:
    """A new, unsharded parameter, of the class that its layer computes with. It all-gathers."""
    how = packing.of(shard)
    value = tensors.full_tensor(shard, device)
    if how is not None and not how.is_plain:
        return how.restore(value)
    return nn.Parameter(value, shard.requires_grad)


def make_full(
    model: nn.Module, wanted: Callable[[Any], bool], device: torch.device | None = None
) -> None:
    """Replace the `wanted` shards with whole parameters, for good. Ties are kept."""
    wholes: dict[Tensor, nn.Parameter] = {}
    for table, name, param in modules.places(model):
        if wanted(param):
            if param not in wholes:
                wholes[param] = full_parameter(param, device or param.device)
            table[name] = wholes[param]


def convert(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """For `Module.to`. A frozen subclass's shard is moved as bytes, or it would be dequantised."""

    def move(leaf: Tensor) -> Tensor:
        return function(subclasses.flat_bytes(leaf)).view(leaf.dtype).view(leaf.shape)

    local = tensors.local(tensor)
    if local is tensor or tensor.requires_grad or not subclasses.is_wrapper(local):
        return function(tensor)
    return tensors.with_local(tensor, subclasses.mapped(local, move))


def write(shard: Any, value: Tensor) -> str | None:
    """Copy in this rank's part of a whole parameter, or else return why that cannot be done."""
    if not (found := pairs(shard, value)):
        return "it does not have the shape and the quantisation that it was sharded with"
    with torch.no_grad():
        for mine, part in found:
            mine.copy_(part)
    return None


def pairs(shard: Any, value: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each plain tensor of a shard, with its part of a whole parameter. Empty if they differ in
    kind."""
    if not tensors.is_dtensor(shard):
        return [(shard, value)]
    if subclasses.is_wrapper(local := tensors.local(shard)):
        if type(value) is not type(local) or value.shape != shard.shape:
            return []
        part = value.chunk(shard.device_mesh.size(-1))[shard.device_mesh.get_local_rank(-1)]
        return list(zip(subclasses.leaves(local), subclasses.leaves(part), strict=True))
    data = packing.payload(value)
    if data.shape != shard.shape or _kind(shard) != _kind(value):
        return []
    scales = zip(bnb.scales(shard), bnb.scales(value), strict=True)
    return [(local, tensors.local_slice(data, shard)), *scales]


def _kind(param: Tensor) -> Any:
    """Equal for parameters whose bytes decode alike, once they have the same scales."""
    how = packing.of(param) or packing.Packing()
    if how.layout:
        return how.layout.cls, [(leaf.shape, leaf.dtype) for leaf in how.layout.leaves()]
    return how.attributes.get("quant_type"), [each.shape for each in bnb.scales(param)]

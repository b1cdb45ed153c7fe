"""Converting between a shard and its full parameter outside any pass, quantised or not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from . import bnb, packing

_EARLY = "_fsdpfix_early"


def shard_early(param: nn.Parameter, mesh: Any, device: torch.device) -> nn.Parameter:
    """This rank's shard of a quantised parameter, on `device`, made during loading.

    `apply_fsdp2` later adopts it in place of a full parameter.
    """
    api, data = tensors.dtensor_api(), packing.payload(param)
    placements = [*[api.Replicate()] * (mesh.ndim - 1), api.Shard(0)]
    empty = torch.empty_like(data, device="meta")
    like = api.DTensor.from_local(empty, mesh, placements, shape=data.shape, stride=empty.stride())
    mine = tensors.local_slice(data, like).to(
        device, copy=True, memory_format=torch.contiguous_format
    )
    shard = nn.Parameter(tensors.with_local(like, mine), param.requires_grad)
    vars(shard).update({key: True for key in vars(param) if key == "_is_hf_initialized"})
    (packing.of(param) or packing.Packing()).attach(shard)
    vars(shard)[_EARLY] = True
    return shard


def is_early(param: Tensor) -> bool:
    """Whether `param` was sharded by `shard_early`, ahead of `apply_fsdp2`."""
    return _EARLY in vars(param)


def full_parameter(shard: Any, device: torch.device) -> nn.Parameter:
    """All-gather `shard` into a new parameter, of the class that its layer computes with."""
    packed = packing.of(shard)
    value = tensors.full_tensor(shard, device)
    if packed is not None and not packed.is_plain:
        return packed.restore(value)
    return nn.Parameter(value, shard.requires_grad)


def make_full(
    model: nn.Module, wanted: Callable[[Any], bool], device: torch.device | None = None
) -> None:
    """Replace the `wanted` shards with full parameters, for good. Tied weights stay tied."""
    full: dict[Tensor, nn.Parameter] = {}
    for table, name, param in modules.places(model):
        if wanted(param):
            if param not in full:
                full[param] = full_parameter(param, device or param.device)
            table[name] = full[param]


def convert(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Apply the `function` of `Module.to`. A frozen tensor subclass's shard is given to it as
    bytes, since it would otherwise be dequantised."""

    def move(leaf: Tensor) -> Tensor:
        return function(subclasses.flat_bytes(leaf)).view(leaf.dtype).view(leaf.shape)

    local = tensors.local(tensor)
    if local is tensor or tensor.requires_grad or not subclasses.is_wrapper(local):
        return function(tensor)
    return tensors.with_local(tensor, subclasses.mapped(local, move))


def write(shard: Any, value: Tensor) -> str | None:
    """Copy this rank's slice of the full parameter `value` into `shard`. Return None, or the reason
    why that cannot be done."""
    if not (targets := pairs(shard, value)):
        return "it does not have the shape and the quantisation that it was sharded with"
    with torch.no_grad():
        for mine, source in targets:
            mine.copy_(source)
    return None


def pairs(shard: Any, value: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each plain tensor of `shard`, with the slice of the full parameter `value` that belongs in
    it. Empty if the two differ in shape or in quantisation."""
    if not tensors.is_dtensor(shard):
        return [(shard, value)]
    if subclasses.is_wrapper(local := tensors.local(shard)):
        if type(value) is not type(local) or value.shape != shard.shape:
            return []
        source = value.chunk(shard.device_mesh.size(-1))[shard.device_mesh.get_local_rank(-1)]
        return list(zip(subclasses.leaves(local), subclasses.leaves(source), strict=True))
    data = packing.payload(value)
    if data.shape != shard.shape or _kind(shard) != _kind(value):
        return []
    scales = zip(bnb.scales(shard), bnb.scales(value), strict=True)
    return [(local, tensors.local_slice(data, shard)), *scales]


def _kind(param: Tensor) -> Any:
    """A key that is equal for parameters whose bytes, given the same scales, mean the same
    values."""
    packed = packing.of(param) or packing.Packing()
    if packed.layout:
        return packed.layout.cls, [(leaf.shape, leaf.dtype) for leaf in packed.layout.leaves()]
    return packed.attributes.get("quant_type"), [scale.shape for scale in bnb.scales(param)]

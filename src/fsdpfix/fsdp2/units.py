"""Making the units of a plan with `fully_shard`, and filling their shards."""

from typing import Any

import torch
from torch import nn

from ..compat import fsdp2, modules, subclasses
from ..distributed.ranks import Ranks
from ..planning import Plan
from ..quantization import bnb, packing
from .param import Param


def make(model: nn.Module, plan: Plan, kwargs: dict[str, Any], ranks: Ranks) -> None:
    wholes = _shard(model, plan, kwargs, ranks)
    groups = [g for unit in plan.units for g in fsdp2.groups_of(model.get_submodule(unit.name))]
    params = [Param(each) for group in groups for each in group.fsdp_params]
    # The largest goes last: in a model that is already on the device, the rest has made room.
    for param in sorted(params, key=lambda param: param.shard.numel()):
        if param.shard in wholes:
            _fill(param, wholes.pop(param.shard), ranks.device)


def _shard(
    model: nn.Module, plan: Plan, kwargs: dict[str, Any], ranks: Ranks
) -> dict[nn.Parameter, nn.Parameter]:
    """Return each shard that is not complete, with the parameter that it replaces.

    The root goes first, since `fully_shard` does not look inside units that exist.
    """
    params = dict(modules.named_parameters(model))
    # If no head is unsharded after the last block, backward may as well find that block there.
    last = plan.units[-1] if all(unit.kind != "head" for unit in plan.units) else None
    wholes: dict[nn.Parameter, nn.Parameter] = {}
    for unit in plan.units:
        options = dict(kwargs)
        if unit.kind != "block" or unit is last:
            options["reshard_after_forward"] = False
        if unit.kind == "root" and fsdp2.places_shards():
            choose, count = kwargs.get("shard_placement_fn"), ranks.shard_group.size()
            options["shard_placement_fn"] = fsdp2.placement_without_padding(choose, count)
        owned = map(params.pop, unit.parameters)
        stand_ins = {param: _stand_in(param, ranks) for param in owned}
        made = fsdp2.shard(model.get_submodule(unit.name), stand_ins, options)
        wholes |= {made[p]: p for p in made if not subclasses.is_wrapper(stand_ins[p])}
    return wholes


def _stand_in(param: nn.Parameter, ranks: Ranks) -> nn.Parameter:
    if not getattr(param, "bnb_quantized", True) and not param.is_meta:
        home = param.device
        param.data = param.to(ranks.device).data.to(home)  # its first move quantises it, in place
    if not subclasses.is_wrapper(param):
        return param if param.is_meta else fsdp2.on_meta(param, param)
    if packing.cuts_itself(param, ranks.shard_group.size()):
        moved = param if param.is_meta else subclasses.moved(param, ranks.device)
        return nn.Parameter(moved, param.requires_grad)
    size = subclasses.Layout.of(param).nbytes
    return fsdp2.on_meta(param, torch.empty(size, dtype=torch.uint8, device="meta"))


def _fill(param: Param, whole: nn.Parameter, device: torch.device) -> None:
    if not whole.is_meta:
        param.fill(packing.payload(whole))
        bnb.move_scales(whole, device)
    if how := packing.of(whole):
        how.attach(param.shard)

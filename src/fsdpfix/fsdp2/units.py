"""Making the units of a plan with `fully_shard`, and filling their shards."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import fsdp2, meshes, modules, subclasses, tensors
from ..distributed.ranks import Ranks
from ..engine import replaced
from ..errors import FsdpFixError
from ..planning import Plan
from ..quantization import bnb, packing, shards
from .model_parallel.mesh_info import Split
from .model_parallel.parallel_adapters import Cuts
from .param import Param


def make(model: nn.Module, plan: Plan, kwargs: dict[str, Any], cuts: Cuts) -> None:
    wholes = _shard(model, plan, kwargs, cuts)
    groups = [g for unit in plan.units for g in fsdp2.groups_of(model.get_submodule(unit.name))]
    params = [Param(each) for group in groups for each in group.fsdp_params]
    # The largest goes last: in a model that is already on the device, the rest has made room.
    for param in sorted(params, key=lambda param: param.shard.numel()):
        if param.shard in wholes:
            _fill(param, wholes.pop(param.shard), cuts.layout.ranks.device)


def probe(cuts: Cuts) -> None:
    """Shard one scrap of each kind of cut parameter, so that torch refuses before the model."""
    kinds = {(cuts.shapes.get(p, p.shape), split): p for p, split in cuts.splits.items()}
    if kinds and not fsdp2.places_shards():
        raise FsdpFixError("Tensor and expert parallelism need torch 2.6 or later. Upgrade torch.")
    for (shape, split), param in kinds.items():
        scrap, mesh = nn.Module(), cuts.layout.mesh_for(split)
        scrap.weight = fsdp2.on_meta(param, torch.empty(shape, device="meta"), split)
        place = partial(_beside_split, None, split, mesh.size(-1))
        try:
            if shape:
                fsdp2.api().fully_shard(scrap, mesh=mesh, shard_placement_fn=place)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise FsdpFixError(
                f"fully_shard cannot shard a weight of shape {tuple(shape)} on {mesh!r}, when it "
                f"is {split.placements} on {split.mesh!r}: {error}. Take both as slices of one "
                "mesh with names, and use sizes that divide the weight."
            ) from error


def _shard(
    model: nn.Module, plan: Plan, kwargs: dict[str, Any], cuts: Cuts
) -> dict[nn.Parameter, nn.Parameter]:
    """Return each shard that is not complete, with the parameter that it replaces.

    The root goes first, since `fully_shard` does not look inside units that exist.
    """
    params, layout = dict(modules.named_parameters(model)), cuts.layout
    # If no head is unsharded after the last block, backward may as well find that block there.
    last = plan.units[-1] if all(unit.kind != "head" for unit in plan.units) else None
    wholes: dict[nn.Parameter, nn.Parameter] = {}
    replaced.note_predecessors(model, {id(params[n]) for u in plan.units for n in u.parameters})
    for unit in plan.units:
        owned = list(map(params.pop, unit.parameters))
        mesh = layout.mesh_for(cuts.splits.get(owned[0])) if owned else layout.mesh
        options = kwargs | {"mesh": mesh}
        if unit.kind != "block" or unit is last:
            options["reshard_after_forward"] = False
        elif mesh is not layout.mesh:  # a number is one of the other mesh's ranks
            options["reshard_after_forward"] = kwargs.get("reshard_after_forward") is not False
        if fsdp2.places_shards():
            choose, count = kwargs.get("shard_placement_fn"), mesh.size(-1)
            options["shard_placement_fn"] = partial(
                _place, choose, unit.kind == "root", count, cuts
            )
        stand_ins = {p: _stand_in(p, layout.ranks, cuts.splits.get(p)) for p in owned}
        made = fsdp2.shard(model.get_submodule(unit.name), stand_ins, options)
        wholes |= {made[p]: p for p in made if not subclasses.is_wrapper(stand_ins[p])}
    cuts.splits.clear()  # it would keep the old parameters in memory
    return wholes


def _place(choose: Any, in_root: bool, count: int, cuts: Cuts, param: Any) -> Any:
    """The user's choice; else what the parameter has, or what spares the root's padding."""
    split, found = cuts.splits.get(param), choose and choose(param)
    if found is None and tensors.is_dtensor(param) and not shards.is_early(param):
        own = param.placements[: param.device_mesh.ndim - (split.mesh.ndim if split else 0)]
        dim = getattr(own[-1], "dim", 0) if own else 0
        found = meshes.shard(dim) if dim and not param.size(dim) % count else None
    if found is None and in_root:
        found = meshes.shard(fsdp2.shard_dim(param.shape, count))
    return _beside_split(found, split, count, param) if split else found


def _beside_split(wanted: Any, split: Split, count: int, param: Any) -> Any:
    """torch shards dimension 0 alone unevenly, and gathers wrongly along one that has pieces."""
    cuts = meshes.cuts(split, param.ndim)
    for dim in (wanted.dim % param.ndim if wanted else 0, *range(param.ndim)):
        along = [cut for cut in cuts if cut.dim == dim]
        parts = count * (split.mesh.size() if along else 1)
        if not (dim and param.size(dim) % parts) and all(cut.pieces == 1 for cut in along):
            return meshes.shard(dim)
    raise ValueError("no dimension is left that the ranks divide")


def _stand_in(param: nn.Parameter, ranks: Ranks, split: Split | None) -> nn.Parameter:
    if not getattr(param, "bnb_quantized", True) and not param.is_meta:
        home = param.device
        param.data = param.to(ranks.device).data.to(home)  # its first move quantises it, in place
    if not subclasses.is_wrapper(param):
        is_one = param.is_meta and not (split or tensors.is_dtensor(param))
        return param if is_one else fsdp2.on_meta(param, param, split)
    if packing.cuts_itself(param, ranks.shard_group.size()):
        moved = param if param.is_meta else subclasses.moved(param, ranks.device)
        return nn.Parameter(moved, param.requires_grad)
    size = subclasses.ByteLayout.of(param).nbytes
    return fsdp2.on_meta(param, torch.empty(size, dtype=torch.uint8, device="meta"))


def _fill(param: Param, whole: nn.Parameter, device: torch.device) -> None:
    if not whole.is_meta:
        param.fill(packing.payload(whole))
        bnb.move_scales(whole, device)
    if how := packing.of(whole):
        how.attach(param.shard)

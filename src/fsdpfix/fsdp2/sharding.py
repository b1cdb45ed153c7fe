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
from .model_parallel.parallel_adapters import ParallelParams
from .param import Param


def make_units(
    model: nn.Module, plan: Plan, kwargs: dict[str, Any], parallel: ParallelParams
) -> None:
    originals = _shard(model, plan, kwargs, parallel)
    groups = [g for unit in plan.units for g in fsdp2.groups_of(model.get_submodule(unit.name))]
    params = [Param(each) for group in groups for each in group.fsdp_params]
    # The largest goes last: in a model that is already on the device, the rest has made room.
    for param in sorted(params, key=lambda param: param.shard.numel()):
        if param.shard in originals:
            _fill(param, originals.pop(param.shard), parallel.mesh_info.ranks.device)


def probe(parallel: ParallelParams) -> None:
    """Shard an empty copy of each kind of tensor-parallel parameter, so that torch refuses one
    before the model is changed."""
    kinds = {
        (parallel.full_shapes.get(p, p.shape), split): p for p, split in parallel.splits.items()
    }
    if kinds and not fsdp2.places_shards():
        raise FsdpFixError("Tensor and expert parallelism need torch 2.6 or later. Upgrade torch.")
    for (shape, split), param in kinds.items():
        probe_module, mesh = nn.Module(), parallel.mesh_info.mesh_for(split)
        probe_module.weight = fsdp2.on_meta(param, torch.empty(shape, device="meta"), split)
        place = partial(_beside_split, None, split, mesh.size(-1))
        try:
            if shape:
                fsdp2.api().fully_shard(probe_module, mesh=mesh, shard_placement_fn=place)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise FsdpFixError(
                f"fully_shard cannot shard a weight of shape {tuple(shape)} on {mesh!r}, when it "
                f"is {split.placements} on {split.mesh!r}: {error}. Take both as slices of one "
                "mesh with names, and use sizes that divide the weight."
            ) from error


def _shard(
    model: nn.Module, plan: Plan, kwargs: dict[str, Any], parallel: ParallelParams
) -> dict[nn.Parameter, nn.Parameter]:
    """Make the units on meta. Return the parameter that each shard is still to be filled from.

    The root goes first, since `fully_shard` does not look inside units that exist.
    """
    params, mesh_info = dict(modules.named_parameters(model)), parallel.mesh_info
    # If no head is unsharded after the last block, backward may as well find that block there.
    last = plan.units[-1] if all(unit.kind != "head" for unit in plan.units) else None
    originals: dict[nn.Parameter, nn.Parameter] = {}
    replaced.note_predecessors(model, {id(params[n]) for u in plan.units for n in u.parameters})
    for unit in plan.units:
        owned = list(map(params.pop, unit.parameters))
        mesh = mesh_info.mesh_for(parallel.splits.get(owned[0])) if owned else mesh_info.mesh
        options = kwargs | {"mesh": mesh}
        if unit.kind != "block" or unit is last:
            options["reshard_after_forward"] = False
        elif mesh is not mesh_info.mesh:  # an int counts the dense mesh's ranks
            options["reshard_after_forward"] = kwargs.get("reshard_after_forward") is not False
        if fsdp2.places_shards():
            choose, count = kwargs.get("shard_placement_fn"), mesh.size(-1)
            options["shard_placement_fn"] = partial(
                _place, choose, unit.kind == "root", count, parallel
            )
        stand_ins = {p: _stand_in(p, mesh_info.ranks, parallel.splits.get(p)) for p in owned}
        made = fsdp2.shard(model.get_submodule(unit.name), stand_ins, options)
        originals |= {made[p]: p for p in made if not subclasses.is_wrapper(stand_ins[p])}
    parallel.splits.clear()  # it would keep the old parameters in memory
    return originals


def _place(choose: Any, in_root: bool, count: int, parallel: ParallelParams, param: Any) -> Any:
    """The dimension to shard: the user's choice, or the one that is sharded already, or for the
    root the one that needs least padding."""
    split, found = parallel.splits.get(param), choose and choose(param)
    if found is None and tensors.is_dtensor(param) and not shards.is_early(param):
        own = param.placements[: param.device_mesh.ndim - (split.mesh.ndim if split else 0)]
        dim = getattr(own[-1], "dim", 0) if own else 0
        found = meshes.shard(dim) if dim and not param.size(dim) % count else None
    if found is None and in_root:
        found = meshes.shard(fsdp2.shard_dim(param.shape, count))
    return _beside_split(found, split, count, param) if split else found


def _beside_split(wanted: Any, split: Split, count: int, param: Any) -> Any:
    """`wanted`, or the next dimension that FSDP can shard beside tensor parallelism.

    torch shards unevenly only along dimension 0, and all-gathers wrongly along a strided one.
    """
    split_dims = meshes.sharded_dims(split, param.ndim)
    for dim in (wanted.dim % param.ndim if wanted else 0, *range(param.ndim)):
        along = [each for each in split_dims if each.dim == dim]
        slices = count * (split.mesh.size() if along else 1)
        if not (dim and param.size(dim) % slices) and all(each.pieces == 1 for each in along):
            return meshes.shard(dim)
    raise ValueError("no dimension is left that the ranks divide")


def _stand_in(param: nn.Parameter, ranks: Ranks, split: Split | None) -> nn.Parameter:
    """What `fully_shard` is given for `param`. It is on meta where it can be, since `fully_shard`
    would move the full parameter to the device."""
    if not getattr(param, "bnb_quantized", True) and not param.is_meta:
        device = param.device
        param.data = param.to(ranks.device).data.to(device)  # its first move quantises it, in place
    if not subclasses.is_wrapper(param):
        can_stand_in = param.is_meta and not (split or tensors.is_dtensor(param))
        return param if can_stand_in else fsdp2.on_meta(param, param, split)
    if packing.shards_itself(param, ranks.shard_group.size()):
        moved = param if param.is_meta else subclasses.moved(param, ranks.device)
        return nn.Parameter(moved, param.requires_grad)
    size = subclasses.ByteLayout.of(param).nbytes
    return fsdp2.on_meta(param, torch.empty(size, dtype=torch.uint8, device="meta"))


def _fill(param: Param, full: nn.Parameter, device: torch.device) -> None:
    if not full.is_meta:
        param.fill(packing.payload(full))
        bnb.move_scales(full, device)
    if how := packing.of(full):
        how.attach(param.shard)

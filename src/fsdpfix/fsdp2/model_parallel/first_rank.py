"""Starting a model from the first rank's values, even if its weights are DTensors already."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from ...compat import meshes, tensors
from ...distributed import checks, consistency
from ...distributed.ranks import Ranks
from ...quantization import shards
from .mesh_info import MeshInfo


def start_from(model: nn.Module, mesh_info: MeshInfo, own: Container[Tensor]) -> list[str]:
    """Make all ranks that hold the same slice of a tensor agree. Return the names of the frozen
    weights that had differed. The tensors in `own` are each rank's, and are left alone."""
    ranks, buffers = mesh_info.ranks, set(map(id, model.buffers()))
    batches: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    data = Ranks.of_mesh(mesh_info.mesh).groups
    for _, each in consistency.model_tensors(model):
        if each in own:
            continue
        if tensors.is_dtensor(each) and not shards.is_early(each):
            batches[_holders(each, mesh_info)].append(each)
        else:  # a buffer may go with this rank's slice of a layer
            batches[data if id(each) in buffers else ranks.groups].append(each)
    differed: set[int] = set()
    for groups, batch in batches.items():
        by_local = {id(_local(each)): each for each in batch}
        holders = Ranks(groups, ranks.shard_group, ranks.device)
        found = consistency.start_from_first_rank(list(map(_local, batch)), holders)
        differed.update(id(by_local[id(each)]) for each in found)
    frozen = checks.frozen_base(model) if differed else {}
    return [name for name, each in frozen.items() if id(each) in differed]


def _local(tensor: Tensor) -> Tensor:
    return tensor if shards.is_early(tensor) else tensors.local(tensor)


def _holders(tensor: Any, mesh_info: MeshInfo) -> tuple[Any, ...]:
    """The process groups along which the ranks hold the same slice of a DTensor."""
    mesh, split = tensor.device_mesh, mesh_info.split(tensor)
    axes = set(range(mesh.ndim)) - {each.axis for each in meshes.sharded_dims(tensor)}
    groups = tuple(map(mesh.get_group, sorted(axes)))
    if split and split.mesh.ndim == mesh.ndim:  # FSDP has not sharded it
        groups += Ranks.of_mesh(mesh_info.mesh_for(split)).groups
    if not split and mesh_info.same_batch:
        groups += mesh_info.same_batch.groups
    return groups

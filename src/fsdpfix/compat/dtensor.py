"""Storing how a DTensor was sharded, and sharding a loaded tensor in the same way."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from . import meshes, tensors


def dims_by_axis(dtensor: Any) -> list[int | None]:
    """For each axis of the mesh, the dimension that it shards, or None if it shards none."""
    return [getattr(placement, "dim", None) for placement in dtensor.placements]


def distribute(
    full: Tensor, dims: list[int | None], axes: Sequence[str], known: Sequence[Any]
) -> Tensor:
    """`full` as a DTensor that is sharded along `dims`, from `dims_by_axis`. No collective.

    Its mesh is the named `axes` of one of the `known` meshes, or else the first known mesh with as
    many axes as `dims`. If there is neither, `full` is returned as it is.
    """
    named = (meshes.submesh(m, axes) for m in known if axes and set(axes) <= set(meshes.names(m)))
    mesh = next(chain(named, (m for m in known if m.ndim == len(dims))), None)
    if mesh is None:
        return full
    api = tensors.dtensor_api()
    replica = api.DTensor.from_local(full, mesh, [api.Replicate()] * mesh.ndim, run_check=False)
    placements = [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]
    return replica.redistribute(mesh, placements)  # from replicas, this needs no collective

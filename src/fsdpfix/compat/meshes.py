"""Device meshes and placements, across torch versions."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class ShardedDim(NamedTuple):
    """One axis of a mesh divides one dimension of a tensor, as `torch.chunk` would."""

    axis: int
    dim: int
    pieces: int  # how many weights are fused along `dim`; each of them is divided by itself


def sharded_dims(dtensor: Any, ndim: int | None = None) -> list[ShardedDim]:
    """How the placements of `dtensor` divide the full tensor, in the order that they do so.

    That is the order of the mesh's axes, except where FSDP2 shards a dimension that tensor
    parallelism has split already. Pass `ndim` for an object that has only `placements`.
    """
    sharding = [(axis, at) for axis, at in enumerate(dtensor.placements) if hasattr(at, "dim")]
    first, last = [], []
    for axis, at in sharding:
        dim, pieces = at.dim % (ndim or dtensor.ndim), getattr(at, "split_factor", 1)
        if pieces > 1 and any(other > axis and on.dim == at.dim for other, on in sharding):
            last.append(
                ShardedDim(axis, dim, 1)
            )  # the stride only says that the later axis came first
        else:
            first.append(ShardedDim(axis, dim, pieces))
    return first + last


def chunk(full: Tensor, dim: int, count: int, index: int, pieces: int = 1) -> Tensor:
    """Slice `index` of `count` along `dim`, which may be empty. It is a view if `pieces` is 1."""
    if pieces > 1:
        slices = chunk(full.unflatten(dim, (pieces, -1)), dim + 1, count, index)
        return slices.flatten(dim, dim + 1)
    size = full.size(dim)
    step = -(-size // count)
    start = min(step * index, size)
    return full.narrow(dim, start, min(step, size - start))


def joined(mine: Tensor, dtensor: Any) -> Tensor:
    """All-gather the full tensor of `dtensor`, from `mine`, which stands for its local tensor."""
    mesh, left, steps = dtensor.device_mesh, torch.empty(dtensor.shape, device="meta"), []
    for axis, dim, pieces in sharded_dims(dtensor):
        steps.append((mesh.get_group(axis), dim, pieces, left.size(dim) // pieces))
        left = chunk(left, dim, mesh.size(axis), mesh.get_local_rank(axis), pieces)
    for group, dim, pieces, size in reversed(steps):
        piece = mine.unflatten(dim, (pieces, mine.size(dim) // pieces)).movedim(dim + 1, 0)
        sent = piece.new_empty(-(-size // group.size()), *piece.shape[1:])  # with padding
        sent[: len(piece)] = piece
        gathered = sent.new_empty(group.size(), *sent.shape)
        if sent.numel():  # as bytes, since backends differ in the dtypes that they take
            received = gathered.view(group.size(), -1).view(torch.uint8)
            dist.all_gather(list(received), sent.view(-1).view(torch.uint8), group)
        mine = gathered.flatten(0, 1)[:size].movedim(0, dim + 1).flatten(dim, dim + 1)
    return mine.contiguous()


def shard(dim: int, pieces: int = 1) -> Any:
    """The placement that makes a `ShardedDim` of `dim` with that many `pieces`."""
    types = _placement_types()
    return types.Shard(dim) if pieces == 1 else types._StridedShard(dim, split_factor=pieces)


def _placement_types() -> Any:
    try:
        return importlib.import_module("torch.distributed.tensor.placement_types")
    except ImportError:  # before torch 2.5
        return importlib.import_module("torch.distributed._tensor.placement_types")


def api() -> Any:
    return importlib.import_module("torch.distributed.device_mesh")


@contextmanager
def without_accelerator() -> Iterator[None]:
    """Make torch report no accelerator inside the block, so that transformers makes CPU meshes."""
    original = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
    try:
        yield
    finally:
        torch._C._get_accelerator = original


def root(mesh: Any) -> Any:
    """The mesh that `mesh` is a slice of, or itself."""
    if hasattr(mesh, "_get_root_mesh"):  # from torch 2.10
        return mesh._get_root_mesh()
    known = api()._mesh_resources
    return (getattr(known, "get_root_mesh", None) or known.get_parent_mesh)(mesh) or mesh


def names(mesh: Any) -> tuple[str, ...]:
    return tuple(mesh.mesh_dim_names or ())


def submesh(mesh: Any, axes: Sequence[str]) -> Any:
    """The submesh that has the named `axes`."""
    return mesh if tuple(axes) == names(mesh) else mesh[axes[0] if len(axes) == 1 else tuple(axes)]


def peers(mesh: Any) -> set[int]:
    """The other ranks that share a process group of the mesh with this one."""
    groups = map(mesh.get_group, range(mesh.ndim))
    return {r for group in groups for r in dist.get_process_group_ranks(group)} - {dist.get_rank()}

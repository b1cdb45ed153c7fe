"""Which ranks FSDP shards a model over, beside those that tensor or expert parallelism uses.

A mesh on which one of those two splits weights is a *model mesh*. FSDP shards what they have left
to a rank. The ranks of a tensor-parallel group share one batch. Those that share out the experts
may each have their own, so FSDP shards the experts over another mesh than the dense layers.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ...compat import fsdp2, meshes, modules, stock_units, tensors
from ...distributed import cpu_group
from ...distributed.ranks import Ranks, device_type_for
from ...errors import PIPELINE, FsdpFixError
from ...quantization import shards

_PIPELINE, _EXPERT, _TENSOR = "pp|pipe|pipeline", "ep|experts?", "tp|etp|mp|tensor|model"


@dataclass(frozen=True)
class Split:
    """How tensor or expert parallelism lays out one parameter."""

    mesh: Any
    placements: tuple[Any, ...]

    def __deepcopy__(self, memo: Any) -> "Split":
        return self


@dataclass(frozen=True)
class MeshInfo:
    mesh: Any  # FSDP's, for the dense layers. Each of its ranks has a batch of its own
    ranks: Ranks  # all that train the model
    model_meshes: Mapping[Any, Any] = field(default_factory=dict)  # and FSDP's mesh for each
    same_batch: Ranks | None = None  # this rank, and the others that must be given its batch

    def split(self, param: Any) -> Split | None:
        """How `param` lies on a model mesh, whether or not FSDP has sharded it too."""
        for mesh in self.model_meshes if tensors.is_dtensor(param) else ():
            if _axes(param.device_mesh)[-mesh.ndim :] == _axes(mesh):
                return Split(mesh, tuple(param.placements[-mesh.ndim :]))
        return None

    def mesh_for(self, split: Split | None) -> Any:
        return self.mesh if split is None else self.model_meshes[split.mesh]

    def scale(self, split: Split | None) -> float:
        """The factor that turns the mean gradient over FSDP's ranks into the mean over the batches.

        An expert's gradient is already a sum, over the batches that sent it tokens.
        """
        return self.mesh_for(split).size() / self.mesh.size()

    @property
    def exchanges_tokens(self) -> bool:
        """Whether a rank that runs the model needs ranks with other batches to run it too."""
        return any(mesh.size() != self.mesh.size() for mesh in self.model_meshes.values())


def find(model: nn.Module | None, fsdp_kwargs: Any, rank_local: Collection[Any] = ()) -> MeshInfo:
    """From the model's meshes and the one that the user gives. Every rank must call this."""
    mesh_info = _find(model, fsdp_kwargs, rank_local)
    every = mesh_info.mesh, *mesh_info.model_meshes, *mesh_info.model_meshes.values()
    axes = (mesh.get_group(axis) for mesh in every for axis in range(mesh.ndim))
    cpu_group.inherit_timeout(axes, mesh_info.ranks.device)
    return mesh_info


def _find(model: nn.Module | None, fsdp_kwargs: Any, rank_local: Collection[Any]) -> MeshInfo:
    given = fsdp_kwargs.get("mesh") if isinstance(fsdp_kwargs, Mapping) else None
    if given is not None and not isinstance(given, meshes.api().DeviceMesh):
        raise FsdpFixError(f"mesh is {given!r}. Pass a DeviceMesh.")
    had, model_meshes = (
        _meshes_in(model, rank_local) if isinstance(model, nn.Module) else (None, {})
    )
    model_axes = {name for mesh in model_meshes for name in meshes.names(mesh)}
    if given is not None:
        mesh = _data_axes(given, model_axes)
    elif had is not None:
        mesh = had
    elif model_meshes:
        mesh = _around(min(model_meshes, key=lambda each: _is_named(each, _EXPERT)))
    else:
        mesh = meshes.api().init_device_mesh(device_type_for(model), (dist.get_world_size(),))
    if not model_meshes:
        return MeshInfo(mesh, Ranks.of_mesh(mesh))
    if not model_axes.isdisjoint(
        meshes.names(mesh)
    ):  # `split` tells a DTensor's axes by their names
        if had is not None:
            raise FsdpFixError(
                f"FSDP and the model's DTensors share the axis {meshes.names(mesh)}. Shard on a "
                "mesh with another name, or pass the model before it is sharded."
            )
        group, name = mesh.get_group(), f"fsdp_{meshes.names(mesh)[0]}"
        mesh = type(mesh).from_group(group, mesh.device_type, mesh_dim_names=(name,))
    model_meshes = {
        model_mesh: _mesh_beside(model_mesh, mesh, own) for model_mesh, own in model_meshes.items()
    }
    pairs = [(own, model_mesh) for model_mesh, own in model_meshes.items()]
    widest = max(pairs, key=lambda pair: pair[0].size() * pair[1].size())
    groups = tuple(each.get_group(axis) for each in widest for axis in range(each.ndim))
    ranks = replace(Ranks.of_mesh(mesh), groups=groups, replica=0, is_model_parallel=True)
    if ranks.size == dist.get_world_size():
        ranks = replace(ranks, groups=(dist.group.WORLD,))
    return MeshInfo(
        mesh, ranks, model_meshes, _same_batch(mesh, model_meshes, ranks.size // mesh.size())
    )


def _axes(mesh: Any) -> list[tuple[str, int]]:
    return list(zip(meshes.names(mesh), mesh.shape, strict=False))


def _matches(name: str, kind: str) -> bool:
    return bool(re.fullmatch(f"({kind})([_ -]?(parallel|mesh|dim))?", name.lower()))


def _is_named(mesh: Any, kind: str) -> bool:
    return any(_matches(name, kind) for name in meshes.names(mesh))


def _meshes_in(model: nn.Module, rank_local: Collection[Any]) -> tuple[Any, dict[Any, Any]]:
    """The mesh of the model's own units; and each model mesh, with that of the units on it."""
    for module in modules.walk(model):
        config = getattr(vars(module).get("config"), "distributed_config", None)
        if (stages := getattr(config, "pp_size", None) or 1) > 1:
            raise FsdpFixError(f"The model was loaded with pp_size={stages}. {PIPELINE}")
    params = stock_units.params(model)
    model_meshes = {each.model_mesh: each.mesh for each in params if each.model_mesh is not None}
    experts = {p.group for p in params if p.model_mesh and _is_named(p.model_mesh, _EXPERT)}
    dense = list(dict.fromkeys(each.mesh for each in params if each.group not in experts))
    if len(dense) > 1 or None in (*dense, *model_meshes.values()):
        raise FsdpFixError(
            "The model's FSDP units have several meshes, or come from replicate() or dp_mesh_dims. "
            "Pass the model before it is sharded, with each rank's own weights in ignored_params."
        )
    known = {each.shard.device_mesh for each in params}
    is_managed = not params and any(map(fsdp2.is_managed, modules.walk(model)))
    named: Iterable[tuple[str, Any]] = modules.named_parameters(model)
    for name, param in named:
        if not tensors.is_dtensor(param) or shards.is_early(param) or param in rank_local:
            continue
        if is_managed or tensors.is_our_shard(param):
            raise FsdpFixError(
                f"{name} is already sharded, by fsdpfix or by a unit outside this module. "
                "Shard a whole model once, after adding its adapters."
            )
        if param.device_mesh not in known:
            model_meshes.setdefault(param.device_mesh, None)
    if not all(map(meshes.names, model_meshes)):
        raise FsdpFixError(
            "The model has DTensors on a mesh without names, which FSDP2 cannot shard. Use a slice "
            'of a named one: init_device_mesh(..., mesh_dim_names=("dp", "tp"))["tp"].'
        )
    return next(iter(dense), None), model_meshes


def _data_axes(mesh: Any, model_axes: Collection[str]) -> Any:
    """`mesh`, without the axes that tensor or expert parallelism uses."""
    if mesh.ndim > 1 and not meshes.names(mesh):
        raise FsdpFixError(
            f"The {mesh.ndim}-D mesh has no names. Pass mesh_dim_names=('replicate', 'shard') or "
            "('dp', 'tp') when making it."
        )
    kept = []
    for name, size in _axes(mesh) if mesh.ndim > 1 else ():
        if size > 1 and _matches(name, _PIPELINE):
            raise FsdpFixError(f"The mesh has the axis {name!r}. {PIPELINE}")
        if not (name in model_axes or _matches(name, f"{_PIPELINE}|{_TENSOR}")):
            kept.append((name, size))
        elif size > 1 and not model_axes:
            raise FsdpFixError(
                f"The mesh has the axis {name!r}, but no weight of the model is a DTensor on it. "
                "Call parallelize_module first, or pass only the axes that FSDP is to shard over. "
                "For hybrid sharding, name them ('replicate', 'shard')."
            )
    if len(kept) > 2 or len(kept) < mesh.ndim:
        kept = [*(axis for axis in kept[:-1] if axis[1] > 1), *kept[-1:]]
    if mesh.ndim > 1 and not 0 < len(kept) <= 2:
        raise FsdpFixError(
            f"mesh is {mesh!r}. FSDP takes one axis, or two (replicate, shard). Flatten those that "
            "it is to shard over, such as dp_shard and cp, into one."
        )
    return meshes.submesh(mesh, [name for name, _ in kept]) if mesh.ndim > 1 else mesh


def _around(model_mesh: Any) -> Any:
    """The mesh of the ranks that hold the same slice as this one of a weight on `model_mesh`."""
    root = meshes.root(model_mesh)
    if root.ndim > model_mesh.ndim:
        return _data_axes(root, meshes.names(model_mesh))
    if root.mesh.flatten().tolist() != [*range(dist.get_world_size())]:
        raise FsdpFixError(
            f"The model is parallelised on {model_mesh!r}, which is no slice of a mesh of all the "
            "ranks. Make one with a 'dp' axis, and parallelise the model on a slice of it."
        )
    shape = (1, root.size())
    return meshes.api().init_device_mesh(
        model_mesh.device_type, shape, mesh_dim_names=("dp", "all")
    )["dp"]


def _mesh_beside(model_mesh: Any, dense: Any, own: Any) -> Any:
    overlaps = not meshes.peers(model_mesh).isdisjoint(meshes.peers(dense))
    if _is_named(model_mesh, _EXPERT) and (
        overlaps or meshes.root(model_mesh) != meshes.root(dense)
    ):
        return _around(model_mesh) if own is None else own
    if overlaps:
        raise FsdpFixError(
            f"FSDP's mesh includes the ranks that split the model's layers on "
            f"{meshes.names(model_mesh)}. Leave mesh out, or pass its data-parallel axes. An axis "
            "for expert parallelism must be named 'ep'."
        )
    return dense


def _same_batch(dense: Any, model_meshes: Collection[Any], count: int) -> Ranks | None:
    root = meshes.root(dense)
    axes = [name for name in meshes.names(root) if _matches(name, _TENSOR)]
    found = [*model_meshes, *(meshes.submesh(root, [name]) for name in axes)]
    for mesh in found if count > 1 else ():
        if mesh.size() == count and meshes.peers(mesh).isdisjoint(meshes.peers(dense)):
            return Ranks.of_mesh(mesh)
    return None

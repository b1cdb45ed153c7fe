"""Which ranks FSDP shards a model over, and which of them tensor or expert parallelism cuts it for.

FSDP shards what the other two have left to a rank. The ranks that cut a tensor-parallel layer share
one batch. Those that cut the experts may each have their own, so the experts have their own mesh.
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
    mesh: Any  # FSDP's. Each of its ranks has a batch of its own
    ranks: Ranks  # all of them
    beside: Mapping[Any, Any] = field(default_factory=dict)  # FSDP's mesh, by each model mesh
    same_batch: Ranks | None = None  # this rank, and the others that must be given its batch

    def split(self, param: Any) -> Split | None:
        """Whether or not FSDP has sharded `param` too."""
        for mesh in self.beside if tensors.is_dtensor(param) else ():
            if _axes(param.device_mesh)[-mesh.ndim :] == _axes(mesh):
                return Split(mesh, tuple(param.placements[-mesh.ndim :]))
        return None

    def mesh_for(self, split: Split | None) -> Any:
        return self.mesh if split is None else self.beside[split.mesh]

    def scale(self, split: Split | None) -> float:
        """What turns the mean of the ranks' gradients into that of the batches.

        An expert's gradient is already a sum, over the batches that sent it tokens.
        """
        return self.mesh_for(split).size() / self.mesh.size()

    @property
    def exchanges_tokens(self) -> bool:
        """Whether a rank that runs the model needs ranks with other batches to run it too."""
        return any(mesh.size() != self.mesh.size() for mesh in self.beside.values())


def find(model: nn.Module | None, fsdp_kwargs: Any, ignored: Collection[Any] = ()) -> MeshInfo:
    """From the model and the mesh that the user gives. Every rank must call this."""
    layout = _find(model, fsdp_kwargs, ignored)
    every = layout.mesh, *layout.beside, *layout.beside.values()
    axes = (mesh.get_group(axis) for mesh in every for axis in range(mesh.ndim))
    cpu_group.inherit_timeout(axes, layout.ranks.device)
    return layout


def _find(model: nn.Module | None, fsdp_kwargs: Any, ignored: Collection[Any]) -> MeshInfo:
    given = fsdp_kwargs.get("mesh") if isinstance(fsdp_kwargs, Mapping) else None
    if given is not None and not isinstance(given, meshes.api().DeviceMesh):
        raise FsdpFixError(f"mesh is {given!r}. Pass a DeviceMesh.")
    had, beside = _meshes_in(model, ignored) if isinstance(model, nn.Module) else (None, {})
    cut_for = {name for mesh in beside for name in meshes.names(mesh)}
    if given is not None:
        mesh = _data_axes(given, cut_for)
    elif had is not None:
        mesh = had
    elif beside:
        mesh = _around(min(beside, key=lambda each: _is_named(each, _EXPERT)))
    else:
        mesh = meshes.api().init_device_mesh(device_type_for(model), (dist.get_world_size(),))
    if not beside:
        return MeshInfo(mesh, Ranks.of_mesh(mesh))
    if not cut_for.isdisjoint(meshes.names(mesh)):  # `split` tells a DTensor's axes by their names
        if had is not None:
            raise FsdpFixError(
                f"FSDP and the model's DTensors share the axis {meshes.names(mesh)}. Shard on a "
                "mesh with another name, or pass the model before it is sharded."
            )
        group, name = mesh.get_group(), f"fsdp_{meshes.names(mesh)[0]}"
        mesh = type(mesh).from_group(group, mesh.device_type, mesh_dim_names=(name,))
    beside = {cut: _mesh_beside(cut, mesh, own) for cut, own in beside.items()}
    pairs = [(own, cut) for cut, own in beside.items()]
    widest = max(pairs, key=lambda pair: pair[0].size() * pair[1].size())
    groups = tuple(each.get_group(axis) for each in widest for axis in range(each.ndim))
    ranks = replace(Ranks.of_mesh(mesh), groups=groups, replica=0, is_model_parallel=True)
    if ranks.size == dist.get_world_size():
        ranks = replace(ranks, groups=(dist.group.WORLD,))
    return MeshInfo(mesh, ranks, beside, _same_batch(mesh, beside, ranks.size // mesh.size()))


def _axes(mesh: Any) -> list[tuple[str, int]]:
    return list(zip(meshes.names(mesh), mesh.shape, strict=False))


def _matches(name: str, kind: str) -> bool:
    return bool(re.fullmatch(f"({kind})([_ -]?(parallel|mesh|dim))?", name.lower()))


def _is_named(mesh: Any, kind: str) -> bool:
    return any(_matches(name, kind) for name in meshes.names(mesh))


def _meshes_in(model: nn.Module, ignored: Collection[Any]) -> tuple[Any, dict[Any, Any]]:
    """The mesh of the model's own units; and each model mesh, with that of the units on it."""
    for module in modules.walk(model):
        config = getattr(vars(module).get("config"), "distributed_config", None)
        if (stages := getattr(config, "pp_size", None) or 1) > 1:
            raise FsdpFixError(f"The model was loaded with pp_size={stages}. {PIPELINE}")
    params = stock_units.params(model)
    beside = {each.model_mesh: each.mesh for each in params if each.model_mesh is not None}
    experts = {p.group for p in params if p.model_mesh and _is_named(p.model_mesh, _EXPERT)}
    dense = list(dict.fromkeys(each.mesh for each in params if each.group not in experts))
    if len(dense) > 1 or None in (*dense, *beside.values()):
        raise FsdpFixError(
            "The model's FSDP units have several meshes, or come from replicate() or dp_mesh_dims. "
            "Pass the model before it is sharded, with each rank's own weights in ignored_params."
        )
    known = {each.shard.device_mesh for each in params}
    is_managed = not params and any(map(fsdp2.is_managed, modules.walk(model)))
    named: Iterable[tuple[str, Any]] = modules.named_parameters(model)
    for name, param in named:
        if not tensors.is_dtensor(param) or shards.is_early(param) or param in ignored:
            continue
        if is_managed or tensors.is_our_shard(param):
            raise FsdpFixError(
                f"{name} is already sharded, by fsdpfix or by a unit outside this module. "
                "Shard a whole model once, after adding its adapters."
            )
        if param.device_mesh not in known:
            beside.setdefault(param.device_mesh, None)
    if not all(map(meshes.names, beside)):
        raise FsdpFixError(
            "The model has DTensors on a mesh without names, which FSDP2 cannot shard. Cut it on a "
            'slice of a named one: init_device_mesh(..., mesh_dim_names=("dp", "tp"))["tp"].'
        )
    return next(iter(dense), None), beside


def _data_axes(mesh: Any, cut_for: Collection[str]) -> Any:
    """`mesh`, without the axes along which the model is cut."""
    if mesh.ndim > 1 and not meshes.names(mesh):
        raise FsdpFixError(
            f"The {mesh.ndim}-D mesh has no names. Pass mesh_dim_names=('replicate', 'shard') or "
            "('dp', 'tp') when making it."
        )
    kept = []
    for name, size in _axes(mesh) if mesh.ndim > 1 else ():
        if size > 1 and _matches(name, _PIPELINE):
            raise FsdpFixError(f"The mesh has the axis {name!r}. {PIPELINE}")
        if not (name in cut_for or _matches(name, f"{_PIPELINE}|{_TENSOR}")):
            kept.append((name, size))
        elif size > 1 and not cut_for:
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
    return meshes.part(mesh, [name for name, _ in kept]) if mesh.ndim > 1 else mesh


def _around(cut: Any) -> Any:
    """The ranks that have this rank's part of what is cut on `cut`."""
    root = meshes.root(cut)
    if root.ndim > cut.ndim:
        return _data_axes(root, meshes.names(cut))
    if root.mesh.flatten().tolist() != [*range(dist.get_world_size())]:
        raise FsdpFixError(
            f"The model is cut on {cut!r}, which is no slice of a mesh of all the ranks. Make one "
            "with a 'dp' axis, and cut the model on a slice of it."
        )
    shape = (1, root.size())
    return meshes.api().init_device_mesh(cut.device_type, shape, mesh_dim_names=("dp", "all"))["dp"]


def _mesh_beside(cut: Any, dense: Any, own: Any) -> Any:
    overlaps = not meshes.peers(cut).isdisjoint(meshes.peers(dense))
    if _is_named(cut, _EXPERT) and (overlaps or meshes.root(cut) != meshes.root(dense)):
        return _around(cut) if own is None else own
    if overlaps:
        raise FsdpFixError(
            f"FSDP's mesh includes the ranks that cut the model on {meshes.names(cut)}. Leave mesh "
            "out, or pass its data-parallel axes. An axis that cuts experts is named 'ep'."
        )
    return dense


def _same_batch(dense: Any, beside: Collection[Any], count: int) -> Ranks | None:
    root = meshes.root(dense)
    axes = [name for name in meshes.names(root) if _matches(name, _TENSOR)]
    found = [*beside, *(meshes.part(root, [name]) for name in axes)]
    for mesh in found if count > 1 else ():
        if mesh.size() == count and meshes.peers(mesh).isdisjoint(meshes.peers(dense)):
            return Ranks.of_mesh(mesh)
    return None

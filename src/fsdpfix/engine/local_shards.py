"""Finding this rank's shard of each parameter, under FSDP1, FSDP2 or neither, whoever sharded
it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import fsdp1, fsdp2, meshes, modules, subclasses, tensors, wrappers
from ..errors import FsdpFixError
from . import rank_local

Place = tuple[nn.Module, str]


class Division(NamedTuple):
    """One split of a tensor: the ranks of `group` divide `dim`, as for `meshes.ShardedDim`."""

    group: Any
    dim: int
    pieces: int

    def local_slice(self, full: Tensor) -> Tensor:
        """This rank's slice of `full`."""
        return meshes.chunk(full, self.dim, self.group.size(), self.group.rank(), self.pieces)


@dataclass(eq=False)
class LocalShard:
    """This rank's shard of one parameter, and where it lies in the full parameter."""

    shape: torch.Size  # of the full parameter
    local: Tensor  # writing to it changes the model
    owner: Any  # what an optimizer holds: the parameter, or FSDP1's flat one
    group: Any = None  # the ranks that hold the other shards; None if `local` is the full tensor
    bounds: tuple[tuple[int, int], ...] = ()  # each rank's start and stop along `dim`
    dim: int | None = None  # None stands for the flattened tensor
    span: slice | None = None  # where `local` lies in a flat `owner`
    # In place of `bounds` and `dim`, for a DTensor that is strided, or split by several mesh axes.
    divisions: tuple[Division, ...] = ()  # in the order they are made; `group` is the last one's

    @classmethod
    def unsharded(cls, shape: torch.Size) -> "LocalShard":
        """The layout of a tensor of `shape` that is not sharded. It has no data."""
        return cls(shape, empty := torch.empty(shape, device="meta"), empty)

    @property
    def groups(self) -> tuple[Any, ...]:
        """The process groups that shard the parameter. Reducing over each in turn counts every
        shard once."""
        if self.divisions:
            return tuple(division.group for division in self.divisions)
        return () if self.group is None else (self.group,)

    @property
    def is_rank_local(self) -> bool:
        """Whether other ranks may hold unrelated values under its name. A DTensor in
        `ignored_params` does not count, since its placements say what each rank holds."""
        return rank_local.is_rank_local(self.owner) and not tensors.is_dtensor(self.owner)

    @property
    def nbytes(self) -> int:
        """The size of the full parameter."""
        return self.shape.numel() * self.local.element_size()

    def local_slice(self, full: Tensor) -> Tensor:
        """This rank's slice of `full`, a tensor with the full parameter's shape."""
        if self.group is None:
            return full.reshape(self.local.shape)
        if self.divisions:
            return _divided(full, self.divisions)
        start, stop = self.bounds[self.group.rank()]
        if self.dim is None:
            return full.reshape(-1)[start:stop]
        return full.narrow(self.dim, start, stop - start)

    def locate(self, index: int) -> int | None:
        """The position in the flattened `local` of element `index` of the flattened full parameter,
        or None if this rank does not hold that element."""
        if self.divisions:
            # The indices that this rank holds along each dimension.
            held = [torch.arange(size, device="cpu") for size in self.shape]
            for division in self.divisions:
                held[division.dim] = division._replace(dim=0).local_slice(held[division.dim])
            at = 0
            for dim, places in enumerate(held):
                place = index // self.shape[dim + 1 :].numel() % self.shape[dim]
                if not (matches := (places == place).nonzero()).numel():
                    return None
                at = at * len(places) + int(matches)
            return at
        length = self.shape.numel() if self.dim is None else self.shape[self.dim]
        width = 1 if self.dim is None else self.shape[self.dim + 1 :].numel()
        start, stop = (0, length) if self.group is None else self.bounds[self.group.rank()]
        outer, rest = divmod(index, length * width)
        is_held = start <= rest // width < stop
        return (outer * (stop - start) - start) * width + rest if is_held else None

    def last_division(self) -> "LocalShard":
        """`local`, described by `bounds` and `dim` as a shard of the tensor that the earlier
        divisions left to this rank."""
        *earlier, (group, dim, pieces) = self.divisions
        left = _divided(torch.empty(self.shape, device="meta"), earlier)
        shape = left.unflatten(dim, (pieces, left.size(dim) // pieces)).shape
        bounds = _chunks(shape[dim + 1], group.size())
        return LocalShard(shape, self.local, self.owner, group, bounds, dim + 1)

    def as_dtensor(self, local: Tensor) -> Tensor:
        """`local`, laid out like `owner`, which is a DTensor. It shares the storage."""
        return tensors.with_local(self.owner, local)


class Reader:
    """Finds the `LocalShard`s of a model. Call `note_units` on each module, the outermost first,
    before asking for that module's `table`."""

    def __init__(self, in_gathered: bool) -> None:
        self.flat_groups: list[Any] = []  # FSDP1's process groups; the one that shards is last
        self.summoned = False  # inside FSDP1's `summon_full_params`
        self._in_gathered = in_gathered  # there, unsharded values may be newer than the shards
        self._flat: dict[nn.Module, dict[str, LocalShard]] = {}
        # By the `id` of a registered parameter: its shard if it is unsharded, or None if it is
        # one of FSDP1's flat parameters, which `table` leaves out.
        self._shards: dict[int, Any] = {}
        self._known: dict[int, LocalShard] = {}  # so that tied parameters share one
        self._axes: dict[tuple[int, int], Any] = {}  # process groups, by mesh and axis

    def note_units(self, module: nn.Module) -> None:
        """Record what `module` shards, if it is an FSDP1 wrapper or an FSDP2 unit."""
        if fsdp1.is_unit(module):
            self.flat_groups = self.flat_groups or [*fsdp1.process_groups(module)]
            for handle in fsdp1.handles(module):
                summoned = fsdp1.is_summoned(handle)
                self.summoned |= summoned
                for (holder, key), shard in _flat_shards(handle, summoned):
                    self._flat.setdefault(holder, {})[key] = shard
                self._shards[id(handle.flat_param)] = None
        elif fsdp2.is_unit(module):
            for group in fsdp2.groups_of(module):
                for param in () if group.is_sharded else group.fsdp_params:
                    info = param._module_info
                    registered = info.module._parameters.get(info.param_name)
                    self._shards[id(registered)] = param.sharded_param
        for name, child in modules.children(module):
            if name.startswith(modules.HOLDER):
                self._note_holder(child)

    def _note_holder(self, child: nn.Module) -> None:
        """`fsdp1/uncalled.py` moves parameters into such a child. Record them under the modules
        that they came from."""
        for holder in wrappers.layers(child):
            self.note_units(holder)
        for (module, attribute), key in holder.keys.items():
            self._flat.setdefault(module, {})[attribute] = self.table(holder, "")[key]

    def flat_shards(self, module: nn.Module) -> dict[str, LocalShard]:
        """The entries of `table` that lie in a flat parameter of FSDP1."""
        return self._flat.get(module, {})

    def table(self, module: nn.Module, prefix: str) -> dict[str, LocalShard]:
        """The shards of the module's direct parameters, by name. `prefix` is for error messages."""
        flat = self.flat_shards(module)
        shards = {}
        for key, param in module._parameters.items():
            if key in flat:
                shards[key] = flat[key]
            elif param is not None and self._shards.get(id(param), param) is not None:
                if id(param) not in self._known:
                    self._known[id(param)] = self._shard_of(param, prefix + key)
                shards[key] = self._known[id(param)]
        return shards | flat

    def _shard_of(self, registered: Any, name: str) -> LocalShard:
        param = self._shards.get(id(registered), registered)
        if not tensors.is_dtensor(param):
            if fsdp1.is_flattened(param):
                raise FsdpFixError(
                    f"{name} belongs to an FSDP1 wrapper outside the module that was passed. "
                    "Pass the outermost wrapper."
                )
            plain = (
                param.detach() if subclasses.is_wrapper(param) else param.data.as_subclass(Tensor)
            )
            return LocalShard(param.shape, plain, param)
        mesh, shape, local = param.device_mesh, param.shape, param._local_tensor.detach()
        if any(at.is_partial() for at in param.placements):
            raise FsdpFixError(
                f"{name} is laid out as {param.placements}, so no rank holds its values. "
                "Redistribute it to Shard or Replicate."
            )
        by_axis = {
            axis: Division(self._group(mesh, axis), dim, pieces)
            for axis, dim, pieces in meshes.sharded_dims(param)
        }
        is_newer = self._in_gathered and registered is not param and bool(by_axis)
        unsharded = tensors.local(registered).detach() if is_newer else local
        if is_newer and unsharded.dtype == local.dtype and not subclasses.is_wrapper(unsharded):
            # FSDP2 has all-gathered along its own mesh axes, which come first, and not along those
            # of tensor or expert parallelism.
            axes = mesh.ndim - (
                registered.device_mesh.ndim if tensors.is_dtensor(registered) else 0
            )
            local = _divided(unsharded, [by_axis[axis] for axis in by_axis if axis < axes])
        if not by_axis:
            return LocalShard(shape, local, param)
        *earlier, (group, dim, pieces) = divisions = tuple(by_axis.values())
        if earlier or pieces > 1:
            return LocalShard(shape, local, param, group, divisions=divisions)
        return LocalShard(shape, local, param, group, _chunks(shape[dim], group.size()), dim)

    def _group(self, mesh: Any, axis: int) -> Any:
        if (id(mesh), axis) not in self._axes:
            self._axes[id(mesh), axis] = mesh.get_group(axis)
        return self._axes[id(mesh), axis]


def _divided(full: Tensor, divisions: Iterable[Division]) -> Tensor:
    for division in divisions:
        full = division.local_slice(full)
    return full


def _chunks(size: int, count: int) -> tuple[tuple[int, int], ...]:
    """Each rank's start and stop, when `count` ranks divide `size` elements as `torch.chunk`
    does."""
    return _bounds(0, size, -(-size // count), count)


def _bounds(offset: int, size: int, step: int, count: int) -> tuple[tuple[int, int], ...]:
    """How `count` chunks of `step` elements divide the `size` elements that begin at `offset`."""
    edges = [min(max(rank * step - offset, 0), size) for rank in range(count + 1)]
    return tuple(pairwise(edges))


def _flat_shards(handle: Any, summoned: bool) -> Iterator[tuple[Place, LocalShard]]:
    """The shard of each original parameter in one of FSDP1's flat parameters."""
    flat, sharded = handle.flat_param, handle.uses_sharded_strategy
    resharded = not sharded or flat.size() == flat._sharded_size
    data = getattr(flat, "_local_shard", flat.data)  # unset before the first pass
    if resharded and flat.dtype == data.dtype:
        data = flat.data  # it may have been moved
    rank, count = (handle.rank, handle.world_size) if sharded else (0, 1)
    group = handle.process_group if sharded else None
    shards: dict[Place, LocalShard] = {}
    for index, in_flat in enumerate(fsdp1.spans(flat)):
        name, module, _ = flat._param_infos[index]
        bounds = _bounds(in_flat.start, in_flat.stop - in_flat.start, data.numel(), count)
        start, stop = bounds[rank]
        first = max(in_flat.start - rank * data.numel(), 0)
        span = slice(first, first + stop - start)
        shard = LocalShard(flat._shapes[index], data[span], flat, group, bounds, None, span)
        if handle._use_orig_params:
            shard.owner, shard.span = flat._params[index], None
            now = shard.owner.data
            if now.dtype == data.dtype and resharded and now.numel() == stop - start:
                shard.local = now.view(-1)  # `.data = ...` reaches the flat parameter only later
        if summoned and not resharded and flat.dtype == data.dtype:
            shard.local = shard.local_slice(getattr(module, name).detach())
        shards[module, name] = shard
    yield from shards.items()
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        yield (module, name), shards[first_module, first_name]

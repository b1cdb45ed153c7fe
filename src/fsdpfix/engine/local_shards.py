"""Where each parameter's bytes are, under FSDP1, FSDP2 or neither, whoever did the sharding."""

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
    """A `meshes.Cut`, with the ranks that it divides a tensor among."""

    group: Any
    dim: int
    pieces: int

    def cut(self, whole: Tensor) -> Tensor:
        return meshes.chunk(whole, self.dim, self.group.size(), self.group.rank(), self.pieces)


@dataclass(eq=False)
class LocalShard:
    """This rank's part of one parameter."""

    shape: torch.Size  # of the whole
    local: Tensor  # writing to it changes the model
    owner: Any  # what an optimizer holds: the parameter, or FSDP1's flat one
    group: Any = None  # the ranks that hold the other parts; None if this is the whole
    bounds: tuple[tuple[int, int], ...] = ()  # each rank's start and stop along `dim`
    dim: int | None = None  # None stands for the flattened tensor
    span: slice | None = None  # where `local` lies in a flat `owner`
    # In place of `bounds` and `dim`, for a DTensor that is strided or cut along several axes.
    divisions: tuple[Division, ...] = ()  # in the order they are made; `group` is the last one's

    @classmethod
    def whole(cls, shape: torch.Size) -> "LocalShard":
        """The layout of a tensor that is not sharded."""
        return cls(shape, empty := torch.empty(shape, device="meta"), empty)

    @property
    def groups(self) -> tuple[Any, ...]:
        """Process groups that, taken in turn, reach every part once."""
        if self.divisions:
            return tuple(each.group for each in self.divisions)
        return () if self.group is None else (self.group,)

    @property
    def is_rank_local(self) -> bool:
        """Whether other ranks may hold something else under its name. A DTensor says what."""
        return rank_local.is_rank_local(self.owner) and not tensors.is_dtensor(self.owner)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.local.element_size()

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor shaped like the parameter."""
        if self.group is None:
            return whole.reshape(self.local.shape)
        if self.divisions:
            return _divided(whole, self.divisions)
        start, stop = self.bounds[self.group.rank()]
        if self.dim is None:
            return whole.reshape(-1)[start:stop]
        return whole.narrow(self.dim, start, stop - start)

    def locate(self, index: int) -> int | None:
        """Where an element of the flattened parameter is in the flattened `local`, if it is."""
        if self.divisions:
            held = [torch.arange(size, device="cpu") for size in self.shape]
            for each in self.divisions:
                held[each.dim] = each._replace(dim=0).cut(held[each.dim])
            at = 0
            for dim, places in enumerate(held):
                place = index // self.shape[dim + 1 :].numel() % self.shape[dim]
                if not (found := (places == place).nonzero()).numel():
                    return None
                at = at * len(places) + int(found)
            return at
        length = self.shape.numel() if self.dim is None else self.shape[self.dim]
        width = 1 if self.dim is None else self.shape[self.dim + 1 :].numel()
        start, stop = (0, length) if self.group is None else self.bounds[self.group.rank()]
        outer, rest = divmod(index, length * width)
        is_held = start <= rest // width < stop
        return (outer * (stop - start) - start) * width + rest if is_held else None

    def last_division(self) -> "LocalShard":
        """`local` as a plain range of what the divisions before the last have left to this rank."""
        *earlier, (group, dim, pieces) = self.divisions
        left = _divided(torch.empty(self.shape, device="meta"), earlier)
        shape = left.unflatten(dim, (pieces, left.size(dim) // pieces)).shape
        bounds = _chunks(shape[dim + 1], group.size())
        return LocalShard(shape, self.local, self.owner, group, bounds, dim + 1)

    def as_dtensor(self, local: Tensor) -> Tensor:
        """`local`, laid out like `owner`, which is a DTensor. It shares the storage."""
        return tensors.with_local(self.owner, local)


class Reader:
    """Finds the parts of a model. Give it each module, outermost first."""

    def __init__(self, in_gathered: bool) -> None:
        self.flat_groups: list[Any] = []  # FSDP1's process groups; the one that shards is last
        self.summoned = False  # inside FSDP1's `summon_full_params`
        self._in_gathered = in_gathered  # so the unsharded values are newer than the shards
        self._flat: dict[nn.Module, dict[str, LocalShard]] = {}
        self._shards: dict[int, Any] = {}  # by the `id` of an unsharded parameter
        self._known: dict[int, LocalShard] = {}
        self._axes: dict[tuple[int, int], Any] = {}

    def note_units(self, module: nn.Module) -> None:
        """Take in what `module` shards, if it is an FSDP1 wrapper or an FSDP2 unit."""
        if fsdp1.is_unit(module):
            self.flat_groups = self.flat_groups or [*fsdp1.process_groups(module)]
            for handle in fsdp1.handles(module):
                summoned = fsdp1.is_summoned(handle)
                self.summoned |= summoned
                for (holder, key), part in _flat_shards(handle, summoned):
                    self._flat.setdefault(holder, {})[key] = part
                self._shards[id(handle.flat_param)] = None
        elif fsdp2.is_unit(module):
            for group in fsdp2.groups_of(module):
                for param in () if group.is_sharded else group.fsdp_params:
                    registered = param._module_info.module._parameters.get(
                        param._module_info.param_name
                    )
                    self._shards[id(registered)] = param.sharded_param
        for name, child in modules.children(module):
            if name.startswith(modules.HOLDER):
                self._note_holder(child)

    def _note_holder(self, child: nn.Module) -> None:
        """Its parameters count as being where they were before `fsdp1.uncalled` moved them."""
        for holder in wrappers.layers(child):
            self.note_units(holder)
        for (module, attribute), key in holder.keys.items():
            self._flat.setdefault(module, {})[attribute] = self.table(holder, "")[key]

    def flat_shards(self, module: nn.Module) -> dict[str, LocalShard]:
        """Those of `table` that FSDP1 has flattened."""
        return self._flat.get(module, {})

    def table(self, module: nn.Module, prefix: str) -> dict[str, LocalShard]:
        """The parts of the module's own parameters."""
        flat = self.flat_shards(module)
        found = {}
        for key, param in module._parameters.items():
            if key in flat:
                found[key] = flat[key]
            elif param is not None and self._shards.get(id(param), param) is not None:
                if id(param) not in self._known:
                    self._known[id(param)] = self._part(param, prefix + key)
                found[key] = self._known[id(param)]
        return found | flat

    def _part(self, registered: Any, name: str) -> LocalShard:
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
        cuts = {
            axis: Division(self._group(mesh, axis), dim, pieces)
            for axis, dim, pieces in meshes.cuts(param)
        }
        is_newer = self._in_gathered and registered is not param and bool(cuts)
        whole = tensors.local(registered).detach() if is_newer else local
        if is_newer and whole.dtype == local.dtype and not subclasses.is_wrapper(whole):
            # FSDP2 has gathered along its own axes, which come first, and not along the others.
            axes = mesh.ndim - (
                registered.device_mesh.ndim if tensors.is_dtensor(registered) else 0
            )
            local = _divided(whole, [each for axis, each in cuts.items() if axis < axes])
        if not cuts:
            return LocalShard(shape, local, param)
        *earlier, (group, dim, pieces) = divisions = tuple(cuts.values())
        if earlier or pieces > 1:
            return LocalShard(shape, local, param, group, divisions=divisions)
        return LocalShard(shape, local, param, group, _chunks(shape[dim], group.size()), dim)

    def _group(self, mesh: Any, axis: int) -> Any:
        if (id(mesh), axis) not in self._axes:
            self._axes[id(mesh), axis] = mesh.get_group(axis)
        return self._axes[id(mesh), axis]


def _divided(whole: Tensor, divisions: Iterable[Division]) -> Tensor:
    for division in divisions:
        whole = division.cut(whole)
    return whole


def _chunks(size: int, count: int) -> tuple[tuple[int, int], ...]:
    return _bounds(0, size, -(-size // count), count)


def _bounds(offset: int, size: int, step: int, count: int) -> tuple[tuple[int, int], ...]:
    """How `count` chunks of `step` elements divide the `size` elements that begin at `offset`."""
    edges = [min(max(rank * step - offset, 0), size) for rank in range(count + 1)]
    return tuple(pairwise(edges))


def _flat_shards(handle: Any, summoned: bool) -> Iterator[tuple[Place, LocalShard]]:
    flat, sharded = handle.flat_param, handle.uses_sharded_strategy
    resharded = not sharded or flat.size() == flat._sharded_size
    data = getattr(flat, "_local_shard", flat.data)  # unset before the first pass
    if resharded and flat.dtype == data.dtype:
        data = flat.data  # it may have been moved
    rank, count = (handle.rank, handle.world_size) if sharded else (0, 1)
    group = handle.process_group if sharded else None
    found: dict[Place, LocalShard] = {}
    for index, whole in enumerate(fsdp1.spans(flat)):
        name, module, _ = flat._param_infos[index]
        bounds = _bounds(whole.start, whole.stop - whole.start, data.numel(), count)
        start, stop = bounds[rank]
        first = max(whole.start - rank * data.numel(), 0)
        span = slice(first, first + stop - start)
        part = LocalShard(flat._shapes[index], data[span], flat, group, bounds, None, span)
        if handle._use_orig_params:
            part.owner, part.span = flat._params[index], None
            now = part.owner.data
            if now.dtype == data.dtype and resharded and now.numel() == stop - start:
                part.local = now.view(-1)  # `.data = ...` reaches the flat one only later
        if summoned and not resharded and flat.dtype == data.dtype:
            part.local = part.cut(getattr(module, name).detach())
        found[module, name] = part
    yield from found.items()
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        yield (module, name), found[first_module, first_name]

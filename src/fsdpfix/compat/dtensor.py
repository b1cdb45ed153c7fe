"""Gaps in DTensor that training code meets."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from . import meshes, tensors


def cuts(dtensor: Any) -> list[int | None]:
    """For each axis of the mesh, the dimension that it shards, with or without a stride."""
    return [getattr(each, "dim", None) for each in dtensor.placements]


def cut(full: Tensor, dims: list[int | None], axes: Sequence[str], known: Sequence[Any]) -> Tensor:
    """`full`, sharded along `dims` on the `axes` of a `known` mesh, or else on one of as many.

    It stays whole if there is no such mesh.
    """
    named = (meshes.part(m, axes) for m in known if axes and set(axes) <= set(meshes.names(m)))
    mesh = next(chain(named, (m for m in known if m.ndim == len(dims))), None)
    if mesh is None:
        return full
    api = tensors.dtensor_api()
    whole = api.DTensor.from_local(full, mesh, [api.Replicate()] * mesh.ndim, run_check=False)
    placements = [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]
    return whole.redistribute(mesh, placements)  # from replicas, it takes no collective


def _replace(undo: ExitStack, table: dict[Any, Any], key: Any, value: Any) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value


def fill_gaps() -> Callable[[], None]:
    """Allow `_foreach_copy_`, as EMAs use it, and make Muon exact. The result undoes both."""
    undo, dispatcher = ExitStack(), tensors.dtensor_api().DTensor._op_dispatcher
    copy = torch.ops.aten._foreach_copy_.default
    if copy not in dispatcher._custom_op_handlers:
        _replace(undo, dispatcher._custom_op_handlers, copy, _copy_each)
    with suppress(ImportError, KeyError):
        muon = vars(importlib.import_module("torch.optim._muon"))
        whole = _on_whole(muon["_zeropower_via_newtonschulz"])
        _replace(undo, muon, "_zeropower_via_newtonschulz", whole)
    return undo.close


def adam_on_locals(cls: Any) -> dict[str, Any]:
    """Methods for a subclass of torch's Adam that make its step compute with local tensors."""

    def init_group(optimizer: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        result = cls._init_group(optimizer, group, *args, **kwargs)
        # The parameters, their gradients and each moment. The step counts are plain already.
        sharded = [each for each in args[:-1] if isinstance(each, list) and each]
        if not (kwargs or group["differentiable"]) and _laid_out_alike(sharded):
            for each in sharded:
                each[:] = map(attrgetter("_local_tensor"), each)
        return result

    return {"_init_group": init_group}


def _laid_out_alike(lists: list[list[Any]]) -> bool:
    try:
        layouts = [list(map(attrgetter("_spec.mesh", "_spec.placements"), each)) for each in lists]
    except AttributeError:  # a plain tensor
        return False
    return all(each == layouts[0] for each in layouts)


def _copy_each(op: Any, args: Any, kwargs: Any) -> None:
    for target, source in zip(args[0], args[1], strict=True):
        target.copy_(source, *args[2:], **kwargs)


def _on_whole(orthogonalise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It multiplies in bfloat16, so products of shards round differently: by 2% of a step."""

    def run(update: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not tensors.is_dtensor(update) or any(p.is_partial() for p in update.placements):
            return orthogonalise(update, *args, **kwargs)
        return tensors.shard_like(
            orthogonalise(tensors.full_tensor(update), *args, **kwargs), update
        )

    return run

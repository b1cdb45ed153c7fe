"""Gradient clipping for sharded, replicated and offloaded parameters together."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import fsdp1, tensors
from ..engine import optimizer_hook, rank_local, replaced
from ..errors import FsdpFixError
from .ranks import Ranks, current_device

# The device type to communicate on, followed by the process groups that a tensor is sharded over.
Sharding = tuple[Any, ...]

# A view of a flat parameter is a plain tensor, which does not know its process group.
_FLAT_SHARDINGS = WeakIdKeyDictionary()


def remember(model: nn.Module) -> None:
    """Note how the FSDP1 parameters of `model` are split over the ranks."""
    for unit in fsdp1.units(model):
        for handle in fsdp1.handles(unit):
            groups = [unit.process_group] if handle.uses_sharded_strategy else []
            for param in fsdp1.holders(handle):
                _FLAT_SHARDINGS[param] = (unit.compute_device.type, *groups)


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Like torch's: scale the gradients down to a total norm of `max_norm`, and return the norm.

    Every rank must call it. The norm is a plain tensor, the same on every rank. For an FSDP1
    model that `apply_fsdp1` did not wrap, pass the model in the place of its parameters.
    """
    if isinstance(parameters, nn.Module):
        remember(parameters)
        parameters = parameters.parameters()
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    params = replaced.current(params, "clip_grad_norm_")
    optimizer_hook.refuse_unsharded(params, "clip_grad_norm_")
    optimizer_hook.finish_reductions(params)
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise FsdpFixError(f"norm_type is {norm_type}. Give a positive number, or inf.")
    by_sharding: dict[Sharding, list[Tensor]] = defaultdict(list)
    by_placement: dict[Any, list[Tensor]] = {}  # a cache: asking a mesh for its groups is slow
    rank_locals: dict[Ranks, list[Tensor]] = defaultdict(list)  # parameters, by their model's ranks
    for param in params:
        if rank_local.is_rank_local(param) and not tensors.is_dtensor(param):
            rank_locals[rank_local.ranks_of(param)] += [param] if param.requires_grad else []
        elif fsdp1.is_flattened(param):
            # A rank that holds no slice of any gradient must still join the collective.
            by_sharding[_flat_sharding(param)] += [] if param.grad is None else [param.grad]
        elif (grad := param.grad) is not None:
            key, local = tensors.placement_and_local(grad)
            if key not in by_placement:
                by_placement[key] = by_sharding[_sharding_of(grad)]
            by_placement[key].append(local)
    batches = {where: _batches(grads) for where, grads in by_sharding.items()}
    norms = [_norm(grads, norm_type, *where) for where, grads in batches.items()]
    for ranks, trained in filter(itemgetter(1), rank_locals.items()):
        norms.append(_norm_of_rank_local(trained, norm_type, ranks))
        batches[(ranks,)] = _batches([param.grad for param in trained if param.grad is not None])
    if not norms:
        return torch.tensor(0.0)
    total = _combine(norms, norm_type, norms[0].device)
    if error_if_nonfinite and not total.isfinite():
        raise FsdpFixError(
            f"The total norm of the gradients is non-finite ({total.item()}), so they cannot be "
            "clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for batch in chain.from_iterable(batches.values()):
        tensors.multiply_(batch, scale.to(batch[0].device), foreach is not False)
    return total


def _flat_sharding(param: Tensor) -> Sharding:
    if param not in _FLAT_SHARDINGS:
        raise FsdpFixError(
            "clip_grad_norm_ was given shards of an FSDP1 model, which do not say what ranks hold "
            "the rest. Pass the wrapped model itself: clip_grad_norm_(model, max_norm)."
        )
    return _FLAT_SHARDINGS[param]


def _sharding_of(grad: Any) -> Sharding:
    if not tensors.is_dtensor(grad):
        return (grad.device.type,)
    mesh = grad.device_mesh
    axes = [axis for axis, placement in enumerate(grad.placements) if not placement.is_replicate()]
    return (mesh.device_type, *(mesh.get_group(axis) for axis in axes))


def _batches(grads: list[Tensor]) -> list[list[Tensor]]:
    """Group the non-empty gradients by device and dtype, as `foreach` kernels need them."""
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.numel():
            alike[grad.device, grad.dtype].append(grad)
    return list(alike.values())


def _norm(batches: list[list[Tensor]], order: float, device_type: str, *groups: Any) -> Tensor:
    """The norm of gradients that are sharded over `groups`."""
    device = current_device(device_type)
    norms = [torch.zeros((), device=device)]  # this rank's shards may all be empty
    for batch in batches:
        norms.append(_reduce(torch.stack(tensors.norms(batch, order)).float(), order))
    norm = _combine(norms, order, device)
    for group in groups:
        # An all-gather carries a NaN to every rank, which an all-reduce with MAX may not.
        per_rank = [torch.empty_like(norm) for _ in range(group.size())]
        dist.all_gather(per_rank, norm, group)
        norm = _combine(per_rank, order, device)
    return norm


def _norm_of_rank_local(params: list[Tensor], order: float, ranks: Ranks) -> Tensor:
    """The norm over every rank's own gradient of each parameter.

    A framework may have averaged those among some ranks. So equal norms of one parameter count
    once.
    """
    grads = [torch.zeros(1) if param.grad is None else param.grad for param in params]
    norms = torch.stack(
        [tensors.norms([grad], order)[0].float().to(ranks.device) for grad in grads]
    )
    table = norms.new_zeros(ranks.size, len(norms))
    table[ranks.position] = norms
    ranks.all_reduce(table)
    table = table.sort(0).values
    return _reduce(torch.cat([table[:1], table[1:] * (table[1:] != table[:-1])]), order)


def _combine(norms: list[Tensor], order: float, device: torch.device) -> Tensor:
    return _reduce(torch.stack([norm.to(device, torch.float32) for norm in norms]), order)


def _reduce(stacked: Tensor, order: float) -> Tensor:
    return stacked.max() if order == math.inf else torch.linalg.vector_norm(stacked, order)

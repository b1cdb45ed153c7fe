"""Access to FSDP1's private state, with one interface for every torch from 2.0."""

import functools
import importlib
from collections.abc import Callable
from itertools import accumulate, cycle
from typing import Any

import torch
from torch import nn

from ..errors import FsdpFixError
from . import modules, private_names, tensors

FLATTENED = {"_fsdp_flattened": True}  # the attribute that FSDP1 sets on each of its parameters
WAS_ASKED_NDIM = "_fsdpfix_was_asked_ndim"  # set on one whose shape the user's code has read


@functools.cache
def api() -> Any:
    """The module that holds `FullyShardedDataParallel`, or None if this torch has none."""
    if not torch.distributed.is_available():
        return None
    module = importlib.import_module("torch.distributed.fsdp")
    return module if hasattr(module, "FullyShardedDataParallel") else None


def is_unit(module: object) -> bool:
    return api() is not None and isinstance(module, api().FullyShardedDataParallel)


def units(model: nn.Module) -> list[Any]:
    """Every FSDP1 wrapper in `model`, the outermost first."""
    return list(filter(is_unit, modules.walk(model)))


def runtime() -> Any:
    return importlib.import_module("torch.distributed.fsdp._runtime_utils")


def handles(unit: Any) -> list[Any]:
    """The flat-parameter handles of one wrapper.

    Every use of a flat parameter starts here, so this also refuses a torch that lacks a private
    name.
    """
    attributes = vars(unit)  # FSDP1 forwards unknown attributes to what it wraps
    result = [
        handle for handle in attributes.get("_handles", [attributes.get("_handle")]) if handle
    ]
    private_names.require_fsdp1(unit, result)
    return result


def process_groups(unit: Any) -> tuple[Any, ...]:
    """The group that replicates, if sharding is hybrid, and then the group that shards."""
    replicas = vars(unit).get("_inter_node_pg")  # the strategy says NO_SHARD if there is one shard
    return (unit.process_group,) if replicas is None else (replicas, unit.process_group)


def spans(flat: Any) -> list[slice]:
    """Where each original parameter lies in the unsharded flat one."""
    numels = getattr(flat, "_numels_with_padding", flat._numels)  # torch 2.0 does not pad
    padding = getattr(flat, "_is_padding_mask", [False] * len(numels))
    entries = zip(accumulate(numels), numels, padding, strict=True)
    return [slice(end - numel, end) for end, numel, is_padding in entries if not is_padding]


def is_summoned(handle: Any) -> bool:
    """Whether `summon_full_params` or a state dict hook has unsharded the weights."""
    return handle._training_state.name == "SUMMON_FULL_PARAMS"


def skips_reshard_after_forward(strategy: Any) -> bool:
    """Whether a `ShardingStrategy` leaves weights unsharded from forward to backward."""
    return getattr(strategy, "name", "") in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")


def purge(unit: Any) -> None:
    """Free the unsharded weights of one unit, whether fsdpfix or plain torch wrapped it."""
    if ours := vars(unit).get("fsdpfix"):
        ours.purge()
        return
    for handle in handles(unit):
        if not handle.uses_sharded_strategy or not hasattr(handle.flat_param, "_local_shard"):
            continue  # nothing is unsharded under NO_SHARD, or before the first forward pass
        if unit.training_state.name == "FORWARD_BACKWARD" or is_summoned(handle):
            raise FsdpFixError(
                "purge_fsdp was called while FSDP1 is using the unsharded weights: inside a "
                "forward or backward pass, summon_full_params or gathered(). Call it afterwards."
            )
        allocated = not handle.needs_unshard()  # torch 2.0 refuses to free twice
        # Resharding points the parameters back at the flat one, which would undo `p.data = new`.
        if handle._use_orig_params and not getattr(handle, "_skipped_use_sharded_views", False):
            handle._writeback_orig_params()
        if "_handle" in vars(unit):  # from torch 2.1
            runtime()._reshard(unit, handle, allocated)
        else:
            runtime()._reshard(unit, [handle], [allocated])


def disown_summoned(handle: Any) -> None:
    """Keep the user's views of summoned weights valid after `summon_full_params`.

    FSDP1 frees the weights by shrinking their storage, so it is given another storage to shrink.
    """
    flat = handle.flat_param
    for name in "_full_param_padded", "_full_prec_full_param_padded":
        buffer = getattr(flat, name, None)
        if buffer is not None and tensors.shares_storage(buffer, flat):
            setattr(flat, name, stand_in := torch.empty_like(buffer))
            stand_in.untyped_storage().resize_(buffer.element_size())


def holders(handle: Any) -> list[nn.Parameter]:
    """What `parameters()` yields for one flat parameter: itself, or the originals."""
    return list(handle.flat_param._params) if handle._use_orig_params else [handle.flat_param]


def matrices(model: nn.Module) -> dict[int, str]:
    """For each of `holders` that holds a weight of several dimensions: its `id`, and the name of
    such a weight."""
    names: dict[int, str] = {}
    for handle in (handle for unit in units(model) for handle in handles(unit)):
        flat = handle.flat_param
        for holder, name, shape in zip(cycle(holders(handle)), flat._fqns, flat._shapes):
            if len(shape) > 1:
                names[id(holder)] = clean(name)
    return names


def is_flattened(param: torch.Tensor) -> bool:
    """Whether `param` is a flat parameter or a view of one."""
    return getattr(param, "_fsdp_flattened", False)


def in_summon(unit: Any) -> bool:
    """Whether the unit is inside `summon_full_params`."""
    return unit.training_state.name == "SUMMON_FULL_PARAMS"


def clean(name: str) -> str:
    """`name` without the steps that FSDP1 and checkpoint wrappers add, as in a state dict."""
    return name.replace(f"{modules.IN_FSDP1}.", "").replace(f"{modules.IN_CHECKPOINT}.", "")


def after_state_dict(module: nn.Module, hook: Callable[[dict[str, Any], str], None]) -> None:
    """Call `hook(state_dict, prefix)` once the module and its children have been saved."""
    public = getattr(module, "register_state_dict_post_hook", None)  # from torch 2.5
    (public or module._register_state_dict_hook)(lambda _, state, prefix, __: hook(state, prefix))


def shows_flat_parameters(model: nn.Module) -> bool:
    """Whether FSDP1 has hidden some original parameters, as `use_orig_params=False` does."""
    return any("_flat_param" in name for name, _ in model.named_parameters())

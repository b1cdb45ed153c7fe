"""What each pass does to many parameters at once.

A model may have thousands, so these loops make no Python call for a usual one.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import tensors
from .param import Param


def shards(params: Iterable[Param]) -> list[Any]:
    return [param.inner.sharded_param for param in params]


def trained(params: Iterable[Param]) -> list[Param]:
    return [param for param in params if param.inner.sharded_param.requires_grad]


def frozen(params: Iterable[Param]) -> list[Param]:
    return [param for param in params if not param.inner.sharded_param.requires_grad]


def with_grads(params: Iterable[Param]) -> list[Param]:
    """Those with a gradient that awaits reduction."""
    return [
        param
        for param in params
        if getattr(getattr(param.inner, "_unsharded_param", None), "grad", None) is not None
        or getattr(param.inner, "unsharded_accumulated_grad", None) is not None
    ]


def have_alike_grads(params: Sequence[Param]) -> bool:
    """Whether each one's gradient is all in `.grad`, and they have one dtype."""
    summed = [getattr(param.inner, "unsharded_accumulated_grad", None) is None for param in params]
    return all(summed) and len({p.inner._unsharded_param.grad.dtype for p in params}) == 1


def register_shards(params: Iterable[Param], state: Any) -> None:
    """Put the shards on the modules. `state` is torch's `ShardedState`."""
    for param in params:
        inner = param.inner
        inner.sharded_state = state
        if param.has_one_place:
            param.module._parameters[param.name] = inner.sharded_param
        else:
            inner._setattr_on_modules(inner.sharded_param)


def register_unsharded(params: Iterable[Param], state: Any) -> None:
    """Put the unsharded parameters on the modules, with their shards' `requires_grad`."""
    for param in params:
        inner = param.inner
        inner.sharded_state, full = state, inner._unsharded_param
        if full.requires_grad != inner.sharded_param.requires_grad:
            full.requires_grad_(inner.sharded_param.requires_grad)
        if param.has_one_place:
            param.module._parameters[param.name] = full
        else:
            inner._setattr_on_modules(full)


def watchable(params: Iterable[Param]) -> tuple[list[Param], list[Tensor], list[Tensor]]:
    """Those for which a write in the forward pass can be copied to the shard; their unsharded
    parameters; and the memory that each was all-gathered into."""
    plain = [param for param in params if not param.is_opaque]
    memory = [(param.output or param.make_output()).shaped for param in plain]
    return plain, [param.inner._unsharded_param for param in plain], memory


def changed(params: Iterable[Param]) -> list[Param]:
    """Those whose shards may have been moved, cast, replaced, untied or deleted."""
    shares_storage = tensors.shares_storage
    return [
        param
        for param in params
        if (shard := (inner := param.inner).sharded_param)
        is not param.module._parameters.get(param.name)
        or not shares_storage(shard._local_tensor, inner._sharded_param_data)
        or shard.dtype is not getattr(inner, "orig_dtype", None)
        or tensors.OUR_SHARD not in shard.__dict__
        or not (param.has_one_place or param.keeps_ties)
    ]


def all_gather_inputs(
    params: Sequence[Param], device: torch.device
) -> tuple[list[Tensor], torch.dtype]:
    """The flat, padded shards on `device`, and the dtype in which they travel."""
    flat = [param.inner._sharded_param_data for param in params]
    if params[0].inner.offload_to_cpu:
        flat = [each.to(device, non_blocking=True) for each in flat]
    dtypes = [p.inner.param_dtype or each.dtype for p, each in zip(params, flat, strict=True)]
    if len(set(dtypes)) == 1 and not any([param.packing for param in params]):  # noqa: C419
        return flat, dtypes[0]
    return [each.view(torch.uint8) for each in tensors.cast_each(flat, dtypes)], torch.uint8


def all_gather_outputs(params: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    """The flat, padded memory of the unsharded parameters, viewed as `dtype`."""
    flat = [param.output.flat for param in params]
    return [each if each.dtype is dtype else each.view(dtype) for each in flat]

"""Small operations on tensors, DTensors, streams and collectives, across torch versions."""

import copy
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import compress
from operator import attrgetter, is_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import meshes, subclasses

_C: Any = torch._C
TORCH: Any = torch.__version__  # compares with tuples
# Attributes that fsdpfix sets on tensors: see `mark_our_shard` and `quantization.packing`.
OUR_SHARD, PACKING = "_fsdpfix_shard", "_fsdpfix_packing"
_HAS_FOREACH_COPY = TORCH >= (2, 1)
_NOTHING, _is_profiling = nullcontext(), torch.autograd._profiler_enabled
_F = TypeVar("_F", bound=Callable[..., Any])


@functools.cache
def dtensor_api() -> Any:
    """The module that holds `DTensor`, `Shard` and `Replicate`: public from torch 2.5."""
    with suppress(ImportError):
        public = importlib.import_module("torch.distributed.tensor")
        if hasattr(public, "DTensor"):
            return public
    return importlib.import_module("torch.distributed._tensor")


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "placements")  # quicker than importing the class


def local(tensor: Any) -> Tensor:
    """A DTensor's local tensor, or any other tensor itself. It is not a copy."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def placement_and_local(tensor: Any) -> tuple[Hashable, Tensor]:
    """A key that is equal only for tensors that are laid out alike over the same ranks, and
    `local(tensor)`."""
    if (spec := getattr(tensor, "_spec", None)) is None:
        return tensor.device, tensor
    return (id(spec.mesh), *map(type, spec.placements)), tensor._local_tensor


def have_same_placements(one: Any, other: Any) -> bool:
    """Whether each rank holds the same slice of both DTensors."""
    same_ranks = one.device_mesh.mesh.tolist() == other.device_mesh.mesh.tolist()
    return same_ranks and one.placements == other.placements


def with_local(like: Any, tensor: Tensor) -> Tensor:
    """A DTensor laid out like `like`, around `tensor`, which may have another dtype and device."""
    spec = copy.copy(like._spec)
    spec.tensor_meta = spec.tensor_meta._replace(dtype=tensor.dtype)
    return type(like)(tensor, spec, requires_grad=False)


def from_local(tensor: Tensor, mesh: Any, placements: Sequence[Any], shape: torch.Size) -> Tensor:
    """A DTensor with the full shape `shape`, around the local `tensor`. No collective."""
    stride, made = torch.empty(shape, device="meta").stride(), dtensor_api().DTensor.from_local
    return made(tensor, mesh, placements, run_check=False, shape=shape, stride=stride)


def local_slice(full: Tensor, like: Any) -> Tensor:
    """The slice of `full` that this rank would hold of a DTensor laid out like `like`."""
    mesh = like.device_mesh
    for axis, dim, pieces in meshes.sharded_dims(like):
        full = meshes.chunk(full, dim, mesh.size(axis), mesh.get_local_rank(axis), pieces)
    return full


def shard_like(full: Tensor, like: Any) -> Tensor:
    """`full` as a DTensor laid out like `like`. No collective: each rank copies its own slice."""
    device = like.device_mesh.device_type if like.is_meta else like.device
    shard = torch.empty_like(like.detach(), dtype=full.dtype, device=device)
    local(shard).copy_(local_slice(full.detach(), like))
    return shard


def storage_key(tensor: Tensor) -> int:
    """A number that is equal for the views of one storage. Unlike `data_ptr()`, it works on
    meta."""
    return tensor.untyped_storage()._cdata


# These are mapped over thousands of tensors in each step. Being C functions, they run no Python.
shares_storage: Callable[[Tensor, Tensor], bool] = getattr(_C, "_is_alias_of", is_)
version: Callable[[Tensor], int] = attrgetter("_version")
requires_grad: Callable[[Tensor], bool] = attrgetter("requires_grad")


def has_no_data(tensor: Tensor) -> bool:
    """Whether it is on the meta device, or is a fake tensor."""
    return tensor.untyped_storage().device.type == "meta"


def is_packed(param: Tensor) -> bool:
    """Whether `param` must never be cast: it is quantised, whatever its dtype says, or it is the
    scales of an FP8 weight."""
    attributes = vars(param)
    if (
        PACKING in attributes
        or "bnb_quantized" in attributes
        or attributes.get("quant_state") is not None
    ):
        return True
    if "SCB" in attributes:
        return param.dtype == torch.int8
    return subclasses.is_wrapper(local(param)) and not param.requires_grad


def holds_values(param: Tensor) -> bool:
    """Whether `param` holds ordinary floating-point values, and not integers or quantised bytes."""
    return param.is_floating_point() and param.element_size() > 1 and not is_packed(param)


def outside_inference_mode() -> AbstractContextManager[Any]:
    """`no_grad`, and also out of inference mode, so that the tensors made inside can be used in
    training later."""
    if torch.is_inference_mode_enabled():
        return _outside_inference_mode()
    return torch.set_grad_enabled(False)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_functorch() -> bool:
    return _C._are_functorch_transforms_active()


# Older torch has no such function, and `bool()` is False.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def eager(function: _F) -> _F:
    """Keep `torch.compile` out of `function`."""
    compiler = getattr(torch, "compiler", None) or importlib.import_module("torch._dynamo")
    return cast(_F, compiler.disable(function))


def never_compile(function: Any) -> None:
    """Stop `torch.compile` from starting a graph in `function`, though not in what that calls.

    `disable(recursive=False)` does the same, but has dynamo look at the frame again on every call.
    """
    frames = importlib.import_module("torch._dynamo.eval_frame")
    getattr(frames, "skip_code", id)(function.__code__)


def mark_our_shard(param: Tensor) -> None:
    """Mark a shard that `apply_fsdp2` made, so that process-wide changes can tell it from other
    DTensors."""
    vars(param)[OUR_SHARD] = True


def is_our_shard(param: Tensor | None) -> bool:
    return param is not None and OUR_SHARD in vars(param)


def reduce_scatter(output: Tensor, full: Tensor, op: Any, group: Any, *async_op: bool) -> Any:
    """`reduce_scatter_tensor`, which newer torch renames."""
    dist = torch.distributed
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    try:
        return call(output, full, op, group, *async_op)
    except RuntimeError as error:
        if "not supported with async_op" not in str(error):  # by gloo in torch 2.2
            raise
    return call(output, full, op, group)


def all_gather(output: Tensor, shard: Tensor, group: Any, async_op: bool) -> Any:
    """`all_gather_into_tensor`, which newer torch renames."""
    dist = torch.distributed
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(output, shard, group=group, async_op=async_op)


def all_gather_each(outputs: list[Tensor], shards: list[Tensor], group: Any, async_op: bool) -> Any:
    """One coalesced all-gather of tensors of one dtype. Return its work, if `async_op`."""
    if group.size() == 1:
        for output, shard in zip(outputs, shards, strict=True):
            output.data.copy_(shard)
        return None
    if has_no_data(outputs[0]):
        # Fake tensors have no coalesced all-gather. Run a single one of the same total size.
        outputs, shards = ([e[0].new_empty(1).expand(sum(map(len, e)))] for e in (outputs, shards))
    if len(outputs) == 1:
        return all_gather(outputs[0], shards[0], group, async_op)
    options = torch.distributed.distributed_c10d.AllgatherOptions()
    options.asyncOp = async_op
    call = getattr(group, "all_gather_single_coalesced", None)
    work = (call or group.allgather_into_tensor_coalesced)(outputs, shards, options)
    if not async_op and work is not None:
        work.wait()
    return work if async_op else None


def current_stream(device: torch.device) -> Any:
    """The current stream. Passing the device matters: without it, CUDA spends most of the call on
    finding the current one."""
    return getattr(torch, device.type).current_stream(device)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    """A context that makes `stream` current, or does nothing for None. Newer streams are contexts
    themselves, which is quicker."""
    if stream is None or hasattr(stream, "__enter__"):
        return _NOTHING if stream is None else stream
    return getattr(torch, stream.device.type).stream(stream)


def profiled(label: str) -> AbstractContextManager[Any]:
    """`record_function` while a profiler runs. It would take time even when none does."""
    return torch.profiler.record_function(label) if _is_profiling() else _NOTHING


def full_tensor(shard: Any, device: torch.device | None = None) -> Tensor:
    """All-gather a DTensor into a new tensor on `device`, by default that of its shard. The shard
    may be offloaded to the CPU."""
    mine = subclasses.moved(local(shard), shard.device_mesh.device_type)
    if subclasses.is_wrapper(mine) or any(at.is_partial() for at in shard.placements):
        full = cast(Any, with_local(shard, mine)).full_tensor()
    else:  # torch's `full_tensor` refuses an uneven strided shard on 2.11, and float8 on gloo
        full = meshes.joined(mine, shard)
    return subclasses.moved(full, device or shard.device, copy=True)


def norms(batch: list[Tensor], order: float) -> list[Tensor]:
    """The norm of each of `batch`, which share a device and a dtype, in at least float32."""
    if batch[0].dtype in (torch.float32, torch.float64):
        return list(torch._foreach_norm(batch, order))
    with suppress(TypeError):  # older torch takes no dtype
        return list(torch._foreach_norm(batch, order, dtype=torch.float32))
    return [torch.linalg.vector_norm(tensor, order, dtype=torch.float32) for tensor in batch]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, in one `foreach` kernel for each dtype."""
    if not _HAS_FOREACH_COPY:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    dtypes = [source.dtype for source in sources]
    for dtype in (kinds := set(dtypes)):  # with mixed dtypes, torch copies one tensor at a time
        wanted = [kind is dtype for kind in dtypes]
        pair = (list(compress(batch, wanted)) for batch in (targets, sources))
        torch._foreach_copy_(*(pair if len(kinds) > 1 else (targets, sources)))


def cast_each(batch: list[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Like `Tensor.to` for each, in one `foreach` kernel for each pair of dtypes."""
    casts, by_dtype = list(batch), defaultdict(list)
    for at, dtype in enumerate(dtypes):
        if batch[at].dtype is not dtype:
            casts[at] = torch.empty_like(batch[at], dtype=dtype)
            by_dtype[dtype].append(at)
    for alike in by_dtype.values():
        copy_each([casts[at] for at in alike], [batch[at] for at in alike])
    return casts


def clone_each(batch: list[Any]) -> list[Tensor]:
    """A copy of each tensor, in a few kernels for all of them."""
    return list(torch._foreach_mul(batch, 1)) if batch else []


def flatten(batch: list[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(batch)


def add_each(targets: list[Tensor], others: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, others)


def zero_each(batch: list[Tensor]) -> None:
    if batch := list(filter(Tensor.numel, batch)):
        torch._foreach_zero_(batch)


def make_zeros_negative(batch: list[Tensor]) -> None:
    """Turn 0.0 into -0.0 in place, and change no other value. Adding 0.0 makes either zero
    positive, so that is done between two negations."""
    if batch := list(filter(Tensor.numel, batch)):
        torch._foreach_neg_(batch)
        torch._foreach_add_(batch, 0.0)
        torch._foreach_neg_(batch)


def multiply_(batch: list[Tensor], factor: Tensor, fused: bool) -> None:
    """Multiply each tensor in place. `fused` allows a `foreach` kernel."""
    if fused and TORCH >= (2, 1):
        torch._foreach_mul_(batch, factor)
        return
    for tensor in batch:
        tensor.mul_(factor)


class ConstantDraws(TorchDispatchMode):
    """Every random tensor holds one small value, so a shard draws what the full tensor would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.fill_(0.01) if torch.Tag.nondeterministic_seeded in func.tags else result

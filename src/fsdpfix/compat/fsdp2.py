"""Calling `fully_shard` and reading its state, with one interface for every torch that has it."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
from torch import nn

from ..errors import FsdpFixError
from . import autograd, meshes, modules, private_names, subclasses
from .tensors import dtensor_api, from_local, local, with_local


@functools.cache
def api() -> Any:
    """The module that holds `fully_shard` and its policies, or None before torch 2.4."""
    for name in "torch.distributed.fsdp", "torch.distributed._composable.fsdp":
        with suppress(ImportError):
            module = importlib.import_module(name)
            if hasattr(module, "FSDPModule"):
                return module
    return None


def keywords() -> list[str]:
    """The keyword arguments of this torch's `fully_shard`."""
    if api() is None:
        raise FsdpFixError(
            f"torch {torch.__version__} has no FSDP2, which came in 2.4. "
            "Use fsdpfix.apply_fsdp1, or upgrade torch."
        )
    return list(inspect.signature(api().fully_shard).parameters)[1:]


@functools.cache
def takes(dtype: torch.dtype, mesh: Any) -> bool:
    """Whether this FSDP2 can shard a parameter of `dtype`. Older versions make each new shard
    require grad, even a frozen one, and so refuse integers."""
    if dtype.is_floating_point or dtype.is_complex:
        return True
    dummy = nn.Module()
    dummy.weight = nn.Parameter(torch.empty(1, dtype=dtype, device="meta"), requires_grad=False)
    try:
        api().fully_shard(dummy, mesh=mesh)
    except RuntimeError:
        return False
    return True


def is_unit(module: object) -> bool:
    return api() is not None and isinstance(module, api().FSDPModule)


def is_stock_unit(module: Any) -> bool:
    """Whether `module` is a unit that plain `fully_shard` made, and not fsdpfix."""
    return is_unit(module) and "_pre_backward" not in vars(state_of(module))


def is_managed(module: nn.Module) -> bool:
    """Whether `module` is an FSDP2 unit, or is inside one."""
    return "_fsdp_use_orig_params" in vars(module)


def state_of(module: Any) -> Any:
    return module._get_fsdp_state()


def groups_of(module: nn.Module) -> list[Any]:
    """The unit's `FSDPParamGroup`s. It has none if it owns no parameter."""
    state = state_of(module)
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def model_mesh(inner: Any) -> Any:
    """The mesh on which tensor or expert parallelism splits the `FSDPParam`, or None."""
    if not inner.is_dtensor:
        return None
    return (getattr(inner, "_tp_spec", None) or inner._unsharded_dtensor_spec).mesh


def dim_of(inner: Any) -> int:
    """The dimension along which FSDP2 shards the `FSDPParam`."""
    return getattr(getattr(inner, "fsdp_placement", None), "dim", 0)  # always 0 before torch 2.6


def local_slice(inner: Any, unsharded: Any) -> torch.Tensor:
    """The slice of `unsharded` that is this rank's shard of the `FSDPParam`."""
    info, data = inner.mesh_info, local(unsharded)
    return meshes.chunk(data, dim_of(inner), info.shard_mesh_size, info.shard_mesh_rank)


def purge(module: Any) -> None:
    """Free the unsharded parameters of one unit, whether fsdpfix or plain torch sharded it."""
    module.reshard()
    for group in groups_of(module):
        if ours := getattr(group, "fsdpfix", None):
            ours.purge()


@contextmanager
def setting(target: Any, **values: Any) -> Iterator[None]:
    """Replace attributes for the length of the block."""
    before = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)


def probe(kwargs: dict[str, Any]) -> None:
    """Shard a throwaway module, so that bad arguments or an unsupported torch fail before the model
    is changed."""
    dummy = nn.Linear(1, 1, bias=False, device="meta")
    if getattr(policy := kwargs.get("mp_policy"), "param_dtype_override_fn", None):
        # The user's function may know only the model's own parameters.
        plain = dataclasses.replace(cast(Any, policy), param_dtype_override_fn=None)
        kwargs = {**kwargs, "mp_policy": plain}
    try:
        api().fully_shard(dummy, **kwargs)
    except (ValueError, TypeError, AssertionError, AttributeError, NotImplementedError) as error:
        raise FsdpFixError(f"fully_shard rejects fsdp_kwargs: {error}. Correct them.") from error
    private_names.require_fsdp2(dummy)


def shard(
    module: nn.Module, stand_ins: Mapping[nn.Parameter, nn.Parameter], kwargs: dict[str, Any]
) -> dict[nn.Parameter, nn.Parameter]:
    """Make `module` a unit that owns only the keys of `stand_ins`. Return the shard of each.

    `fully_shard` moves all of a unit's full parameters to the device, where they stay for as long
    as anyone refers to them. So it is given their stand-ins, which are usually on meta, and the
    caller fills the shards.
    """
    before = [place for place in modules.places(module) if place[2] in stand_ins]
    mesh = kwargs["mesh"]
    # A dtype that this torch refuses is sharded as float32, and the shard is cast back below.
    integers = {p: like.dtype for p, like in stand_ins.items() if not takes(like.dtype, mesh)}
    stand_ins = {**stand_ins, **{p: on_meta(p, stand_ins[p].float()) for p in integers}}
    # The user's functions are asked about the real parameters, and answer for their stand-ins.
    if choose := kwargs.get("shard_placement_fn"):
        placements = {
            id(stand_in): choose(param if param.shape == stand_in.shape else stand_in)
            for param, stand_in in stand_ins.items()
            # A frozen tensor subclass can be sharded only by rows, which is the default.
            if param.requires_grad or not subclasses.is_wrapper(stand_in)
        }
        kwargs = {**kwargs, "shard_placement_fn": lambda param: placements.get(id(param))}
    if override := getattr(kwargs.get("mp_policy"), "param_dtype_override_fn", None):  # torch 2.16
        dtypes = {id(stand_in): override(param) for param, stand_in in stand_ins.items()}
        by_stand_in: Any = {"param_dtype_override_fn": lambda param: dtypes[id(param)]}
        kwargs = {**kwargs, "mp_policy": dataclasses.replace(kwargs["mp_policy"], **by_stand_in)}
    for table, name, param in before:
        table[name] = stand_ins[param]
    try:
        with _matching_layout(type(module)):
            _fully_shard(module, set(stand_ins.values()), kwargs)
    except BaseException:
        for table, name, param in before:
            table[name] = param
        raise
    for table, name, param in before:
        autograd.share_hooks(param, table[name])
    shards = {param: table[name] for table, name, param in before}
    for param, dtype in integers.items():
        cast_local = with_local(shards[param], local(shards[param]).to(dtype))
        torch.utils.swap_tensors(shards[param], nn.Parameter(cast_local, False))
    return shards


def on_meta(param: Any, like: torch.Tensor, split: Any = None) -> nn.Parameter:
    """A stand-in for `param` on meta, with the shape and dtype of `like`. With `split`, it is a
    DTensor with that mesh and those placements."""
    empty = torch.empty(like.shape, dtype=like.dtype, device="meta")
    if split is not None:
        mesh = split.mesh
        for axis, dim, pieces in meshes.sharded_dims(split, like.ndim):
            empty = meshes.chunk(empty, dim, mesh.size(axis), mesh.get_local_rank(axis), pieces)
        empty = from_local(empty.contiguous(), mesh, split.placements, like.shape)
    stand_in: Any = nn.Parameter(empty, param.requires_grad)
    if getattr(param, "_has_grad_dtype_override", False):
        stand_in.grad_dtype = param.grad_dtype
    return stand_in


def _fully_shard(module: nn.Module, params: set[nn.Parameter], kwargs: dict[str, Any]) -> None:
    """`fully_shard`, leaving out all of the module's parameters but `params`."""
    if "ignored_params" in keywords():  # from torch 2.7
        others = {param for _, _, param in modules.places(module)} - params
        api().fully_shard(module, ignored_params=others, **kwargs)
        # torch leaves these off a module whose parameters are all ignored, but transformers and
        # dynamo read them.
        for inner in modules.walk(module):
            vars(inner).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
        return
    with modules.exposing_only(module, params.__contains__):
        api().fully_shard(module, **kwargs)


@contextmanager
def _matching_layout(cls: type) -> Iterator[None]:
    """Let `fully_shard` take a class such as `class M(ABC, nn.Module)`.

    It changes a module's class to one derived from `(FSDPModule, cls)`, which Python allows only if
    both take their memory layout from the same base. Where they do not, `fully_shard` sees inside
    this block an `FSDPModule` that derives from the base of `cls`.
    """
    base: Any = cls
    while base.__dictoffset__:
        base = base.__base__
    if base is object:
        yield
        return
    mixin = api().FSDPModule
    namespace = inspect.unwrap(api().fully_shard).__globals__
    namespace["FSDPModule"] = type(mixin.__name__, (base, mixin), {})
    try:
        yield
    finally:
        namespace["FSDPModule"] = mixin


def placement_with_fallback(choose: Any, shards: int) -> Any:
    """Wrap a `shard_placement_fn`, so that a dimension that does not divide becomes `Shard(0)`."""

    def place(param: nn.Parameter) -> Any:
        placement = choose(param)
        if placement is None:
            return None
        if not isinstance(placement, dtensor_api().Shard):
            raise FsdpFixError(
                f"shard_placement_fn returned {placement!r} for a parameter of shape "
                f"{tuple(param.shape)}. Return Shard(dim) or None."
            )
        fits = -param.ndim <= placement.dim < param.ndim and not param.size(placement.dim) % shards
        return placement if fits else dtensor_api().Shard(0)

    return place


def places_shards() -> bool:
    """Whether `fully_shard` takes a `shard_placement_fn`, as it does from torch 2.6."""
    return api() is not None and "shard_placement_fn" in keywords()


def shard_dim(shape: Sequence[int], shards: int) -> int:
    """The dimension along which to shard a parameter of the root unit, unless the user chooses.

    FSDP2 pads dimension 0 to a multiple of the ranks. On 512 ranks that would make a `lora_A` of 16
    rows 32 times its size, in a unit that stays unsharded all through the step.
    """
    return int(len(shape) > 1 and 2 * shape[0] <= shards and shape[1] % shards == 0)

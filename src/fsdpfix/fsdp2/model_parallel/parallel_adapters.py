"""Adapters on the layers that tensor or expert parallelism splits between ranks.

A LoRA factor is split like the dimension of the base weight that it shares. PEFT does that for
transformers' column-wise and row-wise layers. This file does it for torch's, and for experts. A
replicated factor stays a full tensor, and is split only for the length of each call.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp2, meshes, modules, tensors
from ...engine import methods, rank_local
from ...engine.arguments import Arguments
from ...errors import FsdpFixError
from ...planning import tree
from ...quantization import shards
from . import styles
from .mesh_info import MeshInfo, Split

_SPLITS, _HOOKED = "_fsdpfix_splits", "_fsdpfix_hooked"
TOO_LATE = (
    "Expert-parallel experts that had no adapter cannot get their first once the model is sharded. "
    "Add it before apply_fsdp2."
)
_REMEDY = (
    "Use plain LoRA there, leave that layer out of the adapter or of the parallel plan, or shard "
    "with FSDP alone."
)


@dataclass
class ParallelParams:
    """What `find` has found. Nothing is changed before `install`."""

    mesh_info: MeshInfo
    splits: dict[nn.Parameter, Split] = field(default_factory=dict)  # of each split parameter
    # For each factor that PEFT has made as a plain tensor, in the shape of this rank's slice.
    full_shapes: dict[nn.Parameter, torch.Size] = field(default_factory=dict)
    changes: list[Callable[[], object]] = field(default_factory=list)


def find(model: nn.Module, mesh_info: MeshInfo, skip: Callable[[Tensor], bool]) -> ParallelParams:
    """Find how each parameter is split. Refuse an adapter that would compute something else on a
    split layer than on a full one."""
    parallel = ParallelParams(mesh_info)
    if not mesh_info.model_meshes:
        return parallel
    for name, module in model.named_modules():
        for key, param in modules.own_parameters(module).items():
            split = mesh_info.split(param) or vars(module).get(_SPLITS, {}).get(key)
            if split and not skip(param):
                parallel.splits[param] = split
        parallel.changes += styles.repairs(name, module)
    for name, layer in model.named_modules():
        if tree.is_adapter_layer(layer) and "base_layer" in modules.own_children(layer):
            base = tree.base_layer(layer)
            target = getattr(layer, "parameter_name", None)
            weight = modules.own_parameters(base).get(target or "weight")
            if weight in parallel.splits and meshes.sharded_dims(
                parallel.splits[weight], weight.ndim
            ):
                (_on_experts if target else _on_layer)(parallel, name, layer, weight)
    return parallel


def _on_layer(parallel: ParallelParams, name: str, layer: Any, weight: nn.Parameter) -> None:
    base, split = tree.base_layer(layer), parallel.splits[weight]
    style, is_dora = styles.of(base), any(getattr(layer, "use_dora", {}).values())
    is_variant = is_dora or getattr(layer, "lora_variant", None) or hasattr(layer, "lora_E")
    is_lora = "lora_dropout" in modules.own_children(layer) and not is_variant
    ends = [getattr(style, key, None) for key in ("input_layouts", "output_layouts")]
    if all(map(_is_replicate, ends)) and not is_dora:
        return  # its input and its output are full tensors
    refusal = FsdpFixError(
        f"{name} is split by tensor parallelism, and its adapter ({type(layer).__module__}) "
        f"cannot be. {_REMEDY}"
    )
    if len(modules.places(layer)) == len(modules.places(base)):
        return  # its adapters have been deleted
    if not is_lora:
        raise refusal
    if isinstance(base, nn.Embedding):  # PEFT has split the factors, or they give the full output
        if (layer.in_features, layer.out_features) != weight.shape:
            raise FsdpFixError(
                f"{name} was split before it got its adapter. Add the adapter first."
            )
        return
    for adapter, first in layer.lora_A.items():
        second = layer.lora_B[adapter]
        if _HOOKED in vars(first) or {first.weight, second.weight} & parallel.splits.keys():
            continue  # by PEFT, or by the user's own plan
        if style or not isinstance(base, nn.Linear) or not any(modules.dtensor_hooks(base)):
            raise refusal
        shapes = (first.out_features, weight.size(1)), (weight.size(0), second.in_features)
        for param, shape, dim in zip((first.weight, second.weight), shapes, (1, 0), strict=True):
            parallel.splits[param] = own = _moved(split, weight.ndim, {dim: (dim, 1)})
            if param.shape != shape:  # PEFT has sized it by the base's local tensor
                parallel.full_shapes[param] = torch.Size(shape)
                on_meta = fsdp2.on_meta(param, torch.empty(shape, device="meta"), own)
                if param.shape != tensors.local(on_meta).shape:
                    raise FsdpFixError(
                        f"PEFT sized the adapter of {name} for one FSDP shard. After "
                        "parallelize_module, add the adapter before fully_shard or apply_fsdp2."
                    )
        if second.bias is not None:
            parallel.splits[second.bias] = parallel.splits[second.weight]
            if second.weight in parallel.full_shapes:
                parallel.full_shapes[second.bias] = weight.shape[:1]
        parallel.changes.append(partial(_share_hooks, layer, base, first, second))


def _is_replicate(placement: Any) -> bool:
    return isinstance(placement, tensors.dtensor_api().Replicate)


def _moved(split: Split, ndim: int, dims: dict[int, tuple[int, int]]) -> Split:
    """A factor's split, from its weight's. For each dimension of the weight that the factor shares,
    `dims` has the factor's dimension, and into how many strided pieces that falls."""
    placements = [tensors.dtensor_api().Replicate()] * split.mesh.ndim
    for axis, dim, pieces in meshes.sharded_dims(split, ndim):
        if dim in dims:
            placements[axis] = meshes.shard(dims[dim][0], pieces * dims[dim][1])
    return Split(split.mesh, tuple(placements))


def _share_hooks(layer: Any, base: Any, first: Any, second: Any) -> None:
    """The factors take the base's input and give its output, and pass a DTensor between them."""
    before, after = modules.dtensor_hooks(base)
    for hook in before:
        first.register_forward_pre_hook(hook)
    for hook in after:
        second.register_forward_hook(hook)
    vars(first)[_HOOKED] = True
    layer.in_features = first.in_features = base.in_features
    layer.out_features = second.out_features = base.out_features


def _on_experts(parallel: ParallelParams, name: str, layer: Any, weight: nn.Parameter) -> None:
    """PEFT's `lora_A` is (experts x rank, in), and its `lora_B` is (out, rank x experts)."""
    if weight.ndim != 3 or "lora_A" not in modules.own_children(layer):
        raise FsdpFixError(
            f"{name}.{layer.parameter_name} is split by tensor parallelism. Adapt that layer with "
            "target_modules; target_parameters is for stacks of experts."
        )
    if fsdp2.is_unit(base := tree.base_layer(layer)) and not fsdp2.is_stock_unit(base):
        raise FsdpFixError(TOO_LATE)
    into, out = (1, 2) if _is_transposed(layer) else (2, 1)
    for adapter, first in layer.lora_A.items():
        pairs = (
            (first, {0: (0, 1), into: (1, 1)}),
            (layer.lora_B[adapter], {0: (1, layer.r[adapter]), out: (0, 1)}),
        )
        for factor, dims in pairs:
            parallel.splits[factor.weight] = _moved(parallel.splits[weight], 3, dims)
    run = partial(_run_on_own_experts, parallel.mesh_info)
    parallel.changes.append(partial(methods.wrap_once, layer, "forward", run, "cuts"))


def _is_transposed(layer: nn.Module) -> bool:
    return getattr(tree.base_layer(layer), "is_transposed", False)


def install(model: nn.Module, parallel: ParallelParams) -> None:
    """Hook the layers, and make DTensors of the factors that are one rank's slice."""
    for change in parallel.changes:
        change()
    for table, key, param in modules.places(model) if parallel.full_shapes else ():
        if shape := parallel.full_shapes.get(param):
            split = parallel.splits.pop(param)
            local = param.detach()  # this moves it to the mesh's device, unless it is on meta
            full = tensors.from_local(local, split.mesh, split.placements, shape)
            table[key] = nn.Parameter(full, param.requires_grad)
            parallel.splits[table[key]] = split


def split_during_calls(
    model: nn.Module, parallel: ParallelParams, is_replicated: Callable[[Tensor], bool]
) -> None:
    """Split each replicated parameter while its layer runs. Call it before they are made full."""
    for node in tree.build(model).walk() if parallel.splits else ():
        own = modules.own_parameters(node.core).items()
        if found := {
            key: parallel.splits[p] for key, p in own if p in parallel.splits and is_replicated(p)
        }:
            vars(node.core)[_SPLITS] = vars(node.core).get(_SPLITS, {}) | found
            # A layer may read its factors, and never call the module that holds them.
            layers = (up.core for up in node.ancestors() if tree.is_adapter_layer(up.core))
            layers = (layer for layer in layers if tree.base_layer(layer) is not node.core)
            run = partial(_run_on_slices, parallel.mesh_info)
            methods.wrap_once(next(layers, node.core), "forward", run, "cuts")


def adopt(model: nn.Module, mesh_info: MeshInfo, owned: Container[int]) -> None:
    """Take in adapters that came after sharding, as replicated. `owned` has the shards' ids."""
    parallel = find(model, mesh_info, rank_local.is_rank_local)
    install(model, parallel)
    split_during_calls(model, parallel, lambda param: id(param) not in owned)
    if new := {p for p in parallel.splits if tensors.is_dtensor(p) and id(p) not in owned}:
        shards.make_full(model, new.__contains__)


def _run_on_slices(mesh_info: MeshInfo, layer: nn.Module, method: Any, call: Arguments) -> Any:
    with _shown(mesh_info, modules.walk(layer), lambda tensor: tensor):
        return call.run(method)


def _run_on_own_experts(mesh_info: MeshInfo, layer: Any, method: Any, call: Arguments) -> Any:
    """PEFT adds the factors' product to the weight, which the experts take as a plain tensor."""
    base, factors = tree.base_layer(layer), [*layer.lora_A.values(), *layer.lora_B.values()]
    with ExitStack() as stack:
        stack.enter_context(_shown(mesh_info, factors, _to_local))
        stack.enter_context(_shown(mesh_info, [base], _to_weight, layer.parameter_name))
        count = layer.get_param().size(0)
        stack.enter_context(fsdp2.setting(layer, num_experts=count))
        if count == 1 and _is_transposed(layer):  # PEFT takes one expert for a linear layer
            delta = layer.get_delta_weight
            vars(layer)["get_delta_weight"] = lambda *args: delta(*args).T
            stack.callback(vars(layer).pop, "get_delta_weight")
        return call.run(method)


def _to_local(tensor: Any) -> Tensor:
    """The local tensor. A factor that is not split gets a partial gradient from each rank."""
    summed = tensors.dtensor_api().Partial()
    grads = [summed if _is_replicate(each) else each for each in tensor.placements]
    return tensor.to_local(grad_placements=grads)


def _to_weight(tensor: Any) -> Tensor:
    """An alias of the local tensor. PEFT's parametrisation writes to it, which must not count as an
    edit, and which autograd would refuse on a view."""
    return _to_local(tensor).clone() if tensor.requires_grad else tensors.local(tensor).data


@contextmanager
def _shown(
    mesh_info: MeshInfo,
    holders: list[nn.Module],
    then: Callable[[Any], Tensor],
    only: str | None = None,
) -> Iterator[None]:
    """Inside, `holders` have `then(dtensor)` in the place of each split parameter."""
    with ExitStack() as stack:
        for holder in holders:
            table, splits = modules.own_parameters(holder), vars(holder).get(_SPLITS, {})
            for key, param in list(table.items()):
                if param is None or only not in (None, key):
                    continue
                if tensors.is_dtensor(param) or (key in splits and type(param) is nn.Parameter):
                    stack.callback(_restore, holder, key, param)
                    dtensor = (
                        param
                        if tensors.is_dtensor(param)
                        else _split(param, splits[key], mesh_info)
                    )
                    table[key] = then(dtensor)
        yield


def _restore(holder: nn.Module, key: str, param: Tensor) -> None:
    modules.own_buffers(holder).pop(key, None)  # where a parametrisation leaves a plain tensor
    modules.own_parameters(holder)[key] = param


def _split(full: Tensor, split: Split, mesh_info: MeshInfo) -> Any:
    """This rank's slice as a DTensor. That takes no collective; its backward does."""
    replicas = [tensors.dtensor_api().Replicate()] * split.mesh.ndim
    found: Any = tensors.from_local(full, split.mesh, replicas, full.shape)
    if found.requires_grad and (scale := mesh_info.scale(split)) != 1:
        found.register_hook(lambda grad: grad * scale)
    return found.redistribute(placements=split.placements)

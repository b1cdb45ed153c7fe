"""Plain PEFT and torch calls that change weights: merging, adding an adapter, loading."""

import importlib
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from ..compat import modules, subclasses, tensors
from ..engine import attention, materializing, methods, optimizer_hook, peft_calls, rank_local
from ..engine.arguments import Arguments
from ..errors import REPLICATE, FsdpFixError
from ..planning.tree import adapter_param_ids, holds_adapters, is_adapter_layer
from ..quantization import bnb, fp8, packing, shards
from . import full_layer, rank_local_bases
from .model_parallel import parallel_adapters
from .runtime import ATTRIBUTE, Runtime

_SAVE_MERGED = "Use fsdpfix.save_merged(model, path) or fsdpfix.iter_merged_weights(model)"
_HOSTS_ADD = "add_adapter", "load_adapter", "load_lora_adapter"  # of transformers and diffusers


def install(runtime: Runtime) -> None:
    for module in runtime.units.model.modules():
        if ATTRIBUTE in vars(module):
            modules.before_load(module, _fit_to_shards)
            methods.wrap(module, "resize_token_embeddings", _resize)
            for name in () if holds_adapters(module) else _HOSTS_ADD:
                methods.wrap(module, name, partial(_add_by_host, runtime, name))
    for unit in runtime.units.by_module:  # `fully_shard` has given each a class named FSDP<name>
        made, own = type(unit), type(unit).__bases__[-1]
        if hasattr(unit, "parameter_name"):  # PEFT knows a ParamWrapper by its name
            made.__name__ = own.__name__
        elif hasattr(own, "save_config"):  # a diffusers pipeline writes both to its index
            made.__name__, made.__module__ = own.__name__, own.__module__
    _wrap_peft(runtime)


def _wrap_peft(runtime: Runtime) -> None:
    """Wrap the PEFT layers that the model has now. Calling it again takes in new ones."""
    attention.install(runtime.units.model)
    peft_calls.refuse_on_shards(runtime.units.model, _has_sharded_adapters, REPLICATE)
    for module in filter(holds_adapters, runtime.units.model.modules()):
        for name, hook in (_LAYER_HOOKS if is_adapter_layer(module) else _MODEL_HOOKS).items():
            methods.wrap_once(module, name, partial(hook, runtime, name), "unshards")


def _has_sharded_adapters(module: nn.Module) -> bool:
    """The unsharded parameters of `gathered` count too, as they have no gradients."""
    trained = [param for _, _, param in modules.places(module) if param.requires_grad]
    return any(tensors.is_dtensor(p) or optimizer_hook.HOOK.is_kept_for(p) for p in trained)


def _fit_to_shards(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Let `load_state_dict` take full tensors, as PEFT's loaders give it, and keep ties."""
    keys: dict[nn.Parameter, list[str]] = {}
    for name, param in nn.Module.named_parameters(module, remove_duplicate=False):
        value = state.get(prefix + name)
        if tensors.is_dtensor(value) and vars(module)[ATTRIBUTE].in_gathered:
            raise FsdpFixError(
                f"The state dict has a shard for {name}, but inside gathered() the model is "
                "unsharded. Load it outside the block."
            )
        if _is_for_subclass(param, value):
            state[prefix + name] = value = _packed_like(param, value, name)
        if tensors.is_dtensor(param) and torch.is_tensor(value) and value.shape == param.shape:
            keys.setdefault(param, []).append(prefix + name)
        for key, scale in bnb.saved_scales(prefix + name, param).items():
            if torch.is_tensor(given := state.get(key)) and given.cpu().equal(scale.cpu()):
                del state[key]  # torch would call it unexpected
    for param, names in keys.items():
        value = state[names[-1]]  # the one that a copying load ends with
        if not tensors.is_dtensor(value):
            value = tensors.shard_like(value, param)
        if len(names) > 1:  # `assign=True` would make a parameter of each name
            value = nn.Parameter(value.detach(), requires_grad=False)
        state.update(dict.fromkeys(names, value))


def _is_for_subclass(param: Any, value: Any) -> bool:
    """Whether `value` is a full tensor subclass, or plain values for a quantised subclass."""
    if not (tensors.is_dtensor(param) and torch.is_tensor(value)) or tensors.is_dtensor(value):
        return False
    how = packing.of(param)
    is_packed = bool(how.layout) if how else tensors.is_packed(param)
    return subclasses.is_wrapper(value) or (is_packed and value.is_floating_point())


def _packed_like(param: Any, value: Any, name: str) -> torch.Tensor:
    device = param.device_mesh.device_type if param.is_meta else param.device
    empty = subclasses.mapped(tensors.local(param), partial(torch.empty_like, device=device))
    shard = tensors.with_local(param, empty)
    vars(shard).update(vars(param))
    if reason := shards.write(shard, value):
        raise FsdpFixError(f"The state dict's {name} does not fit: {reason}. Quantise it alike.")
    return shard


def _resize(model: Any, method: Any, call: Arguments) -> Any:
    embedding = model.get_input_embeddings()
    rows = embedding.weight.size(0)
    wanted, multiple = call.get(0, "new_num_tokens") or rows, call.get(1, "pad_to_multiple_of") or 1
    if -(-wanted // multiple) * multiple != rows:
        raise FsdpFixError(
            "A sharded embedding cannot be resized. Call resize_token_embeddings before sharding."
        )
    return embedding


def _create(runtime: Runtime, name: str, tuner: nn.Module, method: Any, call: Arguments) -> Any:
    """A new adapter takes its shape from the base weight, and DoRA and PiSSA their values too."""
    target = call.get(2, "target")
    if any(fp8.COMPUTES_IN in vars(each) for each in modules.walk(target)) and (
        call.kwargs.get("parameter_name") or not fp8.is_plain_lora(call.get(0, "lora_config"))
    ):
        raise FsdpFixError(
            f"This adapter would read FP8 weights without their scales. {fp8.DEQUANTIZE}"
        )
    if (
        call.kwargs.get("parameter_name")
        and target in runtime.units.by_module
        and not is_adapter_layer(target)
    ):
        raise FsdpFixError(parallel_adapters.TOO_LATE)
    with _unsharded(target, runtime):
        return call.run(method)


def _combine(runtime: Runtime, name: str, tuner: nn.Module, method: Any, call: Arguments) -> Any:
    runtime.index.refresh()
    with _unsharded(tuner, runtime, only=adapter_param_ids(tuner)):
        return call.run(method)


def _add(runtime: Runtime, name: str, module: nn.Module, method: Any, call: Arguments) -> Any:
    if runtime.in_gathered:
        raise FsdpFixError(f"{name}() was called inside gathered(). Call it outside the block.")
    for config in (*call.args, *call.kwargs.values()):
        if hasattr(type(config), "peft_type"):
            rank_local_bases.check_config(module, config, runtime.ranks)
            _refuse_copy_of_unit(runtime, module, config)
    result = call.run(method)
    # `modules_to_save` makes deep copies, which are shards that no unit owns.
    owned = runtime.units.shard_ids()
    rank_local.refresh()
    _wrap_peft(runtime)
    parallel_adapters.adopt(runtime.units.model, runtime.mesh_info, owned)
    shards.make_full(
        runtime.units.model,
        lambda p: tensors.is_dtensor(p) and not (id(p) in owned or rank_local.is_rank_local(p)),
    )
    return result


def _refuse_copy_of_unit(runtime: Runtime, model: nn.Module, config: Any) -> None:
    """PEFT copies each of `modules_to_save`. FSDP2 refuses that for a unit, and the adapter would
    be left half added. If the model was sharded with such a copy, the unit is PEFT's wrapper."""
    ends = tuple(f".{name}" for name in getattr(config, "modules_to_save", None) or ())
    for name, module in model.named_modules() if ends else ():
        if f".{name}".endswith(ends):
            copied = modules.own_children(module).get("original_module", module)
            if not runtime.units.by_module.keys().isdisjoint(modules.walk(copied)):
                raise FsdpFixError(
                    f"modules_to_save would copy {name}, which FSDP has made a unit. Add this "
                    "adapter before sharding, or another that has the same modules_to_save."
                )


def _add_by_host(
    runtime: Runtime, name: str, module: nn.Module, method: Any, call: Arguments
) -> Any:
    """transformers and diffusers make a new PEFT tuner for each call that adds an adapter. It has
    none of our hooks, so it gets the one that it needs when it starts to inject."""
    base = None
    with suppress(ImportError):
        base = importlib.import_module("peft.tuners.tuners_utils").BaseTuner
    if base is None or runtime.in_gathered:
        return call.run(method)
    original, create = base.inject_adapter, "_create_and_replace"

    def inject(tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
        methods.wrap_once(tuner, create, partial(_create, runtime, create), "unshards")
        return original(tuner, *args, **kwargs)

    base.inject_adapter = inject
    try:
        return _add(runtime, name, module, method, call)
    finally:
        base.inject_adapter = original


def _delete(runtime: Runtime, name: str, module: Any, method: Any, call: Arguments) -> Any:
    runtime.index.deleted_adapter = True
    result = call.run(method)
    # A `PeftModel` keeps one name beside its tuner's list. If several stay active, PEFT leaves the
    # deleted one there, and the next forward pass raises a KeyError.
    deleted = call.get(0, "adapter_name")
    if hasattr(type(module), "get_base_model") and module.active_adapter == deleted:
        module.active_adapter = next(iter(module.active_adapters), module.active_adapter)
    return result


def _resize_ranks(
    runtime: Runtime, name: str, tuner: nn.Module, method: Any, call: Arguments
) -> Any:
    """PEFT's own loader calls it for a pruned AdaLoRA adapter."""
    adapter = call.get(1, "adapter_name")
    if any(key == adapter and tensors.is_dtensor(p) for _, key, p in modules.places(tuner)):
        raise FsdpFixError(
            f"PEFT would replace the sharded parameters of the pruned adapter {adapter!r} with "
            "smaller ones. Use fsdpfix.load_adapter."
        )
    return call.run(method)


def _refuse_unload(runtime: Runtime, name: str, *unused: Any) -> NoReturn:
    raise FsdpFixError(
        f"{name}() would take FSDP's units out of the sharded model. {_SAVE_MERGED}; to go on with "
        "this model, use merge_adapter() or disable_adapter()."
    )


def _merge(runtime: Runtime, name: str, layer: nn.Module, method: Any, call: Arguments) -> Any:
    if attention.runs_on_copies(layer):
        return call.run(method)
    if runtime.state.in_pass:
        raise FsdpFixError(
            f"PEFT tried to {name} an adapter during a forward pass, as it does when a merged "
            "adapter is disabled. That would change the unsharded weight, and never reach the "
            "shards. Call unmerge_adapter() before disable_adapter()."
        )
    if fp8.adapted(layer):
        raise FsdpFixError(
            f"PEFT would {name} into an FP8 weight without regard to its scales. {_SAVE_MERGED}."
        )
    own = [param for _, _, param in modules.places(layer)]
    # An adapter added since the last step still differs between ranks. A nested call has no shard.
    if any(map(tensors.is_dtensor, own)) and not runtime.units.replicated.knows(own):
        runtime.index.refresh()
    with _unsharded(layer, runtime):
        materializing.refuse(materializing.unset_in(layer))
        return call.run(method)


_MODEL_HOOKS: dict[str, Any] = {
    "_create_and_replace": _create,  # in which each of PEFT's tuners builds one layer's adapter
    "add_weighted_adapter": _combine,
    "resize_modules_by_rank_pattern": _resize_ranks,
    "inject_adapter": _add,
    "add_adapter": _add,
    "delete_adapter": _delete,
    "merge_and_unload": _refuse_unload,
    "unload": _refuse_unload,
}
_LAYER_HOOKS = _MODEL_HOOKS | {"merge": _merge, "unmerge": _merge}


def _unsharded(layer: nn.Module, runtime: Runtime, only: set[int] | None = None) -> Any:
    def wanted(param: torch.Tensor) -> bool:
        is_away = tensors.is_dtensor(param) or runtime.units.replicated.is_offloaded(param)
        return is_away and (only is None or id(param) in only)

    return full_layer.unsharded(layer, runtime.ranks, wanted)

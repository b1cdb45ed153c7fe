"""Plain PEFT and torch calls that change weights: merging, adding an adapter, loading."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from ..compat import modules, tensors
from ..distributed import consistency
from ..errors import FsdpFixError
from ..planning.tree import adapter_ids, build, holds_adapters, is_adapter_layer
from .step import ATTRIBUTE, Step

# The method in which each of PEFT's tuners builds one layer's adapter.
_CREATE = "_create_and_replace"
_RESIZE = "resize_token_embeddings"


def install(step: Step) -> None:
    for module in step.model.modules():
        if ATTRIBUTE in vars(module):
            modules.before_load(module, _fit_to_shards)
            if hasattr(type(module), _RESIZE):
                vars(module)[_RESIZE] = functools.partial(_resize, module)
    _guard_peft(step)


def _fit_to_shards(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Let `load_state_dict` take whole tensors, as PEFT's loaders give it, and keep ties."""
    keys: dict[nn.Parameter, list[str]] = {}
    for name, param in nn.Module.named_parameters(module, remove_duplicate=False):
        value = state.get(prefix + name)
        if tensors.is_dtensor(value) and vars(module)[ATTRIBUTE].in_gathered:
            raise FsdpFixError(
                f"The state dict has a shard for {name}, but inside gathered() the model is whole. "
                "Load it outside the block."
            )
        if tensors.is_dtensor(param) and torch.is_tensor(value) and value.shape == param.shape:
            keys.setdefault(param, []).append(prefix + name)
    for param, names in keys.items():
        value = state[names[-1]]  # the one that a copying load ends with
        if not tensors.is_dtensor(value):
            value = tensors.shard_like(value, param)
        if len(names) > 1:  # `assign=True` would make a parameter of each name
            value = nn.Parameter(value.detach(), requires_grad=False)
        state.update(dict.fromkeys(names, value))


def _resize(model: Any, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
    table = model.get_input_embeddings()
    multiple = (args[0] if args else kwargs.get("pad_to_multiple_of")) or 1
    rows = table.weight.size(0)
    if -(-(new_num_tokens or rows) // multiple) * multiple != rows:
        raise FsdpFixError(
            f"A sharded embedding cannot be resized. Call {_RESIZE} before sharding."
        )
    return table


def _guard_peft(step: Step) -> None:
    """Guard the PEFT layers that the model has now. Calling it again takes in new ones."""
    for module in step.model.modules():
        if not holds_adapters(module):
            continue
        for name in ("merge", "unmerge") if is_adapter_layer(module) else ():
            if hasattr(type(module), name):
                vars(module)[name] = functools.partial(_on_whole_weights, step, module, name)
        for name in ("merge_and_unload", "unload"):
            if hasattr(type(module), name):
                vars(module)[name] = functools.partial(_refuse_unload, name)
        if hasattr(type(module), _CREATE):
            vars(module)[_CREATE] = functools.partial(_create, step, module)
        if hasattr(type(module), "add_weighted_adapter"):
            vars(module)["add_weighted_adapter"] = functools.partial(_combine, step, module)
        for name in ("inject_adapter", "add_adapter"):
            if hasattr(type(module), name):
                vars(module)[name] = functools.partial(_add, step, module, name)


def _create(step: Step, tuner: nn.Module, config: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """A new adapter takes its shape from the base weight, and DoRA and PiSSA their values too."""
    with _whole(args[0] if args else kwargs["target"], step):
        return getattr(type(tuner), _CREATE)(tuner, config, name, *args, **kwargs)


def _combine(step: Step, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    step.survey()
    with _whole(tuner, step, only=adapter_ids(build(tuner))):
        return type(tuner).add_weighted_adapter(tuner, *args, **kwargs)


def _add(step: Step, module: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
    if step.in_gathered:
        raise FsdpFixError(f"{name}() was called inside gathered(). Call it outside the block.")
    result = getattr(type(module), name)(module, *args, **kwargs)
    # `modules_to_save` makes deep copies, which are shards that no unit owns.
    owned, copies = step.owned(), {}
    for table, key, param in modules.places(step.model):
        if tensors.is_dtensor(param) and id(param) not in owned:
            if param not in copies:
                copies[param] = nn.Parameter(tensors.whole(param), param.requires_grad)
            table[key] = copies[param]
    _guard_peft(step)
    return result


def _refuse_unload(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise FsdpFixError(
        f"{name}() would take FSDP's units out of the sharded model. Use "
        "fsdpfix.save_merged(model, path) or fsdpfix.iter_merged_weights(model); to go on with "
        "this model, use merge_adapter() or disable_adapter()."
    )


def _on_whole_weights(step: Step, layer: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
    method: Callable[..., Any] = getattr(type(layer), name)
    if step.inside:
        raise FsdpFixError(
            f"PEFT tried to {name} an adapter during a forward pass, as it does when a merged "
            "adapter is disabled. That would change a copy of the weight, and be lost. Call "
            "unmerge_adapter() before disable_adapter()."
        )
    if not step.in_gathered:
        step.survey()  # an adapter added since the last step still differs between ranks
    if any(tensors.is_dtensor(p) and tensors.is_packed(p) for p in layer.parameters()):
        raise FsdpFixError(
            "An adapter cannot be merged into a sharded 4-bit weight in place. Use "
            "fsdpfix.save_merged(model, path) or fsdpfix.iter_merged_weights(model)."
        )
    with _whole(layer, step):
        return method(layer, *args, **kwargs)


@contextmanager
def _whole(layer: nn.Module, step: Step, only: set[int] | None = None) -> Iterator[None]:
    """Put whole tensors in place of one layer's shards, and write them back afterwards."""
    places = [
        (table, name, param)
        for table, name, param in modules.places(layer)
        if tensors.is_dtensor(param) and (only is None or id(param) in only)
    ]
    try:
        for table, name, shard in places:
            whole = tensors.whole(shard).to(step.ranks.device)  # where a late adapter is
            table[name] = nn.Parameter(whole, shard.requires_grad)
            tensors.copy_packing(shard, table[name])
        yield
        # Some initialisations change the base weight at random.
        consistency.start_from_first_rank([table[name] for table, name, _ in places], step.ranks)
        with torch.no_grad():
            for table, name, shard in places:
                tensors.local(shard).copy_(tensors.local_slice(table[name], shard))
    finally:
        for table, name, shard in places:
            table[name] = shard

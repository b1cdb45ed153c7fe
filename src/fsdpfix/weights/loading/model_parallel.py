"""Loading with transformers' `DistributedConfig`, under which transformers shards the model."""

import importlib
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from ...compat import fsdp2, modules, tensors
from ...distributed.ranks import Ranks
from ...errors import PIPELINE, FsdpFixError, listed
from ...quantization import fp8
from ..adapters import injection
from ..checkpoint import random_state
from ..shards import transfer
from ..shards.clone import UnshardedClone
from ..shards.view import View

_SIZES = "dp_replicate_size", "fsdp_size", "tp_size", "pp_size"  # experts use the same ranks


def has_sizes(given: Any) -> bool:
    """Whether `distributed_config` asks for sharding. It never raises: `read` checks the value."""
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    return any(fields.get(key) not in (None, 1) for key in _SIZES)


def read(given: Any, fsdp_kwargs: Any) -> Any:
    """`given` as a `DistributedConfig`, or None if it asks for no sharding. No collective."""
    if given is None:
        return None
    config = _as_config(given)
    sizes = {key: getattr(config, key, None) or 1 for key in _SIZES}
    if sizes["pp_size"] > 1:
        raise FsdpFixError(f"distributed_config has pp_size={sizes['pp_size']}. {PIPELINE}")
    if (needed := math.prod(sizes.values())) == 1:
        return None
    if isinstance(fsdp_kwargs, Mapping) and fsdp_kwargs.get("mesh") is not None:
        raise FsdpFixError(
            "transformers makes its own mesh from distributed_config. Leave out either that or "
            "the mesh in fsdp_kwargs."
        )
    if needed != dist.get_world_size():
        raise FsdpFixError(
            f"distributed_config is for {needed} ranks, and there are {dist.get_world_size()}. "
            "Make dp_replicate_size * fsdp_size * tp_size the number of ranks."
        )
    return config


def _as_config(given: Any) -> Any:
    import transformers

    if not hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"):
        raise FsdpFixError(
            f"transformers {transformers.__version__} is too old for distributed_config. Upgrade "
            "it, or leave that out for plain FSDP."
        )
    cls = importlib.import_module("transformers.distributed").DistributedConfig
    if not isinstance(given, cls | Mapping):
        raise FsdpFixError(
            f"distributed_config is a {type(given).__name__}. Pass transformers' "
            "DistributedConfig, or a dict of its arguments."
        )
    if isinstance(given, cls):
        return given
    if unknown := given.keys() - vars(cls()).keys():  # transformers would drop them silently
        raise FsdpFixError(f"DistributedConfig has no {listed(unknown)}. Correct the name.")
    return cls(**given)


def require_unquantized(method: str | None) -> None:
    if method:
        raise FsdpFixError(
            f"The model is quantised with {method}, which distributed_config does not support. "
            "Leave that out, and FSDP shards the quantised weights."
        )


def add_adapter(model: Any, config: Any, ranks: Ranks) -> Any:
    """`get_peft_model` on a model that transformers has sharded. Every rank must call this."""
    import peft

    # Each rank initialises a full LoRA factor and keeps a slice, so all must draw the same numbers.
    mine = random_state.collect(ranks.device)
    first = ranks.gather(mine if ranks.is_first else None)[0] or mine  # None if simulated
    random_state.restore(first)
    with ExitStack() as undo:
        if not mine["cpu"].equal(first["cpu"]):
            undo.callback(random_state.restore, mine)
        # `modules_to_save` makes deep copies, which torch cannot make of all shards and units.
        loaded = set(filter(tensors.is_dtensor, model.parameters()))
        for original in (*loaded, *filter(_is_leaf_unit, modules.walk(model))):
            copy = partial(_full_copy, ranks) if isinstance(original, nn.Module) else _shard_copy
            vars(original)["__deepcopy__"] = partial(copy, original)
            undo.callback(vars(original).pop, "__deepcopy__")
        if fp8.is_plain_lora(config) and not injection.reads_embedding(config):
            return peft.get_peft_model(model, config)
        with injection.full_layers(model, config, ranks, loaded.__contains__):
            return peft.get_peft_model(model, config)


def _is_leaf_unit(module: nn.Module) -> bool:
    """Whether it is an FSDP2 unit without children, such as the embedding, other than experts."""
    is_leaf = fsdp2.is_unit(module) and not modules.own_children(module)
    return is_leaf and all(param.ndim < 3 for param in module.parameters())


def _shard_copy(shard: Any, memo: Any) -> nn.Parameter:
    """Deep-copy a DTensor. torch cannot, if its local tensor begins in the middle of a storage."""
    mine = tensors.local(shard).detach().clone()
    return nn.Parameter(tensors.with_local(shard, mine), shard.requires_grad)


def _full_copy(ranks: Ranks, unit: nn.Module, memo: Any) -> nn.Module:
    """Deep-copy an FSDP2 unit, which torch refuses to do, as an unsharded module."""
    view = View(unit)
    values = transfer.all_gather(view.shards.values(), ranks)
    clone = UnshardedClone(view, unit, values, copy_buffers=True).module
    del vars(clone)["__deepcopy__"]
    return clone

"""Taking over a model that transformers or plain `fully_shard` has sharded.

Its units are undone and made anew, around the same memory wherever a shard keeps its placements.
"""

from collections.abc import Collection, Container, Mapping
from typing import Any

from torch import nn

from ...compat import modules, stock_units, subclasses, tensors
from ...errors import FsdpFixError, listed, warn
from ...planning import tree
from ...quantization import shards
from .mesh_info import MeshInfo


def reshard(model: nn.Module) -> None:
    """Put the shards on the modules, with what was done to the unsharded parameters.

    After a forward pass with no backward, some units stay unsharded. PEFT then freezes those
    parameters, and their shards stay trainable.
    """
    params = stock_units.params(model)
    ran = [each for each in params if each.gathered is not None]
    for each in filter(lambda each: each.is_gathered, ran):
        each.shard.requires_grad_(each.gathered.requires_grad)
        each.keep_assigned_data()
    # `set_adapter` reshards. Then only the other units tell that the freezing came after the pass.
    missed = {p.shard for p in ran if p.shard.requires_grad and not p.gathered.requires_grad}
    if missed and any(p.gathered.requires_grad and not p.shard.requires_grad for p in ran):
        names = [name for name, param in model.named_parameters() if param in missed]
        warn(
            f"{listed(names)}: frozen while unsharded, which left the shards trainable. They are "
            "frozen now. To train them, call requires_grad_() after apply_fsdp2."
        )
        for shard in missed:
            shard.requires_grad_(False)
    for unit in stock_units.units(model):
        unit.reshard()


def left_out(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights inside the units that `fully_shard` ignored, or that were added afterwards."""
    if not (units := stock_units.units(model)):
        return {}
    inside = {id(p) for unit in units for p in unit.parameters() if not tensors.is_dtensor(p)}
    inside -= tree.adapter_param_ids(model)
    return {name: param for name, param in model.named_parameters() if id(param) in inside}


def warn_of_trained(names: Collection[str]) -> None:
    if names:
        warn(
            f"{listed(names)}: trainable, but not sharded by the model's own units. They now start "
            "from the first rank's values, and their gradients are averaged. If each rank is to "
            "keep its own, pass them as ignored_params."
        )


def settings(model: nn.Module, mesh_info: MeshInfo, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords `given` for `fully_shard`, filled in from the model's own units."""
    params = stock_units.params(model)
    experts = {
        p.group
        for p in params
        if mesh_info.mesh_for(mesh_info.split(p.shard)) is not mesh_info.mesh
    }
    dense = list({each.group: each for each in params if each.group not in experts}.values())
    if any(each.has_own_reduction for each in dense):
        raise FsdpFixError(
            "The model's units have a gradient divide factor or an all-reduce hook, which new "
            "units would lose. Set it after apply_fsdp2."
        )
    if not (found := [each.settings for each in dense]):
        return dict(given)
    given = {key: value for key, value in given.items() if value is not None}
    kinds: dict[str, set[Any]] = {
        "mp_policy": {(s["mp_policy"].param_dtype, s["mp_policy"].reduce_dtype) for s in found},
        "offload_policy": {type(each["offload_policy"]) for each in found},
    }
    if mixed := [key for key, values in kinds.items() if len(values) > 1 and key not in given]:
        raise FsdpFixError(
            f"The model's units differ in their {mixed[0]}. Pass the one for all in fsdp_kwargs."
        )
    reshards = next(filter(None, (each["reshard_after_forward"] for each in found)), False)
    return found[0] | {"reshard_after_forward": reshards} | given


def require_plain_values(model: nn.Module, rank_local: Container[nn.Parameter]) -> None:
    for path, module in model.named_modules():
        for param in modules.own_parameters(module).values():
            if not tensors.is_dtensor(param) or shards.is_early(param) or param in rank_local:
                continue
            is_bytes = param.element_size() == 1 or subclasses.is_wrapper(tensors.local(param))
            if is_bytes or getattr(module, "quant_state", None) is not None:
                raise FsdpFixError(
                    f"{path} is quantised and already a DTensor. Load it with "
                    "fsdpfix.from_pretrained and no distributed_config, or dequantise it."
                )

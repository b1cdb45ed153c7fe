"""Reading the units that plain `fully_shard` made, and undoing them."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import fsdp2, modules, tensors


@dataclass(frozen=True)
class StockParam:
    """One parameter of a unit that plain `fully_shard` made, with the settings of that unit."""

    inner: Any  # torch's `FSDPParam`
    group: Any
    state: Any

    @property
    def shard(self) -> Any:
        return self.inner.sharded_param

    @property
    def gathered(self) -> Any:
        """The unsharded parameter, or None if it has never been all-gathered."""
        return getattr(self.inner, "_unsharded_param", None)

    @property
    def is_gathered(self) -> bool:
        """Whether the module holds the unsharded parameter at present."""
        place = self.inner._module_info
        registered = place.module._parameters.get(place.param_name)
        return self.gathered is not None and registered is self.gathered

    @property
    def mesh(self) -> Any:
        """The mesh that FSDP2 shards on. None under `replicate`, or if that mesh also has the axes
        of model parallelism."""
        info = self.inner.mesh_info
        is_usual = hasattr(info, "shard_mesh_size") and not getattr(info, "is_spmd_mesh", False)
        return info.mesh if is_usual else None

    @property
    def model_mesh(self) -> Any:
        return fsdp2.model_mesh(self.inner)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments of `fully_shard` that would give the same settings."""
        api, after = fsdp2.api(), self.group.post_forward_mesh_info
        offload = api.CPUOffloadPolicy(self.inner.pin_memory)
        count = getattr(after, "shard_mesh_size", None)
        return {
            "mp_policy": self.state._mp_policy,
            "offload_policy": offload if self.inner.offload_to_cpu else api.OffloadPolicy(),
            "reshard_after_forward": bool(after) and (after is self.group.mesh_info or count),
        }

    @property
    def has_own_reduction(self) -> bool:
        """Whether the user has changed how the unit reduces its gradients."""
        names = "gradient_divide_factor", "reduce_scatter_reduce_op", "_all_reduce_hook"
        return any(getattr(self.group, name, None) is not None for name in names)

    @torch.no_grad()
    def keep_assigned_data(self) -> None:
        """If `gathered.data` was assigned, as PiSSA's initialisation does, write it to the
        shard."""
        value, outputs = tensors.local(self.gathered), self.inner.all_gather_outputs
        if not tensors.shares_storage(value, outputs[0]) and value.shape == self.inner._orig_size:
            tensors.local(self.shard).copy_(fsdp2.local_slice(self.inner, value))


def units(model: nn.Module) -> list[Any]:
    return list(filter(fsdp2.is_stock_unit, modules.walk(model)))


def params(model: nn.Module) -> list[StockParam]:
    """The parameters of all the stock units in `model`, starting with the outermost unit's."""
    groups = {g: fsdp2.state_of(unit) for unit in units(model) for g in fsdp2.groups_of(unit)}
    return [StockParam(p, g, state) for g, state in groups.items() for p in g.fsdp_params]


def undo(model: nn.Module) -> None:
    """Turn the stock units back into plain modules. They must be resharded first, and keep their
    shards as parameters."""
    contract = importlib.import_module("torch.distributed._composable.contract")
    states = importlib.import_module("torch.distributed._composable_state")._module_state_mapping
    for unit in units(model):
        state, attributes = fsdp2.state_of(unit), vars(unit)
        handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
        for group in fsdp2.groups_of(unit):
            handles += [param._post_load_hook_handle for param in group.fsdp_params]
            handles += group._module_to_pre_save_state_dict_hook_handle.values()
            handles += group._module_to_pre_load_state_dict_hook_handle.values()
        for handle in handles:
            handle.remove()
        attributes[contract.REGISTRY_KEY].pop("fully_shard")
        attributes[contract.STATE_KEY] = {
            k: v for k, v in attributes[contract.STATE_KEY].items() if v is not state
        }
        del states[unit]
        unit.__class__ = type(unit).__bases__[-1]

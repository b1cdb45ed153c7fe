"""An unsharded clone of a model or a layer, on which PEFT's own code can run.

PEFT knows each method's keys and how to merge it, but only on plain modules, and it merges in
place. So it is given a clone: the same classes and settings, without wrappers and hooks, holding
full tensors where values matter and meta tensors elsewhere. The real model is never touched.
"""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...compat import fsdp2, modules
from ...engine.local_shards import LocalShard
from ...planning import tree
from ...quantization import fp8
from ...unwrap import unwrap
from . import dequantizing
from .view import View, children

_MODULE_STATE = set(vars(nn.Module()))
_NOT_CLONED = {*_MODULE_STATE, "_flat_param", "_compiled_call_impl", "_hf_hook"} - {"training"}
# From these, transformers and PEFT would take the clone for sharded, and run collectives.
_NOT_CLONED |= {"_hf_tp_plan", "_hf_device_mesh", "_tp_info", "_device_mesh", "_mesh_manager"}
_NOT_CLONED |= {"_tp_size", "_fsdp_size", "_is_distributed_loading_by_transformers"}


class UnshardedClone:
    """A clone of `module`, which is in `view`, as the attribute `module`.

    Parameters get the full tensors in `values`, dequantised, and are on meta otherwise. Buffers are
    shared with the model unless `copy_buffers`. Without `deep`, the children are left out.
    """

    def __init__(
        self,
        view: View,
        module: nn.Module,
        values: Mapping[LocalShard, Tensor] | None = None,
        *,
        copy_buffers: bool = False,
        deep: bool = True,
    ) -> None:
        self._view, self._values, self._copy_buffers = view, values or {}, copy_buffers
        self._containers: dict[int, Any] = {}
        self.params: dict[LocalShard, nn.Parameter] = {}
        self.buffers: dict[Tensor, Tensor] = {}  # the model's -> the clone's, with `copy_buffers`
        self.modules: dict[nn.Module, nn.Module] = {}  # the model's -> the clone's
        self.module: Any = self._copy(module, deep)

    def adapter_shards(self) -> list[LocalShard]:
        """The parameters of every adapter, active or not."""
        ids = tree.adapter_param_ids(self.module)
        return [shard for shard, param in self.params.items() if id(param) in ids]

    def _copy(self, module: nn.Module, deep: bool = True) -> nn.Module:
        if module in self.modules:
            return self.modules[module]
        own = self._view.own_shards[module]
        params = {key: self._param(module, shard) for key, shard in own.items()}
        if fp8.scales_of_weights(module):
            params = dequantizing.apply_scales(module, params, self._view.dtype)
        self.modules[module] = clone = _shallow_copy(module, params)
        for key, buffer in modules.own_buffers(module).items() if self._copy_buffers else ():
            if buffer is not None:
                device = next((value.device for value in self._values.values()), buffer.device)
                copied = buffer.detach().to(device, copy=True)
                modules.own_buffers(clone)[key] = self.buffers.setdefault(buffer, copied)
        if deep:
            modules.own_children(clone).update((key, self._copy(c)) for key, c in children(module))
        for key, value in vars(clone).items():
            if key not in _MODULE_STATE:
                vars(clone)[key] = self._attribute(value, tree.holds_adapters(module))
        dequantizing.make_plain(module, clone)
        return clone

    def _param(self, module: nn.Module, shard: LocalShard) -> nn.Parameter:
        if shard not in self.params:
            value = self._values.get(shard)
            if value is None:
                value = torch.empty(shard.shape, dtype=shard.local.dtype, device="meta")
            value = dequantizing.dequantize(module, shard, value)
            trains = shard.owner.requires_grad and value.is_floating_point()
            self.params[shard] = nn.Parameter(value, trains)
        return self.params[shard]

    def _attribute(self, value: Any, in_peft: bool) -> Any:
        """The clone's value for a plain attribute, copied if PEFT may write to it.

        PEFT keeps its state in lists, dicts and configs, and also refers to modules from there.
        """
        if isinstance(value, RemovableHandle):  # OSF removes its hooks when a layer is collected
            return RemovableHandle(OrderedDict())
        if isinstance(value, nn.Module):
            known = in_peft and unwrap(value) in self._view.own_shards
            return self._copy(unwrap(value)) if known else value
        if id(value) not in self._containers:
            if type(value) is dict:
                copied: Any = {key: self._attribute(each, in_peft) for key, each in value.items()}
            elif type(value) in (list, set):
                copied = type(value)(self._attribute(each, in_peft) for each in value)
            elif hasattr(type(value), "peft_type"):
                copied = copy.deepcopy(value)
            elif hasattr(type(value), "model_type") and vars(value).get("distributed_config"):
                del vars(copied := copy.copy(value))["distributed_config"]
            else:
                return value
            self._containers[id(value)] = copied
        return self._containers[id(value)]


def own_class(module: nn.Module) -> Any:
    """The class that the module had before `fully_shard` replaced it."""
    return type(module).__bases__[-1] if fsdp2.is_unit(module) else type(module)


def _shallow_copy(module: nn.Module, params: dict[str, nn.Parameter]) -> nn.Module:
    """A copy that holds `params`, shares buffers and attributes, and has no children or hooks."""
    cls = own_class(module)
    clone = object.__new__(cls)
    nn.Module.__init__(clone)
    vars(clone).update(
        (key, value)
        for key, value in vars(module).items()
        if key not in _NOT_CLONED
        and key not in params  # FSDP1 leaves views of its flat parameter as attributes
        and not key.startswith("_fsdpfix")
        and not (callable(value) and callable(getattr(cls, key, None)))  # a method of the original
    )
    clone._parameters.update({key: None for key, p in module._parameters.items() if p is None})
    clone._parameters.update(params)
    clone._buffers.update(module._buffers)
    clone._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return clone

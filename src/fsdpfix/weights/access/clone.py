"""An unsharded stand-in for a model or a layer, on which PEFT's own code can run.

PEFT knows each method's keys and how to merge it, but only on plain modules, and it merges in
place. So it is given a twin: the same classes and settings, without wrappers and hooks, holding
gathered copies where values matter and meta tensors elsewhere. The real model is never touched.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp2, modules
from ...planning import tree
from ...unwrap import unwrap
from . import quantized
from .local_shards import LocalShard
from .view import View, children

_TORCH_OWN = set(vars(nn.Module()))


class UnshardedClone:
    def __init__(
        self,
        view: View,
        module: nn.Module,
        values: Mapping[LocalShard, Tensor] | None = None,
        *,
        own_buffers: bool = False,
        deep: bool = True,
    ) -> None:
        self._view, self._values, self._own_buffers = view, values or {}, own_buffers
        self._containers: dict[int, Any] = {}
        self.params: dict[LocalShard, nn.Parameter] = {}
        self.buffers: dict[Tensor, Tensor] = {}  # the model's -> the twin's, if it has its own
        self.copies: dict[nn.Module, nn.Module] = {}
        self.module: Any = self._copy(module, deep)

    def adapter_parts(self) -> list[LocalShard]:
        """The parameters of every adapter, active or not."""
        ids = tree.adapter_ids(tree.build(self.module))
        return [part for part, param in self.params.items() if id(param) in ids]

    def _copy(self, module: nn.Module, deep: bool = True) -> nn.Module:
        if module in self.copies:
            return self.copies[module]
        table = self._view.tables[module]
        params = {key: self._param(module, part) for key, part in table.items()}
        self.copies[module] = twin = hollow(module, params)
        if self._own_buffers:
            own = modules.own_buffers(twin)
            for key, buffer in own.items():
                if buffer is not None:
                    own[key] = self.buffers.setdefault(buffer, self._clone(buffer))
        if deep:
            modules.own_children(twin).update((key, self._copy(c)) for key, c in children(module))
        for key, value in vars(twin).items():
            if key not in _TORCH_OWN:
                vars(twin)[key] = self._attribute(value, tree.holds_adapters(module))
        quantized.make_plain(module, twin)
        return twin

    def _clone(self, buffer: Tensor) -> Tensor:
        device = next((value.device for value in self._values.values()), buffer.device)
        return buffer.detach().to(device, copy=True)

    def _param(self, module: nn.Module, part: LocalShard) -> nn.Parameter:
        if part not in self.params:
            value = self._values.get(part)
            if value is None:
                value = torch.empty(part.shape, dtype=part.local.dtype, device="meta")
            value = quantized.unpack(module, part, value)
            trains = part.owner.requires_grad and value.is_floating_point()
            self.params[part] = nn.Parameter(value, trains)
        return self.params[part]

    def _attribute(self, value: Any, in_peft: bool) -> Any:
        """PEFT keeps its state in lists, dicts and configs, and some modules out of the tree."""
        if isinstance(value, nn.Module):
            known = in_peft and unwrap(value) in self._view.tables
            return self._copy(unwrap(value)) if known else value
        if id(value) not in self._containers:
            if type(value) is dict:
                made: Any = {key: self._attribute(each, in_peft) for key, each in value.items()}
            elif type(value) in (list, set):
                made = type(value)(self._attribute(each, in_peft) for each in value)
            elif hasattr(type(value), "peft_type"):
                made = copy.deepcopy(value)
            else:
                return value
            self._containers[id(value)] = made
        return self._containers[id(value)]


_BOOKKEEPING = {*vars(nn.Module()), "_flat_param", "_compiled_call_impl", "_hf_hook"} - {"training"}


def own_class(module: nn.Module) -> Any:
    """The class that the module had before `fully_shard` replaced it."""
    return type(module).__bases__[-1] if fsdp2.is_unit(module) else type(module)


def hollow(module: nn.Module, params: dict[str, nn.Parameter]) -> nn.Module:
    """A copy that holds `params`, shares buffers and attributes, and has no children or hooks."""
    cls = own_class(module)
    twin = object.__new__(cls)
    nn.Module.__init__(twin)
    vars(twin).update(
        (key, value)
        for key, value in vars(module).items()
        if key not in _BOOKKEEPING
        and key not in params  # FSDP1 leaves views there
        and not key.startswith("_fsdpfix")
        and not (callable(value) and callable(getattr(cls, key, None)))  # bound to the original
    )
    twin._parameters.update({key: None for key, p in module._parameters.items() if p is None})
    twin._parameters.update(params)
    twin._buffers.update(module._buffers)
    twin._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
    return twin

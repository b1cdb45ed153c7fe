"""Taking `adapter_names` from a call of a PEFT model, and keeping its layers ready for it.

PEFT takes that argument in evaluation mode only. In that mode, a call that training would refuse is
passed on to PEFT.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from ..compat import modules, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from ..fsdp2.runtime import Runtime
from ..planning import tree
from . import layers, refusals
from .layers import Layer
from .mix import Mix, Mixes

ATTRIBUTE = "_fsdpfix_mixed"  # on each PEFT model


def install(runtime: Runtime) -> None:
    """Hook the PEFT models. Their layers stay as they are until a call has `adapter_names`."""
    for model in _peft_models(runtime.units.model):
        vars(model)[ATTRIBUTE] = mixed = MixedModel(runtime, model)
        tensors.never_compile(mixed.call)
        # The transformers models inside it would take the argument too, and ignore it.
        inside = (each for each in modules.walk(model) if hasattr(type(each), "config_class"))
        for module, name in product(dict.fromkeys([model, *inside]), ("forward", "generate")):
            methods.wrap(module, name, mixed.call)


def _peft_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have adapters, or to which transformers can add them later."""
    if "peft_config" in vars(module) or hasattr(type(module), "add_adapter"):
        yield module
    else:
        for _, child in modules.children(module):
            yield from _peft_models(child)


class MixedModel:
    """What `install` keeps for one PEFT model."""

    def __init__(self, runtime: Runtime, model: Any) -> None:
        self._runtime, self._model, self._mixes = runtime, model, Mixes()
        self._layers: dict[nn.Module, Layer] = {}
        self._in_blocks: dict[nn.Module, list[Layer]] = {}  # only under `compile`
        self._objections: dict[str, str] = {}  # by adapter
        self._beside_towers: dict[str, Layer] = {}  # a layer that takes images, by adapter
        self._read_from: list[Any] = []  # the objects that the four tables above were made for
        self._named: set[str] = set()  # by the training calls before the latest optimizer steps
        self._has_stepped = False
        self._has_rows_first = False  # `RowsStayFirst` has watched a call
        self.has_usual_loss = False  # `adapter_losses` has compared its loss with the model's
        runtime.listener.before_step.append(self._refuse_frozen)

    def __deepcopy__(self, memo: Any) -> "MixedModel":
        return self  # as `Runtime` does

    def call(self, model: Any, method: Any, call: Arguments) -> Any:
        """A `methods.Hook` for `forward` and `generate`."""
        if call.kwargs.get("adapter_names") is None and not self._mixes.in_use:
            return call.run(method)
        mix = self._take_mix(call)
        rows = len(mix.slots) if mix and not self._has_rows_first else 0
        inputs = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor))
        is_square = rows > 1 and any(x.shape[:2] == (rows, rows) for x in inputs)
        with self._mixes.running(mix), refusals.RowsStayFirst(rows) if is_square else nullcontext():
            result = call.run(method)
        self._has_rows_first |= is_square
        return result

    @tensors.eager
    def _take_mix(self, call: Arguments) -> Mix | None:
        """Remove `adapter_names` from the call, unless it is left to PEFT."""
        self.note_named(())  # forgets the names from before the last optimizer step
        if call.kwargs.get("adapter_names") is None or not self.adapters:
            return None
        if (call.kwargs.get("num_beams") or 1) > 1:
            return None  # PEFT repeats the names for the beams, and not for an encoder
        if (mix := self.supported(call)) is None:
            return None
        del call.kwargs["adapter_names"]
        if any(layer.is_disabled for layer in self._layers.values()):  # inside `disable_adapter()`
            return None
        self.note_named(mix.names)
        return mix

    @property
    def adapters(self) -> list[str]:
        """Sorted, since the ranks may have added them in different orders."""
        return sorted(getattr(self._model, "peft_config", None) or ())

    def note_named(self, names: Iterable[str]) -> None:
        """Record, for `_refuse_frozen`, that these adapters are in a batch."""
        if self._has_stepped:
            self._named, self._has_stepped = set(), False
        if self._model.training and torch.is_grad_enabled():
            self._named.update(names)

    def supported(self, call: Arguments) -> Mix | None:
        """The call's mix. If it is not supported, raise in training mode, and else return None."""
        try:
            mix = Mix.of(refusals.checked_names(call.kwargs["adapter_names"], self.adapters))
            self._require_support(mix, self._model.peft_config, call)
        except FsdpFixError:
            if self._model.training:
                raise
            return None
        return mix

    def _require_support(self, mix: Mix, configs: dict[str, Any], call: Arguments) -> None:
        refusals.require_lora_on_one_base(self._runtime, configs, mix)
        self._read_layers(configs)
        for name in mix.names:
            if objection := self._objections.get(name):
                raise FsdpFixError(
                    f"adapter_names has the adapter {name!r}, which {objection}. "
                    + refusals.IN_TURNS
                )
        if layer := next(filter(None, map(self._beside_towers.get, mix.names)), None):
            config = getattr(self._model, "config", None)
            refusals.require_image_in_each_row(config, layer.name, call.get(0, "input_ids"))

    def _read_layers(self, configs: dict[str, Any]) -> None:
        """Wrap the layers that are new, if adapters have come or gone."""
        runtime = self._runtime
        read_from = [runtime.index.tree_changed, *configs, *configs.values()]
        if list(map(id, read_from)) == list(map(id, self._read_from)):
            return
        self._read_from, self._objections, self._beside_towers = read_from, {}, {}
        compiles, towers = runtime.compiled is not None, refusals.beside_towers(runtime)
        for name, module in self._model.named_modules():
            if layers.is_peft_layer(module):
                layer = self._layers.get(module) or Layer(module, name, self._mixes, compiles)
                self._layers[module] = layer
                layer.read_adapters()
                for adapter in layer.adapters:
                    if objection := layer.objection(adapter):
                        self._objections.setdefault(adapter, objection)
                    if module in towers:
                        self._beside_towers.setdefault(adapter, layer)
        for block in runtime.compiled.blocks.all if compiles else ():
            if block not in self._in_blocks:
                methods.wrap(block, "forward", self._call_compiled)
            self._in_blocks[block] = list(filter(None, map(self._layers.get, modules.walk(block))))

    @tensors.eager
    def _call_compiled(self, block: nn.Module, method: Any, call: Arguments) -> Any:
        if not self._runtime.state.in_pass:  # so the block runs eagerly
            return call.run(method)
        return layers.run_prepared(self._in_blocks[block], self._mixes, partial(call.run, method))

    def _refuse_frozen(self, optimizer: Any) -> None:
        """Refuse an optimizer that is meant to train an adapter which was in a batch frozen."""
        self._has_stepped, idle = True, set[int]()
        for group in optimizer.param_groups if self._named else ():
            frozen = [param for param in group["params"] if not param.requires_grad]
            is_all = len(frozen) == len(group["params"])
            idle.update(id(param) for param in frozen if is_all or optimizer.state.get(param))
        for name in sorted(self._named) if idle else ():
            own = tree.params_of_adapter(self._model, name)
            if not (idle.isdisjoint(map(id, own)) or any(map(tensors.requires_grad, own))):
                raise FsdpFixError(
                    f"The adapter {name!r} was in adapter_names and is in this optimizer, but it "
                    "is frozen, so it has no gradients. PEFT leaves only the active adapters "
                    "trainable, as after add_adapter() and disable_adapter(). Activate all that "
                    "you train with model.base_model.set_adapter([...]), call set_requires_grad, "
                    "or take this one out of the optimizer."
                )

"""Taking `adapter_names` from a call of a PEFT model, and refusing what a mixed batch would get
wrong.

PEFT takes that argument in evaluation mode only. There, whatever is refused here is left to PEFT.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from ..fsdp2.runtime import Runtime
from ..planning import tree
from ..weights.adapters import settings
from . import layers
from .layers import Layer
from .mix import BASE, Mix, Mixes

ATTRIBUTE = "_fsdpfix_mixed"  # on each PEFT model
_IN_TURNS = "Train it in batches of its own, with set_adapter() and without adapter_names."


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


def checked_names(adapter_names: Any, known: Sequence[str]) -> list[str]:
    if isinstance(adapter_names, str) or not isinstance(adapter_names, Collection):
        raise FsdpFixError(
            f"adapter_names is {adapter_names!r}. Pass a list with one name for each row."
        )
    if not (names := list(adapter_names)):
        raise FsdpFixError("adapter_names has 0 names. Give every rank at least one row.")
    for name in dict.fromkeys(names):
        if name != BASE and name not in known:
            raise FsdpFixError(
                f"adapter_names has {name!r}, and the model has no such adapter. "
                f"Use one of {[*known, BASE]}."
            )
    return names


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
        self.has_usual_loss = False  # `adapter_losses` has found that the model's loss is its own
        runtime.listener.before_step.append(self._refuse_frozen)

    def __deepcopy__(self, memo: Any) -> "MixedModel":
        return self  # as `Runtime` does

    def call(self, model: Any, method: Any, call: Arguments) -> Any:
        """A `methods.Hook` for `forward` and `generate`."""
        if call.kwargs.get("adapter_names") is None and not self._mixes.in_use:
            return call.run(method)
        with self._mixes.running(self._take_mix(call)):
            return call.run(method)

    @tensors.eager
    def _take_mix(self, call: Arguments) -> Mix | None:
        """Remove `adapter_names` from the call, unless it is left to PEFT."""
        self.note_named(())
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
            mix = Mix.of(checked_names(call.kwargs["adapter_names"], self.adapters))
            self._require_support(mix, self._model.peft_config, call)
        except FsdpFixError:
            if self._model.training:
                raise
            return None
        return mix

    def _require_support(self, mix: Mix, configs: dict[str, Any], call: Arguments) -> None:
        if self._runtime.mesh_info.model_meshes:
            raise FsdpFixError(
                "adapter_names does not train under tensor or expert parallelism. Shard with FSDP "
                "alone, or train the adapters in turns, with set_adapter()."
            )
        for name, config in configs.items():
            kind = getattr(config.peft_type, "value", config.peft_type)
            if kind != "LORA":
                raise FsdpFixError(
                    f"adapter_names trains only LoRA, and the adapter {name!r} is {kind}. "
                    f"{_IN_TURNS}"
                )
            if (setting := _change_to_base(config)) and mix.names != (name,):
                raise FsdpFixError(
                    f"The adapter {name!r} has {setting}, which changes the base model for every "
                    "row of adapter_names. Build it without that, or give it a model of its own."
                )
        self._read_layers(configs)
        for name in mix.names:
            if objection := self._objections.get(name):
                raise FsdpFixError(
                    f"adapter_names has the adapter {name!r}, which {objection}. {_IN_TURNS}"
                )
        if layer := next(filter(None, map(self._beside_towers.get, mix.names)), None):
            self._require_image_in_each_row(layer, call.get(0, "input_ids"))

    def _read_layers(self, configs: dict[str, Any]) -> None:
        """Wrap the layers that are new, if adapters have come or gone."""
        runtime = self._runtime
        read_from = [runtime.index.tree_changed, *configs, *configs.values()]
        if list(map(id, read_from)) == list(map(id, self._read_from)):
            return
        self._read_from, self._objections, self._beside_towers = read_from, {}, {}
        compiles, towers = runtime.compiled is not None, _beside_towers(runtime)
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

    def _require_image_in_each_row(self, layer: Layer, input_ids: Any) -> None:
        """A vision encoder's rows are images. There may be as many as the batch has rows, and yet
        two of them belong to one row. The same holds for video and audio."""
        for kind in ("image", "video", "audio") if isinstance(input_ids, Tensor) else ():
            config = getattr(self._model, "config", None)
            token = getattr(
                config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None)
            )
            if token is not None and len(set((input_ids == token).any(-1).tolist())) > 1:
                raise FsdpFixError(
                    f"Only some rows of the batch have {kind} tokens, so adapter_names does not "
                    f"say which adapter each input of {layer.name} has. Leave the {kind} encoder "
                    f"and its projector out of target_modules, or give every row one {kind} input."
                )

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


def _change_to_base(config: Any) -> str | None:
    if init := settings.rewrites_base(config):
        return f"init_lora_weights={init!r}"
    if getattr(config, "layer_replication", None):
        return "layer_replication"
    return None if config.bias == "none" else f"bias={config.bias!r}"


def _beside_towers(runtime: Runtime) -> set[nn.Module]:
    """The modules in each tower, and in those of its siblings that have no block: its projector."""
    model, found = runtime.units.model, set[nn.Module]()
    for name in runtime.plan.towers:
        for _, sibling in modules.children(model.get_submodule(name.rpartition(".")[0])):
            if runtime.units.block_numbers.keys().isdisjoint(inside := modules.walk(sibling)):
                found.update(inside)
    return found

"""What one of PEFT's layers computes in a mixed batch.

Plain LoRA on a linear layer takes the batched products of `factors.py`. Any other layer that PEFT
can mix, such as an embedding or a head in `modules_to_save`, is given PEFT's `adapter_names`.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..engine import methods
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from ..planning import tree
from . import factors, refusals
from .factors import Factors, Lora
from .mix import BASE, Mix, Mixes

_PARTS = "lora_A", "lora_B", "lora_dropout"
_PLAIN = (nn.Linear, nn.Linear, nn.Identity), (nn.Linear, nn.Linear, nn.Dropout)  # their classes
# What a layer does in one call: one of these two, add `Factors`, or pass a list of names to PEFT.
_AS_USUAL, _BASE_ONLY = "as usual", "base only"
Work = str | Factors | list[str]
# Its `work` is that of each layer in the compiled block that is running. It is not kept on the
# layers, since a CUDA graph is recorded again whenever a tensor that hangs on a module has moved.
_prepared = threading.local()


class Layer:
    """Wraps the `forward` of `module`, one of PEFT's layers, which messages call `name`."""

    def __init__(self, module: Any, name: str, mixes: Mixes, compiles: bool) -> None:
        self.module, self.name, self._mixes, self._compiles = module, name, mixes, compiles
        self.adapters: set[str] = set()  # the names of those that change this layer
        self.position: int | None = None  # in `_prepared.work`, while its compiled block runs
        self._inner = _wrapped_name(module)
        self._is_linear = (
            hasattr(module, "lora_A")
            and type(module).forward.__module__.startswith("peft.")
            and not isinstance(tree.base_layer(module), nn.MultiheadAttention)
            and not hasattr(module, "parameter_name")  # LoRA on a parameter: `target_parameters`
        )
        methods.wrap(module, "forward", self._forward)

    @property
    def is_disabled(self) -> bool:
        """PEFT 0.18 also disables `modules_to_save` for lacking the active adapter, so only the
        LoRA layers tell."""
        return "lora_A" in modules.own_children(self.module) and self.module.disable_adapters

    def read_adapters(self) -> None:
        """Call it whenever adapters have come or gone."""
        children = modules.own_children(self.module).values()
        self.adapters = {name for each in children if isinstance(each, tree.DICTS) for name in each}

    def objection(self, adapter: str) -> str | None:
        """Why `adapter`, which this layer has, cannot be in a mixed batch."""
        module = self.module
        if variant := vars(module).get("lora_variant", {}).get(adapter):
            return f"is a variant of LoRA ({type(variant).__name__})"
        if vars(module).get("use_dora", {}).get(adapter):  # before PEFT had variants
            return "is a variant of LoRA (DoRA)"
        if self._lora(adapter) is None and not self._peft_can_mix():
            kinds = type(module).__name__, type(tree.base_layer(module)).__name__
            return f"has a layer that PEFT cannot mix: {self.name}, a {' on '.join(kinds)}"
        return None

    def _peft_can_mix(self) -> bool:
        if self._inner == "original_module":  # `modules_to_save`
            kinds = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d
            fits = isinstance(self.module.original_module, kinds)
        else:
            fits = self._is_linear
        return fits and hasattr(type(self.module), "_mixed_batch_forward")

    def _lora(self, adapter: str) -> Lora | None:
        """The adapter's factors, if calling its modules would do no more than multiply by them."""
        if not self._is_linear:
            return None
        tables = modules.own_children(self.module)
        parts: list[Any] = [modules.own_children(tables[key]).get(adapter) for key in _PARTS]
        if tuple(map(type, parts)) not in _PLAIN or any(map(modules.has_own_call, parts)):
            return None
        a, b, dropout = modules.own_parameters(parts[0]), modules.own_parameters(parts[1]), parts[2]
        if b["bias"] is not None:
            return None
        dropped = vars(dropout).get("p", 0.0) if dropout.training else 0.0
        rank, scaling = a["weight"].size(0), self.module.scaling[adapter]
        return Lora(a["weight"], b["weight"], rank, scaling, dropped)

    def work(self, mix: Mix | None) -> Work:
        if mix is None:
            return _AS_USUAL
        if vars(self.module).get("merged_adapters"):
            raise FsdpFixError(
                f"{self.name} has an adapter merged into its weight, which every row of "
                "adapter_names would get. Call unmerge_adapter() first."
            )
        own = self.adapters
        used = own.intersection(mix.names)
        wanted = own if self._compiles else used  # compiled code must not depend on the mix
        loras = {name: lora for name in wanted if (lora := self._lora(name))}
        if loras and used <= loras.keys():
            return factors.by_row(loras, mix, for_compiling=self._compiles)
        names = [name if name in own else BASE for name in mix.names]
        return [names[slot] for slot in mix.slots] if used else _BASE_ONLY

    @tensors.eager
    def _work_now(self) -> Work:
        return self.work(self._mixes.current())

    def _forward(self, module: Any, method: Any, call: Arguments) -> Any:
        if self.position is not None:
            work = _prepared.work[self.position]
        else:
            work = self._work_now() if self._mixes.in_use else _AS_USUAL
        if isinstance(work, str) and work == _AS_USUAL:
            return call.run(method)
        call.kwargs.pop("alora_offsets", None)  # PEFT adds it if the active adapter is aLoRA
        result = self._run(work, method, call)
        if self._lacks_graph(result):
            # Other ranks may have a row that trains this layer, and their backward pass needs this
            # rank's. Only if no block has an adapter does nothing else here require grad.
            result = result + result.new_zeros(()).requires_grad_()
        return result

    def _lacks_graph(self, result: Any) -> bool:
        if getattr(result, "requires_grad", True) or not torch.is_grad_enabled():
            return False
        return any(param.requires_grad for param in self.module.parameters())

    def _run(self, work: Work, method: Any, call: Arguments) -> Any:
        module = self.module
        if isinstance(work, str):
            return call.run(getattr(module, self._inner))
        if isinstance(work, Factors):
            _require_rows_first(self, x := call.args[0], work.scaling.size(0), least_ndim=2)
            return factors.added(call.run(module.base_layer), x, work)
        if call.args:
            _require_rows_first(self, call.args[0], len(work), least_ndim=1)
        return _mixed_by_peft(module, method if self._inner == "base_layer" else None, call, work)


def run_prepared(inside: list[Layer], mixes: Mixes, block: Callable[[], Any]) -> Any:
    """Call a compiled `block`, having joined the factors of the layers `inside` it.

    The factors are inputs of its graph, which so knows neither the mix nor the adapters.
    """
    outer = getattr(_prepared, "work", None), [layer.position for layer in inside]
    mix = mixes.current()
    work = [*(outer[0] or ()), *[layer.work(mix) for layer in inside]]  # blocks may be nested
    try:
        _prepared.work = work
        for position, layer in enumerate(inside, len(work) - len(inside)):
            layer.position = position
        return block()
    finally:
        _prepared.work = outer[0]
        for layer, before in zip(inside, outer[1], strict=True):
            layer.position = before


def is_peft_layer(module: nn.Module) -> bool:
    return tree.holds_adapters(module) and bool(_wrapped_name(module))


def _wrapped_name(module: nn.Module) -> str:
    """The attribute that holds the layer of the base model, or ""."""
    children = modules.own_children(module)
    return next(
        (key for key in ("base_layer", "original_module") if children.get(key) is not None), ""
    )


@tensors.eager  # traced, it would be compiled again for every mix
def _mixed_by_peft(module: Any, forward: Any, call: Arguments, names: list[str]) -> Any:
    """A `modules_to_save` wrapper has no `forward` here, since in PEFT 0.18 that would ignore the
    names whenever the active adapter has no copy in the wrapper."""
    forward = forward or module._mixed_batch_forward  # noqa: SLF001
    return forward(*call.args, **call.kwargs | {"adapter_names": names})


def _require_rows_first(layer: Layer, x: Tensor, rows: int, least_ndim: int) -> None:
    if x.ndim < least_ndim or x.size(0) != rows:
        raise FsdpFixError(
            f"adapter_names has {rows} names, but the input of {layer.name} has the shape "
            f"{tuple(x.shape)}. Give one name for each row of the batch. If the model flattens or "
            "routes tokens for this layer, leave the layer out of target_modules."
        )
    if x.ndim > 2 and 0 < x.stride(0) < x.stride(1) and x.size(1) == rows > 1:  # as in Longformer
        raise refusals.sequence_first(f"The input of {layer.name}", rows)

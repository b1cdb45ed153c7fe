"""A quantised model on meta, whose parameters have the shapes and dtypes that a real run shards.

It needs neither bitsandbytes nor torchao.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import modules, subclasses, tensors
from ...errors import FsdpFixError
from ...quantization import fp8
from ...quantization.packing import Packing
from . import converting
from .building import Recipe, with_adapter
from .schemes import Scheme

_STAND_IN = "_fsdpfix_stand_in"


@dataclass(frozen=True)
class StandIn:
    """Attached to a meta parameter that has the shape and dtype of a quantised weight."""

    numel: int  # of the weight before it was quantised; 0 for scales
    scale_bytes: int = 0  # of the scales that every rank keeps in full, and never sends

    def mark(self, data: torch.Tensor) -> nn.Parameter:
        param = nn.Parameter(data, requires_grad=False)
        vars(param).update({_STAND_IN: self, tensors.PACKING: Packing()})
        return param

    @staticmethod
    def is_on(param: torch.Tensor) -> bool:
        return _STAND_IN in vars(param)

    @staticmethod
    def of(param: torch.Tensor) -> "StandIn":
        """The stand-in of `param`. An unquantised parameter simply has its own `numel`."""
        return vars(param).get(_STAND_IN) or StandIn(param.numel())


def on_meta(recipe: Recipe, scheme: Scheme) -> nn.Module:
    with torch.device("meta"):
        base = recipe.base()
        converting.separate_experts(base, scheme)
        converting.keep_in_float32(base)
        adapter, layers = recipe.adapter_for(base), {}
        if scheme.name == "fp8":
            converting.to_fp8_layers(base, scheme)
        else:
            layers = converting.linear_layers(base, scheme)
        model = with_adapter(base, adapter)  # PEFT must see the true shapes
        for name, layer in layers.items():
            _require_divisible(name, layer.weight, scheme)
            packed = _torchao if scheme.library == "torchao" else _bitsandbytes
            layer.weight = packed(layer, scheme)
    for module in modules.walk(model):
        _mark_fp8(module)
    return model


def _require_divisible(name: str, weight: Tensor, scheme: Scheme) -> None:
    """bitsandbytes lets a last block be short. torchao does not."""
    if scheme.name == "torchao-nf4":
        count, block, unit = weight.numel(), math.prod(scheme.block), "values"
    else:
        count, block, unit = weight.size(-1), scheme.block[1] or 1, "columns"
    if count % block:
        raise FsdpFixError(
            f"{scheme.name} cannot quantise {name}: its {count:,} {unit} are not a multiple of "
            f"{block:,}. Use bitsandbytes' nf4 or int8, which take any size."
        )


def _bitsandbytes(layer: Any, scheme: Scheme) -> nn.Parameter:
    count = layer.weight.numel()
    if scheme.name == "int8":
        rows = getattr(layer, "nf", len(layer.weight))  # a Conv1D is transposed
        return StandIn(count, 4 * rows).mark(torch.empty(rows, count // rows, dtype=torch.int8))
    blocks = -(-count // 64)
    scales = 4 * blocks
    if scheme.double_quant:  # 8-bit scales, their own scales, their offset and their code book
        scales = blocks + 4 * (-(-blocks // 256) + 1 + 256)
    width = torch.empty(0, dtype=scheme.storage).element_size()
    data = torch.empty((count + 1) // (2 * width), 1, dtype=scheme.storage)
    return StandIn(count, scales + 4 * 16).mark(data)  # plus the table of 16 floats


def _torchao(layer: Any, scheme: Scheme) -> nn.Parameter:
    count, width = layer.weight.numel(), layer.weight.element_size()
    if scheme.name == "torchao-nf4":  # the values, their scales, and so on as for bitsandbytes
        blocks = count // scheme.block[1]
        inner = [count // 2, blocks, width * (blocks // scheme.block[0]), width, width * 16]
    else:  # the values, their float32 scales and, for int8, their zero points
        sizes = zip(layer.weight.shape, scheme.block, strict=True)
        blocks = math.prod(size // (step or size) for size, step in sizes)
        inner = [count, 4 * blocks, blocks * (scheme.name == "torchao-int8")]
    size = sum(map(subclasses.aligned, inner))
    return StandIn(count).mark(torch.empty(size, dtype=torch.uint8))


def _mark_fp8(module: nn.Module) -> None:
    own, weights = modules.own_parameters(module), fp8.scales_of_weights(module)
    for key in fp8.parameter_names(module):
        per_element = 1 if own[key].is_floating_point() else 2  # int8 holds pairs of FP4
        own[key] = StandIn(per_element * own[key].numel() * (key in weights)).mark(own[key].data)

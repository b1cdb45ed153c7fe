"""Stand-ins for the kernels that take other memory on a GPU than on the CPU.

Each allocates what CUDA's kernel does, saves what it saves for backward, and computes nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...compat import modules
from ...compat.fsdp2 import setting
from ...compiling import formulas, loss
from ...quantization import fp8
from ..models.schemes import Scheme
from ..models.stand_ins import StandIn


@contextmanager
def as_on_cuda() -> Iterator[None]:
    functions = {"scaled_dot_product_attention": _attention, "dropout": _dropout}
    with setting(F, **functions), setting(loss, _losses=_compiled_losses):
        yield


def _compiled_losses(formula: Any, *unused: Any) -> Tensor:
    """The loss under `compile=`, which fuses all that follows the head's product."""
    while isinstance(formula, formulas.Call) and formula.name != "linear":
        formula = formula.args[0]
    return _FusedLoss.apply(formulas.evaluate(formula))


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(logits: Tensor) -> Tensor:
        return logits.new_empty(len(logits), dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:  # as `torch.func` needs it
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.empty_like(*ctx.saved_tensors)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA saves a mask of bools, and the CPU one of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *unused: Any, **options: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # each call makes its own copy
        attn_mask = query.new_empty(attn_mask.shape)
    groups = query.size(-3) // key.size(-3) if options.get("enable_gqa") else 1
    # Before torch 2.14 only flash attention takes grouped heads, and it needs 16 bits and no mask.
    is_flash = query.element_size() == 2 and attn_mask is None
    if groups == 1 or is_flash or torch.__version__ >= "2.14":
        return _FusedAttention.apply(query, key, value, attn_mask)
    key, value = (tensor.float().repeat_interleave(groups, -3) for tensor in (key, value))
    scores = (query.float() * 1) @ key.mT  # the math kernel, which scales and works in float32
    return (scores.softmax(-1) @ value).to(query.dtype)


class _FusedAttention(torch.autograd.Function):
    """Flash or memory-efficient attention, which never holds the tokens x tokens scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        *batch, heads, tokens, _ = query.shape
        output = query.new_empty(*batch, tokens, heads, value.size(-1)).transpose(-2, -3)
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, mask, *_ = ctx.saved_tensors
        # The queries' gradient is summed in float32, and those of shared heads after the kernel.
        workspace = [torch.empty_like(query, dtype=torch.float32)]
        if key.size(-3) < query.size(-3):
            workspace += [torch.empty_like(query), torch.empty_like(query)]
        of_mask = None
        if ctx.needs_input_grad[3]:
            of_mask = mask.new_empty(*query.shape[:-1], key.size(-2))
        return *map(torch.empty_like, (query, key, value)), of_mask


def dequantize_in_calls(model: nn.Module, scheme: Scheme) -> None:
    """Let the layers of `model` that have stand-ins for quantised weights be called."""
    for layer in modules.walk(model):
        weight = modules.own_parameters(layer).get("weight")
        is_linear = isinstance(layer, nn.Linear) or hasattr(layer, "nf")  # or GPT-2's Conv1D
        if is_linear and weight is not None and StandIn.is_on(weight):
            width: Any = getattr(layer, "nf", None) or layer.out_features
            vars(layer)["forward"] = partial(_linear, width, scheme.name == "int8")
        elif not isinstance(layer, nn.Embedding) and fp8.scales_of_weights(layer):
            vars(layer)["forward"] = partial(_fp8_experts, layer)


def _linear(width: int, keeps_input: bool, input: Tensor) -> Tensor:
    return _QuantizedProduct.apply(input, width, keeps_input)


def _fp8_experts(layer: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """The tensors of transformers' grouped products, with one row for each choice of an expert."""
    first = layer.gate_up_proj if hasattr(layer, "gate_up_proj") else layer.up_proj
    rows = _linear(first.size(1), False, hidden.repeat_interleave(chosen.size(-1), 0))
    halves = rows.chunk(2 if hasattr(layer, "gate_up_proj") else 1, -1)
    rows = _linear(hidden.size(-1), False, F.silu(halves[0]) * halves[-1])
    return (rows.view(*shares.shape, -1) * shares.unsqueeze(-1)).sum(1).to(hidden.dtype)


class _QuantizedProduct(torch.autograd.Function):
    """A product with a frozen, quantised weight. Forward and backward each dequantise the weight,
    and drop that copy at once."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, width: int, keeps_input: bool) -> Tensor:
        ctx.depth = input.size(-1)
        # bitsandbytes' 8-bit product keeps its input where activation checkpointing cannot drop it.
        ctx.kept = input if keeps_input else None
        return input @ input.new_empty(ctx.depth, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad @ grad.new_empty(grad.size(-1), ctx.depth), None, None

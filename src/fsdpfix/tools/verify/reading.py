"""Reading full weights and gradients out of a model, however it was sharded."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp1, subclasses, tensors
from ...compat.modules import plain_name
from ...quantization import packing

Tensors = dict[str, Tensor]


def weights(outer: nn.Module, inner: nn.Module) -> Tensors:
    """The parameters of `inner`, which `outer` is or wraps. Every rank must call this."""
    with _summoned(outer, with_grads=False):
        return {plain_name(name): _full_on_cpu(param) for name, param in inner.named_parameters()}


def gradients(outer: nn.Module, inner: nn.Module, names: set[str]) -> Tensors | None:
    """The full gradients of `names`, with zeros where there is none. Return None under FSDP1 if
    only its flat parameters have gradients."""
    if fsdp1.shows_flat_parameters(outer):
        return None
    with _summoned(outer, with_grads=True):
        return {
            plain_name(name): _full_on_cpu(
                torch.zeros_like(param) if param.grad is None else param.grad
            )
            for name, param in inner.named_parameters()
            if plain_name(name) in names
        }


def _summoned(model: nn.Module, with_grads: bool) -> AbstractContextManager[Any]:
    if not (units := fsdp1.units(model)):
        return nullcontext()
    return units[0].summon_full_params(model, writeback=False, with_grads=with_grads)


def _full_on_cpu(value: Tensor) -> Tensor:
    """A copy of the full tensor on CPU. A quantised tensor is returned as its raw bytes."""
    how = packing.of(value)
    full = tensors.full_tensor(value) if tensors.is_dtensor(value) else value
    is_wrapped = tensors.is_packed(value) and subclasses.is_wrapper(full)
    full = subclasses.as_bytes(full) if is_wrapped else full.data.clone()
    full = full.as_subclass(Tensor).cpu()
    is_bytes = (how and not how.is_plain) or (full.is_floating_point() and full.element_size() == 1)
    return full.view(torch.uint8) if is_bytes else full

"""LoRA for a mixed batch, as two batched products whatever the number of adapters.

Each row gets its own copy of its adapter's factors, padded with zeros to one rank. So no product
has a term from another row, and a NaN stays with its adapter. One wide product with a mask would
spread it, since zero times NaN is NaN.
"""

import functools
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import tensors
from .mix import Mix


class Lora(NamedTuple):
    """One adapter on one layer."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    rank: int
    scaling: float
    dropout: float


class Factors(NamedTuple):
    """The adapters of a batch on one layer, row after row."""

    a: Tensor  # (rows, rank, inputs)
    b: Tensor  # (rows, outputs, rank)
    scaling: Tensor  # (rows, 1, 1)
    kept: Tensor | None  # the same shape: the share of the inputs that dropout keeps


def by_row(loras: Mapping[str, Lora], mix: Mix, *, for_compiling: bool) -> Factors:
    """The factors for `mix`. A row whose name is not among `loras` gets zeros.

    The shapes, the dtype and the presence of dropout follow from all of `loras`, whether a row has
    them or not. `for_compiling` does the same for `requires_grad`, so that no mix compiles again.
    """
    used, first = [loras.get(name) for name in mix.names], next(iter(loras.values()))
    rank, device = max(lora.rank for lora in loras.values()), first.a.device
    dtype = functools.reduce(torch.promote_types, {lora.a.dtype for lora in loras.values()})
    missing = [rank - lora.rank if lora else rank for lora in used]
    joined = []
    for dim, factor_of in enumerate([attrgetter("a"), attrgetter("b")]):  # `dim` has its rank
        width = factor_of(first).size(1 - dim)
        pads = [_zeros(count, width, dim, dtype, device) if count else None for count in missing]
        factor = _Join.apply(mix.slots, dim, pads, *[lora and factor_of(lora) for lora in used])
        factor = factor if factor.dtype == dtype else factor.to(dtype)
        if for_compiling and torch.is_grad_enabled() and not factor.requires_grad:
            factor.requires_grad_(any(factor_of(lora).requires_grad for lora in loras.values()))
        joined.append(factor)

    def for_rows(values: list[float]) -> Tensor:
        """A new object each time: dynamo compiles again if other inputs become the same one."""
        column = tuple([values[slot] for slot in mix.slots])
        return on_device(column, torch.promote_types(dtype, torch.float32), device).view(-1, 1, 1)

    kept = [1 - lora.dropout if lora else 0.0 for lora in used]
    scaling = [lora.scaling / p if lora and p else 0.0 for lora, p in zip(used, kept, strict=True)]
    drops = any(lora.dropout for lora in loras.values())
    return Factors(joined[0], joined[1], for_rows(scaling), for_rows(kept) if drops else None)


def added(result: Tensor, x: Tensor, factors: Factors) -> Tensor:
    """The base layer's `result` for `x`, plus each row's adapter, in the dtypes that PEFT uses."""
    x = x.reshape(x.size(0), -1, x.size(-1)).to(factors.a.dtype)
    if factors.kept is not None:
        x = x * (torch.rand(x.shape, device=x.device) < factors.kept)
    low = torch.bmm(x, factors.a.mT).mul_(factors.scaling)
    change = torch.bmm(low, factors.b.mT)
    return (result + change.view(result.shape)).to(result.dtype)


class _Join(torch.autograd.Function):
    """Stacks each row's factor, with its padding, in one `torch.cat`.

    Autograd's own backward would launch kernels for each row, to slice, add and copy its gradient.
    Only the factors that a row has are inputs, so any other adapter's gradient stays None.
    """

    @staticmethod
    def forward(ctx: Any, slots: tuple[int, ...], dim: int, pads: Any, *factors: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.slots, ctx.dim = slots, dim
        ctx.ranks = [0 if factor is None else factor.size(dim) for factor in factors]
        pieces = (piece for slot in slots for piece in (factors[slot], pads[slot]))
        joined = torch.cat([piece for piece in pieces if piece is not None], dim)
        return joined.unflatten(dim, (len(slots), -1)).movedim(dim, 0).detach()  # not as a view

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> Any:
        slots, dim, ranks = ctx.slots, ctx.dim, ctx.ranks
        if grads is None:
            return (None,) * (3 + len(ranks))
        if len(slots) > len(ranks):  # some rows share an adapter
            wide = torch.promote_types(grads.dtype, torch.float32)
            sums = grads.new_zeros(len(ranks), *grads.shape[1:], dtype=wide)
            index = on_device(slots, torch.int64, grads.device)
            grads = sums.index_add_(0, index, grads.to(wide)).to(grads.dtype)
        full = grads.size(1 + dim)
        pairs = zip(grads.contiguous().unbind(), ranks, strict=True)
        cut = (g if rank == full else g.narrow(dim, 0, rank) if rank else None for g, rank in pairs)
        return None, None, None, *cut


@functools.lru_cache(maxsize=64)
def _zeros(rank: int, width: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with tensors.outside_inference_mode():
        return torch.zeros((width, rank) if dim else (rank, width), dtype=dtype, device=device)


@functools.lru_cache(maxsize=64)
def on_device(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A constant that all layers share. Copying it does not wait for the device."""
    with tensors.outside_inference_mode():
        return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)

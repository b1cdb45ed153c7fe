"""Refusals that both generations of FSDP share. They change nothing."""

import warnings
from collections.abc import Iterable

from torch import nn

from ..compat import fsdp_version, tensors
from ..errors import FsdpFixError
from ..planning import Plan
from ..runtime import agreement
from ..runtime.ranks import Ranks


def require_unsharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if fsdp_version(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise FsdpFixError(
                f"{name or 'The model'} is already sharded or wrapped ({type(module).__name__}). "
                "Shard a model once, after adding its adapters."
            )
    for name, param in model.named_parameters():
        if tensors.is_dtensor(param):
            raise FsdpFixError(
                f"{name} is already sharded (a DTensor). Pass a model whose parameters are whole; "
                "tensor parallelism is not supported."
            )
        if nn.parameter.is_lazy(param):
            raise FsdpFixError(f"{name} has no shape yet. Run one forward pass before sharding.")


def warn_of_whole_integers(replicated: Iterable[nn.Parameter]) -> None:
    if packed := [p for p in replicated if not p.is_floating_point() and p.numel() > 1e6]:
        warnings.warn(
            f"{len(packed)} large integer weights cannot be sharded here, so every rank holds "
            "them whole. For 4-bit weights, set bnb_4bit_quant_storage=torch.bfloat16.",
            stacklevel=4,
        )


def require_same_everywhere(model: nn.Module, plan: Plan, settings: str, ranks: Ranks) -> None:
    lines = agreement.describe(agreement.model_tensors(model))
    lines += [f"{name} replicated" for name in plan.replicated]
    lines += [f"a unit '{unit.name}' of {unit.numel} elements" for unit in reversed(plan.units)]
    agreement.require_same([*lines, settings], ranks)

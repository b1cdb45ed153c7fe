"""Refusals that both generations of FSDP share. They change nothing."""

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


def require_same_everywhere(model: nn.Module, plan: Plan, settings: str, ranks: Ranks) -> None:
    lines = agreement.describe(agreement.model_tensors(model))
    lines += [f"{name} replicated" for name in plan.replicated]
    lines += [f"a unit '{unit.name}' of {unit.numel} elements" for unit in reversed(plan.units)]
    agreement.require_same([*lines, settings], ranks)

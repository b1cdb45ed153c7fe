"""The line that tells the user that a model was sharded, and how."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..compat import meshes, modules, subclasses, tensors
from ..planning import Plan
from ..planning.sizes import budget_text
from ..unwrap import unwrap

# Set by `patch()`. Then nothing in the script shows that fsdpfix took effect, so the line is
# printed even if logging would hide it.
patched = False


def log(model: nn.Module, how: str, layout: str, units: str, resident: int = 0) -> None:
    """Log the line. Call it on one rank. It reads sizes only, so it causes no host sync."""
    logger = logging.getLogger("fsdpfix")
    prints = patched and not _is_silenced(logger) and not _shows_info(logger)
    if not (prints or logger.isEnabledFor(logging.INFO)):
        return
    size = sum(subclasses.nbytes(tensors.local(param)) for param in model.parameters())
    memory = f"{budget_text(size)} of weights a rank"
    memory += f", and up to {budget_text(resident)} resident" if resident else ""
    name = type(unwrap(model)).__name__.removeprefix("FSDP")
    line = f"fsdpfix: sharded {name} with {how}: {layout}; {units}; {memory}."
    logger.info("%s", line)
    if prints:
        print(line, file=sys.stderr, flush=True)


def _is_silenced(logger: logging.Logger) -> bool:
    """Whether the user has asked for quiet. The root logger's level does not count: it is WARNING
    by default, and frameworks set it."""
    quiet = os.environ.get("FSDPFIX_QUIET", "").lower() not in ("", "0", "false", "no", "off")
    return quiet or max(logger.level, logger.manager.disable + 1) > logging.INFO


def _shows_info(logger: logging.Logger) -> bool:
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
    return logger.isEnabledFor(logging.INFO) and any(
        handler.level <= logging.INFO and not isinstance(handler, logging.NullHandler)
        for handler in handlers
    )


def base_bytes(model: nn.Module, plan: Plan, param_dtype: torch.dtype | None) -> int:
    """The unsharded size of the frozen base, which is the most that `resident=` can keep."""
    names = {name for unit in plan.units for name in unit.parameters}.difference(plan.adapters)
    size = 0
    for name, param in modules.named_parameters(model):
        if name in names and not param.requires_grad:
            is_cast = param.is_floating_point() and param.dtype.itemsize > 1
            size += param.numel() * ((is_cast and param_dtype) or param.dtype).itemsize
    return size


def units_of(plan: Plan) -> str:
    kinds = Counter(unit.kind for unit in plan.units)
    listed = ", ".join(kind if n == 1 else f"{n} {kind}s" for kind, n in kinds.items())
    text, adapters = f"{counted(len(plan.units), 'unit')} ({listed})", set(plan.adapters)
    if not adapters:
        return text
    if adapters.issubset(plan.replicated):
        return f"{text}, adapters replicated"
    in_blocks = any(adapters.intersection(unit.parameters) for unit in plan.units[1:])
    in_root = adapters.intersection(plan.units[0].parameters)
    places = ["the root"] * bool(in_root) + ["their blocks"] * in_blocks
    return f"{text}, adapters in {' and '.join(places)}"


def mesh_of(ranks: int, replicas: int, beside: Iterable[Any] = ()) -> str:
    """`beside` has the meshes of tensor and expert parallelism."""
    text = counted(ranks, "rank") + f" in {replicas} replicas" * (replicas > 1)
    others = [f"{'/'.join(meshes.names(mesh)) or 'a mesh'} of {mesh.size()}" for mesh in beside]
    return f"{text}, beside {' and '.join(others)}" if others else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

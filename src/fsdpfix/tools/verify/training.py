"""A few steps of training, the same on the ranks and in the one process."""

import copy
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FsdpFixError
from . import reading
from .reading import Tensors


@dataclass
class Trace:
    """What one training run recorded, for the comparison."""

    losses: dict[tuple[int, int], float] = field(default_factory=dict)  # by (step, rank)
    gradients: list[Tensors | None] = field(default_factory=list)  # by step
    weights: Tensors = field(default_factory=dict)
    low_precision: bool = False  # some layer computed in 16 bits

    def note_precision(self, module: nn.Module, args: Any, output: Any) -> None:
        self.low_precision |= getattr(output, "dtype", None) in (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Trial:
    """Everything that the sharded run and the unsharded one have in common."""

    model: nn.Module | Callable[[], nn.Module]
    batches: Sequence[Sequence[Any]]  # by step, then by rank // tp
    loss: Callable[[nn.Module, Any], Tensor]
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    device: str
    tp: int = 1  # the tensor-parallel size: this many consecutive ranks share a batch

    def build(self) -> nn.Module:
        """A fresh model, the same each time."""
        seed(0)
        model = copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise FsdpFixError(f"model() returned a {type(model).__name__}. Return the module.")
        model.zero_grad(set_to_none=True)
        return model

    @torch.enable_grad()
    def train(
        self, outer: nn.Module, inner: nn.Module, trained: set[str], ranks: Sequence[int]
    ) -> Trace:
        """Train on the batches of `ranks`: one rank's own, or all of them in the unsharded process.

        `outer` is the module to call, and `inner` the model, which `outer` is or wraps.
        """
        trace = Trace()
        optimizer = self.optimizer([param for param in outer.parameters() if param.requires_grad])
        leaves = [module for module in inner.modules() if next(module.children(), None) is None]
        for step, batches in enumerate(self.batches):
            for rank in ranks:
                seed(1 + step * len(batches) + rank)  # dropout draws the same in both runs
                with ExitStack() as hooks:
                    for leaf in leaves:
                        hooks.enter_context(leaf.register_forward_hook(trace.note_precision))
                    loss = self.loss(outer, _moved(batches[rank], self.device))
                (loss / len(ranks)).backward()
                trace.losses[step, rank] = loss.item()
            trace.gradients.append(reading.gradients(outer, inner, trained))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        trace.weights = reading.weights(outer, inner)
        return trace


def seed(value: int) -> None:
    random.seed(value)
    torch.manual_seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value)


def model_loss(model: nn.Module, batch: Any) -> Tensor:
    """Call the model on the batch, and take the loss that it returns."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple | list) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise FsdpFixError(
            "The model returns no loss. Put labels in the batches, or pass "
            "loss=lambda model, batch: ..."
        )
    return loss


def adamw(params: list[nn.Parameter]) -> torch.optim.Optimizer:
    # Weight decay makes a zero gradient and a missing one give different weights. A large eps keeps
    # Adam from amplifying rounding noise.
    return torch.optim.AdamW(params, lr=3e-3, eps=1e-3, weight_decay=0.1, foreach=False)


def _moved(value: Any, device: str) -> Any:
    """A copy on `device`, since a model may write to its inputs."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device) for each in value)
    return value

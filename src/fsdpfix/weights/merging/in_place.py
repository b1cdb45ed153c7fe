"""The base model's weights as verl reads them: without the adapter, or merged in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import purge_fsdp, subclasses, tensors
from ...fsdp1 import summoning
from ...planning.tree import is_adapter_layer
from ...quantization import bnb
from ..checkpoint import rank_local_state
from ..shards import base, transfer
from ..shards.clone import UnshardedClone
from ..shards.view import View


def unmerged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each full tensor on CPU, under the base model's names. One layer is gathered at a time."""
    view = View(model)
    for layer in base.layers_of(view):
        shards = UnshardedClone(view, layer.module, deep=layer.adapted).params
        rank_local_state.require_alike(view, shards, "export the weights")
        full = transfer.all_gather(shards, view.holders(), transfer.CPU)
        clone = UnshardedClone(view, layer.module, full, copy_buffers=True, deep=layer.adapted)
        for name, tensor in base.named_tensors(clone.module, layer.prefix):
            yield name, tensor.detach().cpu()


def _mergeable_layers(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if is_adapter_layer(m) and hasattr(type(m), "merge")]


@torch.no_grad()
def set_merged(model: nn.Module, merge: bool) -> None:
    """Merge the active adapters into the model's own weights, or unmerge them."""
    purge_fsdp(model)
    # Under `apply_fsdp2`, each layer gathers its own weights to merge.
    with summoning.summoned(model):
        for layer in _mergeable_layers(model):
            if layer.merged != merge:
                layer.merge() if merge else layer.unmerge()


def _memory_of(model: nn.Module) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's weights, including the scales of quantised ones."""
    for param in model.parameters():
        for tensor in *subclasses.leaves(tensors.local(param)), *bnb.scales(param):
            yield tensor.detach()


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Merge the adapters in place for the length of the block.

    The weights are then restored from a copy on CPU, since unmerging would leave rounding errors.
    """
    purge_fsdp(model)
    backup = [tensor.to("cpu", copy=True) for tensor in _memory_of(model)]
    before = {layer: list(layer.merged_adapters) for layer in _mergeable_layers(model)}

    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        # verl 0.7 and 0.8 read these tensors after the block, when the shards are unmerged again.
        state = type(model).state_dict(model, *args, **kwargs)
        state.update(
            {name: value.clone() for name, value in state.items() if torch.is_tensor(value)}
        )
        return state

    vars(model)["state_dict"] = state_dict
    try:
        set_merged(model, True)
        yield
    finally:
        vars(model).pop("state_dict", None)
        purge_fsdp(model)
        for tensor, saved in zip(_memory_of(model), backup, strict=True):
            tensor.copy_(saved)
        for layer, names in before.items():
            layer.merged_adapters = names

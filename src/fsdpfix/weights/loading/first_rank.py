"""Sharding a model whose weights only the first rank has loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...compat import modules, tensors
from ...distributed.consistency import model_tensors
from ...distributed.ranks import Ranks


@contextmanager
def weights_from_first_rank(model: nn.Module, ranks: Ranks, offload: bool) -> Iterator[None]:
    """Shard `model` inside this block, after which every rank gets the first rank's weights.

    The other ranks receive one full tensor at a time, and keep only their shard of it.
    """
    # Detached, because sharding moves buffers and replicated parameters to the device.
    full = {name: tensor.detach() for name, tensor in model_tensors(model) if ranks.is_first}
    if not ranks.is_first:
        _drop_frozen_weights(model)
    yield

    def device_of(tensor: Tensor) -> torch.device:
        return torch.device("cpu") if offload and tensors.is_dtensor(tensor) else ranks.device

    modules.allocate(model, device_of)
    with torch.no_grad():
        for name, tensor in model_tensors(model):
            value = ranks.broadcast(full.pop(name) if ranks.is_first else tensor)
            if tensors.is_dtensor(tensor):
                value = tensors.local_slice(value, tensor)
            tensors.local(tensor).copy_(value)
            del value  # or the device holds two


def _drop_frozen_weights(model: nn.Module) -> None:
    """Put the frozen weights on meta. `model.to("meta")` would untie those that are shared."""
    dropped: dict[nn.Parameter, nn.Parameter] = {}
    for table, name, param in modules.places(model):
        if not param.requires_grad:
            table[name] = dropped.setdefault(param, nn.Parameter(param.to("meta"), False))

"""Giving FSDP1 real weights that are the same on every rank, one unit at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..distributed import checks, consistency
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError


class ParamInit:
    """Replaces `sync_module_states`, which needs a GPU, and `param_init_fn`, which unties."""

    def __init__(
        self, model: nn.Module, initialise: Callable[[nn.Module], None] | None, ranks: Ranks
    ) -> None:
        self._ranks, self._initialise = ranks, initialise
        with ranks.raise_on_all_ranks("shard the model"):
            empty = [name for name, value in consistency.model_tensors(model) if value.is_meta]
            if empty and ranks.is_first and initialise is None:
                raise FsdpFixError(
                    f"{empty[0]} is on the meta device, and FSDP1 needs its values. Load the "
                    "weights on the first rank, or give a param_init_fn in fsdp_kwargs."
                )
        self._first_is_empty = bool(ranks.maximum([ranks.is_first and bool(empty)])[0])
        is_loaded = not ranks.maximum([bool(empty)])[0]  # or the first rank is meant to send them
        self._frozen = set(checks.frozen_base(model)) if is_loaded else set()
        places: dict[int, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, param in modules.own_parameters(module).items():
                places.setdefault(id(param), []).append((module, name))
        self._places = {name: places[id(p)] for name, p in modules.named_parameters(model)}
        with ranks.raise_on_all_ranks("shard the model"):
            buffers = [
                self._real(module, name)
                for module in model.modules()
                for name, _ in list(module.named_buffers(recurse=False))
            ]
        differed = set(map(id, consistency.start_from_first_rank(buffers, ranks)))
        named = model.named_buffers()
        self.replaced = self._frozen & {name for name, each in named if id(each) in differed}

    def module_of(self, name: str) -> nn.Module:
        return self._places[name][0][0]

    def parameters(self, names: Sequence[str]) -> list[nn.Parameter]:
        """The parameters of these names, holding the first rank's values."""
        params = []
        with self._ranks.raise_on_all_ranks("shard the model"):
            for name in names:
                params.append(self._real(*self._places[name][0]))
                for module, key in self._places[name]:
                    modules.own_parameters(module)[key] = params[-1]
        differed = set(map(id, consistency.start_from_first_rank(params, self._ranks)))
        named = zip(names, params, strict=True)
        self.replaced |= self._frozen & {name for name, each in named if id(each) in differed}
        return params

    def _real(self, module: nn.Module, name: str) -> Any:
        if getattr(module, name).is_meta and self._initialise and self._first_is_empty:
            self._initialise(module)
        value: Tensor = getattr(module, name)
        if value.is_meta:
            if self._ranks.is_first:
                raise FsdpFixError(
                    f"param_init_fn left {name} of {type(module).__name__} on the meta device. "
                    "It must give each module's own parameters and buffers their values."
                )
            real = torch.zeros_like(value, device="cpu")  # only its shard is to be moved
            is_parameter = isinstance(value, nn.Parameter)
            setattr(module, name, nn.Parameter(real, value.requires_grad) if is_parameter else real)
        return getattr(module, name)

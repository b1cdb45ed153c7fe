"""Giving FSDP1 real weights that are the same on every rank, one unit at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..distributed import checks, consistency
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from .flat_param import Place


class ParamInit:
    """Does the work of FSDP1's `sync_module_states`, which needs a GPU there, and calls its
    `param_init_fn` without untying shared weights. Making one broadcasts the buffers."""

    def __init__(
        self, model: nn.Module, init_fn: Callable[[nn.Module], None] | None, ranks: Ranks
    ) -> None:
        self._ranks, self._init_fn = ranks, init_fn
        with ranks.raise_on_all_ranks("shard the model"):
            on_meta = [name for name, value in consistency.model_tensors(model) if value.is_meta]
            if on_meta and ranks.is_first and init_fn is None:
                raise FsdpFixError(
                    f"{on_meta[0]} is on the meta device, and FSDP1 needs its values. Load the "
                    "weights on the first rank, or give a param_init_fn in fsdp_kwargs."
                )
        flags = ranks.maximum([ranks.is_first and bool(on_meta), bool(on_meta)])
        self._first_is_on_meta, any_is_on_meta = flags
        # The names of the frozen tensors that differed between the ranks, for a warning. It stays
        # empty if some rank is on meta: then the user wants the first rank's weights sent.
        self.replaced: set[str] = set()
        self._frozen = set() if any_is_on_meta else set(checks.frozen_base(model))
        places: dict[int, list[Place]] = {}
        for module in model.modules():
            for name, param in modules.own_parameters(module).items():
                places.setdefault(id(param), []).append((module, name))
        self._places = {name: places[id(p)] for name, p in modules.named_parameters(model)}
        with ranks.raise_on_all_ranks("shard the model"):
            buffers = [
                self._materialize(module, name)
                for module in model.modules()
                for name, _ in list(module.named_buffers(recurse=False))
            ]
        self._broadcast(buffers, model.named_buffers())

    def module_of(self, name: str) -> nn.Module:
        return self._places[name][0][0]

    def parameters(self, names: Sequence[str]) -> list[nn.Parameter]:
        """Materialize and return the named parameters, with the first rank's values."""
        params = []
        with self._ranks.raise_on_all_ranks("shard the model"):
            for name in names:
                params.append(self._materialize(*self._places[name][0]))
                for module, key in self._places[name]:
                    modules.own_parameters(module)[key] = params[-1]
        self._broadcast(params, zip(names, params, strict=True))
        return params

    def _broadcast(self, values: Sequence[Tensor], named: Iterable[tuple[str, Tensor]]) -> None:
        differed = set(map(id, consistency.start_from_first_rank(values, self._ranks)))
        self.replaced |= self._frozen & {name for name, value in named if id(value) in differed}

    def _materialize(self, module: nn.Module, name: str) -> Any:
        """Return a tensor of `module`, taken off the meta device if it was there."""
        if getattr(module, name).is_meta and self._init_fn and self._first_is_on_meta:
            self._init_fn(module)
        value: Tensor = getattr(module, name)
        if value.is_meta:
            if self._ranks.is_first:
                raise FsdpFixError(
                    f"param_init_fn left {name} of {type(module).__name__} on the meta device. "
                    "It must give each module's own parameters and buffers their values."
                )
            real = torch.zeros_like(value, device="cpu")  # only its shard will go to the device
            is_parameter = isinstance(value, nn.Parameter)
            setattr(module, name, nn.Parameter(real, value.requires_grad) if is_parameter else real)
        return getattr(module, name)

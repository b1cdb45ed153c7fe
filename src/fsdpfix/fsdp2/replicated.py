"""The replicated parameters of a model from `apply_fsdp2`: finding them, and casting them."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, tensors
from ..distributed import replication
from ..distributed.ranks import Ranks
from ..engine import copies, forward_writes, rank_local, summing
from . import rank_local_bases

_ALIGNMENT = 8  # elements, so 16 bytes or more, as kernels like
_wider = cache(torch.promote_types)


@dataclass(frozen=True)
class _Cast:
    """A parameter and its cast, whose `requires_grad` is kept alike."""

    twins: tuple[Tensor, Tensor]


class Replicated:
    """`kwargs` are `fully_shard`'s, if its policies are to cover these parameters too.

    Then the modules hold casts, on the device, for the length of a pass, as they hold unsharded
    parameters.
    """

    def __init__(
        self, model: nn.Module, ranks: Ranks, kwargs: Mapping[str, Any], adapters: set[str]
    ) -> None:
        self._model, self._ranks, self.policy = model, ranks, kwargs.get("mp_policy")
        offloads = hasattr(kwargs.get("offload_policy"), "pin_memory")
        self._offloads = offloads and ranks.device.type != "cpu"
        self._adapter_names, self.has_adapters = adapters, bool(adapters)
        self.adapters: set[int] = set()  # the `id` of each that is an adapter, frozen or not
        self.params: list[nn.Parameter] = []
        self._ids: set[int] = set()
        self.casts: dict[Tensor, nn.Parameter] = {}
        self.pending: dict[Tensor, Tensor] = {}  # this rank's gradients, not yet averaged
        # For each module that holds a cast parameter: its `_parameters`, the key, and the two.
        self._places: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []
        self._links: list[_Cast] = []
        self._cast_from: list[Any] | None = None  # the dtypes and shapes behind `casts`
        self.writes: forward_writes.Writes | None = None
        self._users, self._lock = 0, threading.Lock()  # threads may share `gathered`

    def is_offloaded(self, param: Tensor) -> bool:
        return self._offloads and tensors.holds_values(param)

    def move(self, params: Sequence[nn.Parameter]) -> None:
        """To the device; or under offload to the CPU, as hosts expect a model in one place."""
        on_cpu = list(filter(self.is_offloaded, params)) if self._offloads else []
        others = list(filterfalse(self.is_offloaded, params)) if on_cpu else params
        for device, batch in (torch.device("cpu"), on_cpu), (self._ranks.device, others):
            replication.move(away := [param for param in batch if param.device != device], device)
            for param in away:
                param.grad = None if param.grad is None else param.grad.to(device)

    def update(self, params: Iterable[nn.Parameter]) -> None:
        """Take these as the model's replicated parameters. New ones start from the first rank's."""
        found = list(dict.fromkeys(params))
        if new := [param for param in found if id(param) not in self._ids]:
            rank_local_bases.check(
                self._model, rank_local.is_rank_local, self._ranks, set(map(id, new))
            )
            replication.sync_replicated(self._model, new, self._ranks, self.move)
        self.params, self._ids, self._cast_from = found, set(map(id, found)), None
        named = modules.named_parameters(self._model) if self._adapter_names else ()
        self.adapters = {id(param) for name, param in named if name in self._adapter_names}

    def knows(self, params: Iterable[Tensor]) -> bool:
        """Whether each is a shard, or is known to be replicated."""
        return all(tensors.is_our_shard(param) or id(param) in self._ids for param in params)

    def catch_up(self) -> None:
        """Before a pass: move the parameters back, and remake casts that no longer fit."""
        self.move(self.params)
        if getattr(self.policy, "param_dtype", None) is None and not self._offloads:
            return
        if self._cast_from != (now := [(param.dtype, param.shape) for param in self.params]):
            self._cast_from = now
            self._make_casts()
            places = (each for each in modules.places(self._model) if each[2] in self.casts)
            self._places = [(*place, self.casts[place[2]]) for place in places]
            self._links = list(map(_Cast, self.casts.items()))
            for each in self._links:
                copies.link(each)

    def _make_casts(self) -> None:
        """New casts of one dtype share a storage, so one copy-on-write mark covers them all."""
        override = getattr(self.policy, "param_dtype_override_fn", None)  # from torch 2.16
        old, self.casts, new = self.casts, {}, defaultdict(list)
        for param in filter(tensors.holds_values, self.params):
            dtype = (override and override(param)) or getattr(self.policy, "param_dtype", None)
            dtype, cast = dtype or param.dtype, old.get(param)
            if cast is not None and (cast.shape, cast.dtype) == (param.shape, dtype):
                self.casts[param] = cast  # a graph that waits for its backward pass may have it
            elif dtype != param.dtype or self._offloads:
                new[dtype].append(param)
        for dtype, params in new.items():
            sizes = [param.numel() + -param.numel() % _ALIGNMENT for param in params]
            # No cast starts at offset 0: `torch.compile` would take that one to be written to.
            flat = torch.empty(_ALIGNMENT + sum(sizes), dtype=dtype, device=self._ranks.device)
            for param, padded in zip(params, flat[_ALIGNMENT:].split(sizes), strict=True):
                shaped = padded[: param.numel()].view(param.shape).data
                self.casts[param] = nn.Parameter(shaped, param.requires_grad)

    def use_casts(self, *, fresh: bool) -> None:
        """Put the casts on the modules, until `restore` has been called as often as this.

        With `fresh`, they first take the parameters' current values.
        """
        with self._lock:
            self._users += 1
            if self._users > 1 or not self.casts:
                return
            for table, name, param, cast in self._places:
                if table.get(name) is param:
                    table[name] = cast
            if fresh:  # through `.data`, so that a pending backward pass sees no change
                casts = list(self.casts.values())
                memory = [cast.data for cast in casts]
                with tensors.outside_inference_mode():
                    tensors.copy_each(memory, list(self.casts))
                self.writes = forward_writes.Writes(casts, memory)

    def restore(self, *, for_all: bool = False) -> None:
        """Put the parameters back, with whatever the forward pass wrote to their casts."""
        with self._lock:
            self._users = 0 if for_all else max(self._users - 1, 0)
            if self._users:
                return
            for table, name, param, cast in self._places:
                if table.get(name) is cast:
                    table[name] = param
            if self.writes is not None:
                (written, _), self.writes = self.writes.finish(), None
                pairs = list(self.casts.items()) if written else []
                forward_writes.merge([pairs[at] for at in written])

    def collect(self) -> None:
        """Move what autograd has accumulated to `pending`."""
        for pairs in zip(self.params, self.params, strict=True), self.casts.items():
            new = {}
            for param, holder in pairs:
                if (grad := holder.grad) is not None:
                    new[param], holder.grad = grad, None
            again = list(filter(self.pending.__contains__, new)) if self.pending else []
            totals, grads = [self.pending[p] for p in again], [new[p] for p in again]
            dtypes = [_wider(param.dtype, new[param].dtype) for param in again]
            self.pending.update(new)
            self.pending.update(zip(again, summing.add_up(totals, grads, dtypes), strict=True))

"""Refusing a training loop in which each rank would train a different adapter.

FSDP does not average the gradients of an adapter that is added after sharding. The loop may still
be right, if it shards or averages the adapter itself. So before each of the first few optimizer
steps, the ranks compare the adapter's values and gradients, and raise if they differ.

The first step also shows that fsdpfix has not taken the model over, so a model that plain FSDP2 has
sharded gets its warning here.
"""

import logging
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import stock_units, tensors, watching
from ..distributed.ranks import Ranks
from ..engine import optimizer_hook
from ..errors import FsdpFixError
from ..fsdp2.runtime import runtimes_in
from . import presharded, wrapped

_STEPS_CHECKED = 3
# Relative to the norm. Ranks that compute the same gradient in bf16 may round it differently.
_TOLERANCE = 0.05
# Optimizers from other packages may average the gradients inside `step`, so for those only the
# weights are compared.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.", "bitsandbytes.", "torchao.", "peft.")
_WATCHES: weakref.WeakKeyDictionary[nn.Module, "_Watch"] = weakref.WeakKeyDictionary()


def watch(model: nn.Module) -> None:
    """Call this after an adapter is added to `model`."""
    if dist.is_initialized() and not runtimes_in(model):
        _WATCHES[model] = _Watch(model)
        optimizer_hook.HOOK.keep_for(_WATCHES[model])


def forget() -> None:
    """Stop watching every model."""
    while _WATCHES:  # release each explicitly, since a traceback may keep it alive
        optimizer_hook.HOOK.release(_WATCHES.popitem()[1])


class _Watch:
    """The check for one model. It implements `optimizer_hook.Trained`, to run before each step."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._steps = weakref.ref(model), 0
        self._is_late = presharded.is_presharded(model)  # it was sharded before it got the adapter
        self._optimizer: weakref.ref[Any] | None = None
        self._unrelated: weakref.WeakSet[Any] = weakref.WeakSet()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        model, first = self._model(), self._optimizer and self._optimizer()
        # Only the first optimizer to step the model is checked. If it steps an inner optimizer,
        # that one may hold different parameters on each rank.
        if model is None or first not in (None, optimizer) or optimizer in self._unrelated:
            return
        if not presharded.is_presharded(model):
            return optimizer_hook.HOOK.release(self)
        ids = set(map(id, params))
        if ids.isdisjoint(map(id, model.parameters())):
            return self._unrelated.add(optimizer)
        if not self._steps:
            _warn_of_plain_fsdp2(model)
        if not self._is_late:
            return optimizer_hook.HOOK.release(self)
        if stepped := {n: p for n, p in presharded.unowned(model).items() if id(p) in ids}:
            _require_alike(model, stepped, _is_given_final_gradients(optimizer))
        self._optimizer, self._steps = weakref.ref(optimizer), self._steps + 1
        if self._steps == _STEPS_CHECKED:
            optimizer_hook.HOOK.release(self)

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        pass

    def mean_over_ranks(self, value: Any, params: Sequence[Tensor]) -> Any:
        return value


def _warn_of_plain_fsdp2(model: nn.Module) -> None:
    units = stock_units.units(model)
    if units and wrapped.ANNOUNCED.isdisjoint(units) and dist.get_rank() == 0:
        logging.getLogger("fsdpfix").warning(
            "fsdpfix: the patch is on, but fsdpfix did not shard %s, which has adapters: other "
            "code did, with plain FSDP2. Use fsdpfix.apply_fsdp2 there. If that is a framework, "
            "print(fsdpfix.patch()) shows what has replaced fsdpfix's functions.",
            type(model).__name__.removeprefix("FSDP"),
        )


def _is_given_final_gradients(optimizer: Any) -> bool:
    """Whether the gradients must already be averaged when our hook runs."""
    has_hooks = bool(vars(optimizer).get("_optimizer_step_pre_hooks"))  # they run after ours
    return type(optimizer).__module__.startswith(_PLAIN_OPTIMIZERS) and not has_hooks


def _require_alike(model: nn.Module, params: dict[str, nn.Parameter], gradients: bool) -> None:
    """Raise on every rank if the `params`, and if asked their gradients, differ between ranks.

    Only ranks that hold the same slice of a parameter, on the same base layer, are compared.
    """
    shards: list[Any] = [param for param in model.parameters() if tensors.is_dtensor(param)]
    if not shards:
        return
    ranks = Ranks.of_mesh(max((each.device_mesh for each in shards), key=lambda mesh: mesh.size()))
    mine = {}
    for name, param in params.items():
        base = _base_checksums(model, name)
        mine["values", name, base, _slice_key(param)] = _norm_and_sum(param)
        if gradients:
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            mine["gradients", name, base, _slice_key(grad)] = _norm_and_sum(grad)
    seen: dict[Any, tuple[float, float]] = {}
    for key, (norm, total) in (item for each in ranks.gather(mine) for item in each.items()):
        first = seen.setdefault(key, (norm, total))
        if max(abs(norm - first[0]), abs(total - first[1])) > _TOLERANCE * max(norm, first[0]):
            raise FsdpFixError(
                f"The {key[0]} of {key[1]} differ between the ranks, so each would train an "
                "adapter of its own. It was added after the model was sharded, and nothing keeps "
                "it the same. Call fsdpfix.apply_fsdp2(model) after adding the adapters, and build "
                "the optimizer afterwards. If they are meant to differ, call fsdpfix.unpatch()."
            )


def _base_checksums(model: nn.Module, name: str) -> Hashable:
    """Checksums of the unsharded frozen weights under the adapter parameter `name`.

    Where the base layer differs between ranks, as a rank's own expert does, its adapter may too.
    """
    while name := name.rpartition(".")[0]:
        if (base := getattr(model.get_submodule(name), "base_layer", None)) is not None:
            unsharded = [
                p for p in base.parameters() if not (tensors.is_dtensor(p) or p.requires_grad)
            ]
            return tuple(map(watching.checksum, filter(watching.is_readable, unsharded)))
    return ()


def _slice_key(tensor: Any) -> Hashable:
    """A key that is equal on the ranks that should hold the same slice of `tensor`."""
    placements = enumerate(tensor.placements if tensors.is_dtensor(tensor) else ())
    return tuple(
        tensor.device_mesh.get_local_rank(n) for n, p in placements if not p.is_replicate()
    )


def _norm_and_sum(tensor: Tensor) -> tuple[float, float]:
    values = (tensors.local(tensor) if tensors.is_dtensor(tensor) else tensor).detach().float()
    return values.norm().item(), values.sum().item()

"""Saying so when the patch is on, and something else has sharded a model with adapters.

fsdpfix may still take such a model over, so nothing is said before an optimizer steps it.
"""

import logging
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..compat import fsdp1, modules, stock_units
from ..distributed import summary
from ..engine import optimizer_hook
from ..fsdp1.policy import Policy
from ..unwrap import unwrap
from . import edits, wrapped
from .edits import Edit, Host, Original


class _Watch:
    def __init__(self) -> None:
        # The outermost units, each with the module of Python that made it.
        self.makers: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self.checked: weakref.WeakSet[Any] = weakref.WeakSet()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        if optimizer not in self.checked:
            self.checked.add(optimizer)
            ids = set(map(id, params))
            stepped = [m for m in self.makers if not ids.isdisjoint(map(id, m.parameters()))]
            makers = {model: self.makers.pop(model) for model in stepped}
            if (model := next(filter(_stock_units, stepped), None)) is not None:
                _warn(model, makers[model])
        if not self.makers:
            optimizer_hook.HOOK.release(self)

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        pass

    def mean_loss(self, loss: Any, params: Sequence[Tensor]) -> Any:
        return loss


_WATCH = _Watch()
_KNOWN: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # units that are watched, or have been


def watch_if_new(model: nn.Module) -> None:
    """For a model that was given adapters after it was sharded."""
    if _KNOWN.isdisjoint(_stock_units(model)):
        _watch(model, "other code")


def _watch(model: nn.Module, maker: str) -> None:
    if wrapped.has_adapters(model):
        _KNOWN.update(_stock_units(model))
        _unwatch(model)
        _WATCH.makers[model] = maker
        _WATCH.checked.clear()
        optimizer_hook.HOOK.keep_for(_WATCH)


def accept(model: nn.Module, how: str) -> None:
    """fsdpfix chose this sharding, so it gets the usual line and no warning."""
    if _unwatch(model) and (units := _stock_units(model)) and dist.get_rank() == 0:
        how = f"plain FSDP{1 if fsdp1.units(model) else 2}, {how}"
        ranks = summary.counted(dist.get_world_size(), "rank")
        summary.log(model, how, ranks, summary.counted(len(units), "unit"))


def forget() -> None:
    _WATCH.makers.clear()
    optimizer_hook.HOOK.release(_WATCH)


def _unwatch(model: nn.Module) -> bool:
    found = [_WATCH.makers.pop(module, None) for module in modules.walk(model)]
    if not _WATCH.makers:
        forget()
    return any(maker is not None for maker in found)


def _stock_units(model: nn.Module) -> list[Any]:
    return stock_units.units(model) or fsdp1.units(model)


def _warn(model: nn.Module, maker: str) -> None:
    if dist.is_initialized() and dist.get_rank() == 0:
        version = 1 if fsdp1.units(model) else 2
        logging.getLogger("fsdpfix").warning(
            "fsdpfix: the patch is on, but fsdpfix did not shard %s, which has adapters: %s did, "
            "with plain FSDP%d. Use fsdpfix.apply_fsdp%d there. If that is a host, "
            "print(fsdpfix.patch()) shows what has replaced fsdpfix's functions.",
            type(unwrap(model)).__name__.removeprefix("FSDP"),
            maker,
            version,
            version,
        )


def _note(units: Sequence[nn.Module]) -> None:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    ours = (__name__, edits.__name__)
    maker = next((n for n in names if n not in ours and not n.startswith("torch.")), "torch")
    for unit in () if maker.startswith("fsdpfix.") else units:
        _watch(unit, "the script" if maker == "__main__" else maker)


def _fully_shard(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    _note([module] if isinstance(module, nn.Module) else module)
    return result


def _wrap(original: Original, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    _note([wrapper])
    if any(isinstance(each, Policy) for each in (*args, *kwargs.values())):
        accept(wrapper, "under fsdpfix's wrap policy")


def _edits(module: Any) -> list[Edit]:
    return [
        Edit("fully_shard", "...", _fully_shard, around=True, optional=True),
        Edit("FullyShardedDataParallel.__init__", "...", _wrap, around=True, optional=True),
    ]


HOST = Host(dict.fromkeys(["torch.distributed.fsdp", "torch.distributed._composable.fsdp"], _edits))

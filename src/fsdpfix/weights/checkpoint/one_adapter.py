"""Keeping the checkpoints of a model's adapters apart, when each is trained as a job of its own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from ...compat import modules, watching
from ...engine import start_values
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError, listed, require_adapter
from ...planning import tree
from ...unwrap import unwrap
from ..shards.view import View
from . import optimizer_state, rank_local_state, rank_state
from .module_state import Key
from .optimizer_state import State
from .storage import SavedCheckpoint


class Owners:
    """Tells which adapter a parameter, a buffer or a module belongs to, from its name."""

    def __init__(self, view: View, saved_configs: Iterable[str] = ()) -> None:
        self.adapters = {key.rpartition(".")[2] for key in (*view.peft_configs(), *saved_configs)}
        # The prefixes of the dicts in which PEFT's modules keep something for each adapter.
        self._tables = {
            f"{prefix}{key}."
            for prefix, module in view.modules.items()
            if tree.holds_adapters(module)
            for key, child in modules.children(module)
            if hasattr(type(unwrap(child)), "keys")
        }

    def of(self, name: str) -> str | None:
        steps = name.split(".")
        prefixes = accumulate(f"{step}." for step in steps)
        keys = (key for at, key in zip(prefixes, steps[1:], strict=False) if at in self._tables)
        return next(filter(self.adapters.__contains__, keys), None)


@dataclass(frozen=True)
class Scope:
    """What a save or a load covers: one `adapter`, or the entire model if that is None or the only
    one."""

    owners: Owners
    adapter: str | None
    beside: Collection[str] = ()  # weights of no adapter that its optimizers train: a value head

    @property
    def has_others(self) -> bool:
        """Whether the model or the checkpoint has adapters that must be left alone."""
        return self.adapter is not None and len(self.owners.adapters) > 1

    def has(self, name: str) -> bool:
        return not self.has_others or name in self.beside or self.owners.of(name) == self.adapter

    def has_config(self, key: str) -> bool:
        """For a key of `View.peft_configs`."""
        return not self.has_others or key.rpartition(".")[2] == self.adapter

    def has_key(self, key: Any) -> bool:
        """For a key in one of PEFT's plain dicts: an adapter's name, or a parameter's."""
        return not self.has_others or self.adapter in str(key).split(".")

    def items(self, items: Mapping[Key, Any]) -> dict[Key, Any]:
        """Those of a rank's items that it covers: see `rank_state.py`."""
        always = rank_state.EXTRA[0], rank_local_state.OPTIMIZER
        return {key: item for key, item in items.items() if key[0] in always or self.has(key[1])}


def scope(view: View, adapter: Any, optimizers: Iterable[Any]) -> Scope:
    """Check the argument `adapter_name`, and that the optimizers train no other adapter."""
    found = Scope(Owners(view), adapter)
    if adapter is None:
        return found
    require_adapter(adapter, found.owners.adapters)
    configs = (config for key, config in view.peft_configs().items() if found.has_config(key))
    trains_biases = any(getattr(config, "bias", "none") != "none" for config in configs)
    if adapter not in map(found.owners.of, view.shards) or (trains_biases and found.has_others):
        raise FsdpFixError(
            f"The weights of {adapter!r} are not all kept under its name, as with `bias` or "
            "Llama-Adapter. Leave out adapter_name."
        )
    owners = {name: found.owners.of(name) for name in _trained_by(view, optimizers)}
    if others := {owner for owner in owners.values() if owner and owner != adapter}:
        raise FsdpFixError(
            f"The optimizer also trains the adapter {listed(others)}. Give {adapter!r} an "
            "optimizer of its own, from fsdpfix.adapter_parameters, or leave out adapter_name."
        )
    return replace(found, beside={name for name, owner in owners.items() if owner is None})


def _trained_by(view: View, optimizers: Iterable[Any]) -> Iterator[str]:
    """The weights that the optimizers hold, and that are trainable or have state."""
    names = view.names()
    for optimizer in map(optimizer_state.unwrap_optimizer, optimizers):
        for group in optimizer_state.read_groups(optimizer, names):
            for name in group["params"]:
                if (owner := view.shards[name].owner).requires_grad or optimizer.state.get(owner):
                    yield name


def for_loading(view: View, given: Scope, saved: SavedCheckpoint) -> Scope:
    """The scope of a load from `saved`."""
    adapter, owners = saved.notes.get("adapter"), Owners(view, saved.notes["settings"])
    if adapter is None:
        return replace(given, owners=owners)
    if adapter != given.adapter and (given.adapter or len(given.owners.adapters) > 1):
        raise FsdpFixError(f"It holds only the adapter {adapter!r}. Pass adapter_name={adapter!r}.")
    weights = {*saved.entries_under("model/"), *rank_state.rank_local_names(saved)}
    return Scope(owners, adapter, {*given.beside, *weights})


def resumed_by(view: View, optimizer: Any, saved: State) -> set[str]:
    """The weights that `optimizer` stands for: those with state, now or in the checkpoint. It may
    hold all the model's parameters, and yet train one adapter."""
    groups = optimizer_state.read_groups(optimizer, view.names())
    held = {name for group in groups for name in group["params"]}
    return saved.stepped | {n for n in held if optimizer.state.get(view.shards[n].owner)} or held


def refuse_rollback(
    view: View, owners: Owners, resumed: Iterable[str], values: Mapping[str, Tensor]
) -> None:
    """Refuse to write `values` to a trained adapter that has no weight among those `resumed`."""
    spared, changed = {None, *map(owners.of, resumed)}, set[Any]()
    for name, value in values.items():
        shard, adapter = view.shards[name], owners.of(name)
        if adapter in spared or adapter in changed or not _was_stepped(view, name, shard):
            continue
        if watching.differ(shard.local, value.to(shard.local)):
            changed.add(adapter)
    if changed:
        raise FsdpFixError(
            f"It would also roll back the adapter {listed(changed)}, which another optimizer has "
            "trained. Pass adapter_name to load one adapter alone. To roll them all back, first "
            "load it with optimizer=None."
        )


def _was_stepped(view: View, name: str, shard: LocalShard) -> bool:
    key = name.rpartition(".")[2]
    module = view.modules.get(name.removesuffix(key))
    return module is not None and start_values.changed_by_optimizer(module, key, shard)


def note_resumed(view: View, optimizers: Iterable[Any]) -> None:
    """A later load must not roll back what these optimizers have just been resumed with."""
    start_values.note_trained(view.shards[name].owner for name in _trained_by(view, optimizers))

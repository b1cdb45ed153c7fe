"""Keeping the checkpoints of a model's adapters apart, when each is trained as a job of its own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...compat import modules
from ...engine import start_values
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError, listed
from ...planning import tree
from ...unwrap import unwrap
from ..shards.view import View
from . import optimizer_state, rank_local_state, rank_state
from .module_state import Key


class Owners:
    """Tells which adapter a parameter, a buffer or a module belongs to, from its name."""

    def __init__(self, view: View) -> None:
        self.adapters = {key.rpartition(".")[2] for key in view.peft_configs()}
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
    """What a save or a load covers: one `adapter`, or the entire model if that is None."""

    owners: Owners
    adapter: str | None
    beside: Collection[str] = ()  # weights of no adapter that its optimizers train: a value head

    @property
    def has_others(self) -> bool:
        """Whether the model has adapters that must be left alone."""
        return self.adapter is not None and len(self.owners.adapters) > 1

    def has(self, name: str) -> bool:
        return self.adapter is None or name in self.beside or self.owners.of(name) == self.adapter

    def has_key(self, key: Any) -> bool:
        """For the key of a PEFT config, or of one of PEFT's plain dicts."""
        return self.adapter is None or self.adapter in str(key).split(".")

    def items(self, items: Mapping[Key, Any]) -> dict[Key, Any]:
        """Those of a rank's items that it covers: see `rank_state.py`."""
        always = rank_state.EXTRA[0], rank_local_state.OPTIMIZER
        return {key: item for key, item in items.items() if key[0] in always or self.has(key[1])}


def scope(view: View, adapter: Any, optimizers: Iterable[Any]) -> Scope:
    """Check the argument `adapter_name`, and that the optimizers train no other adapter."""
    found = Scope(Owners(view), adapter)
    if adapter is None:
        return found
    if not isinstance(adapter, str) or adapter not in found.owners.adapters:
        raise FsdpFixError(
            f"The model has no adapter named {adapter!r}. Add it first, or pass one of "
            f"{sorted(found.owners.adapters)}."
        )
    if not any(map(found.has, view.shards)):
        raise FsdpFixError(
            f"PEFT keeps no weights under the name {adapter!r}. Leave out adapter_name."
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


def for_loading(given: Scope, saved_adapter: str | None, weights: Collection[str]) -> Scope:
    """The scope of a load from a checkpoint with these `weights`, and that `adapter_name`."""
    if saved_adapter is None:
        return given
    if saved_adapter != given.adapter and (given.adapter or len(given.owners.adapters) > 1):
        raise FsdpFixError(
            f"It holds only the adapter {saved_adapter!r}. Pass adapter_name={saved_adapter!r}."
        )
    return replace(given, adapter=saved_adapter, beside={*given.beside, *weights})


def refuse_rollback(
    view: View, owners: Owners, optimizers: Collection[Any], values: Mapping[str, Tensor]
) -> None:
    """Refuse to write `values` to an adapter that an optimizer other than these has trained."""
    groups = (group for each in optimizers for group in each.param_groups)
    held = {id(param) for group in groups for param in group["params"]}
    resumed = {owners.of(name) for name in values if id(view.shards[name].owner) in held}
    changed = set[str]()
    for name, value in values.items() if optimizers else ():
        if (adapter := owners.of(name)) is None or adapter in resumed or adapter in changed:
            continue
        shard = view.shards[name]
        if _was_stepped(view, name, shard) and not torch.equal(shard.local, value.to(shard.local)):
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

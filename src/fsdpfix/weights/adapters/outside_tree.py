"""Adapters that leave the module tree while they are inactive, as Llama-Adapter's do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...errors import FsdpFixError, listed
from ...unwrap import unwrap
from ..shards.view import View


def _find(view: View) -> Iterator[tuple[Any, str, list[nn.Module]]]:
    """Each such adapter's tuner, name and modules."""
    for tuner in view.modules.values():
        if "peft_config" not in vars(tuner):
            continue
        for table in (each for each in vars(tuner).values() if isinstance(each, dict)):
            for name in vars(tuner)["peft_config"]:
                held = table[name] if isinstance(table.get(name), list) else ()
                found = [each for each in held if isinstance(each, nn.Module)]
                if outside := [each for each in found if unwrap(each) not in view.own_shards]:
                    yield tuner, name, outside


@contextmanager
def swapped_in(view: View, name: str | None) -> Iterator[View]:
    """A view in which the adapter `name` is part of the tree."""
    tuner = next((tuner for tuner, each, _ in _find(view) if each == name), None)
    if tuner is None:
        yield view
        return
    (active,) = {*tuner.peft_config} - {each for _, each, _ in _find(view)} or [None]
    if active is None:
        raise FsdpFixError(f"The adapter {name!r} is disabled. Leave disable_adapter() first.")
    tuner.set_adapter(name)
    try:
        yield View(view.model)
    finally:
        tuner.set_adapter(active)


def in_tree(view: View) -> list[str]:
    """The other adapters, as `peft_configs` names them."""
    outside = {name for _, name, _ in _find(view)}
    return sorted(key for key in view.peft_configs() if key.rpartition(".")[2] not in outside)


def require_same_in_tree(view: View, saved: Iterable[str]) -> None:
    """Each such adapter's parameters have the same names while it is active."""
    if any(_find(view)) and set(saved) != set(in_tree(view)):
        raise FsdpFixError(
            f"It holds the adapter {listed(saved)}, whose weights would go to the active one, "
            f"{listed(in_tree(view))}. Call set_adapter first."
        )


def require_none_trainable(view: View) -> None:
    for _, name, outside in _find(view):
        if any(param.requires_grad for each in outside for param in each.parameters(False)):
            raise FsdpFixError(
                f"PEFT keeps the inactive adapter {name!r} outside the model's modules, so a "
                "checkpoint would lack it. Use save_adapter, which takes every adapter."
            )

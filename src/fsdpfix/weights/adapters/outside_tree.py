"""Adapters that leave the module tree while they are inactive, as Llama-Adapter's do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...errors import FsdpFixError, listed
from ...unwrap import unwrap
from ..shards.view import View


def _outside_adapters(view: View) -> Iterator[tuple[Any, str, list[nn.Module]]]:
    """The tuner, name and modules of each adapter that is outside the module tree now."""
    for tuner in view.modules.values():
        if "peft_config" not in vars(tuner):
            continue
        for table in (each for each in vars(tuner).values() if isinstance(each, dict)):
            for name in vars(tuner)["peft_config"]:
                held = table[name] if isinstance(table.get(name), list) else ()
                layers = [each for each in held if isinstance(each, nn.Module)]
                if outside := [each for each in layers if unwrap(each) not in view.own_shards]:
                    yield tuner, name, outside


@contextmanager
def swapped_in(view: View, name: str | None) -> Iterator[View]:
    """A view in which the adapter `name` is in the module tree. It is activated if need be."""
    tuner = next((tuner for tuner, each, _ in _outside_adapters(view) if each == name), None)
    if tuner is None:
        yield view
        return
    (active,) = {*tuner.peft_config} - {each for _, each, _ in _outside_adapters(view)} or [None]
    if active is None:
        raise FsdpFixError(f"The adapter {name!r} is disabled. Leave disable_adapter() first.")
    tuner.set_adapter(name)
    try:
        yield View(view.model)
    finally:
        tuner.set_adapter(active)


def in_tree(view: View) -> list[str]:
    """The adapters that are in the module tree now, as `View.peft_configs` names them."""
    outside = {name for _, name, _ in _outside_adapters(view)}
    return sorted(key for key in view.peft_configs() if key.rpartition(".")[2] not in outside)


def require_same_in_tree(view: View, saved: Iterable[str]) -> None:
    """Refuse a checkpoint that was saved while another of these adapters was active.

    Their parameters all have the same names, so its weights would go to the wrong adapter.
    """
    if any(_outside_adapters(view)) and set(saved) != set(in_tree(view)):
        raise FsdpFixError(
            f"It holds the adapter {listed(saved)}, whose weights would go to the active one, "
            f"{listed(in_tree(view))}. Call set_adapter first."
        )


def require_none_trainable(view: View) -> None:
    for _, name, outside in _outside_adapters(view):
        if any(param.requires_grad for each in outside for param in each.parameters(False)):
            raise FsdpFixError(
                f"PEFT keeps the inactive adapter {name!r} outside the model's modules, so a "
                "checkpoint would lack it. Use save_adapter, which takes every adapter."
            )

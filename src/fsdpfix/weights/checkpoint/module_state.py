"""Buffers and modules' extra state: reading them for a save, and putting them back."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import modules
from ...engine import start_values
from ...errors import FsdpFixError, listed, warn
from .. import trained
from ..shards.view import View

Key = tuple[str, str]  # "buffer" and its name, or "state" and its module's prefix
NewBuffer = tuple[nn.Module, str, Tensor | None, bool | None]  # the last: had it changed?


def read(view: View) -> dict[Key, Any]:
    if unsaved := trained.unsaved_buffers(view):
        warn(
            f"{listed(unsaved)}: changed, but not saved, because of persistent=False. That is "
            "right for a cache. Register anything else as persistent, or put it in extra."
        )
    found: dict[Key, Any] = {("buffer", name): rest for name, *rest in trained.buffers(view)}
    states = trained.with_extra_state(view).items()
    return found | {("state", prefix): module.get_extra_state() for prefix, module in states}


def _no_place(name: str) -> FsdpFixError:
    return FsdpFixError(
        f"It has {name}, for which the model has no place. Build the model as it was for the save."
    )


def new_buffers(view: View, saved: Mapping[Key, Any]) -> list[NewBuffer]:
    """What `set_buffers` is to do. It changes nothing."""
    found = []
    for name, (value, had_changed) in (
        (n, v) for (kind, n), v in saved.items() if kind == "buffer"
    ):
        key = name.rpartition(".")[2]
        if (module := view.modules.get(name.removesuffix(key))) is None:
            if had_changed is False or value is None:
                continue
            raise _no_place(name)
        now = modules.own_buffers(module).get(key)
        fits = now is not None and value is not None and now.shape == value.shape
        if not fits and had_changed is not True and not trained.buffer_changed(module, key):
            # The model may be built for a longer context now, with another mask.
            if had_changed is False or value is None or value.dtype == torch.bool:
                continue
            if now is not None and now.numel():
                warn(f"{name} takes its saved shape, {tuple(value.shape)}.")
        elif value is None and now is not None and not start_values.began_as_none(module, key):
            raise FsdpFixError(
                f"{name} has changed since the save, which left it out as it had not. Load into a "
                "newly built model."
            )
        found.append((module, key, value, had_changed))
    return found


def set_buffers(buffers: list[NewBuffer]) -> None:
    for module, key, value, had_changed in buffers:
        now = modules.own_buffers(module).get(key)
        if now is None or value is None:
            vars(module).pop(key, None)  # `self.x = None` may have stood for it
            modules.own_buffers(module)[key] = value
        elif _kind(now) == _kind(value) and now.layout == torch.strided:
            now.detach().copy_(value)
        else:
            modules.own_buffers(module)[key] = value.to(now.device)
        if had_changed is not False:
            start_values.mark_changed(module, key)


def _kind(tensor: Tensor) -> Any:
    return tensor.shape, tensor.is_floating_point() or tensor.dtype


@contextmanager
def setting_extra_states(view: View, saved: Mapping[Key, Any]) -> Iterator[None]:
    """Set them, and put the old ones back if that or the block fails."""
    takers = trained.with_extra_state(view)
    with ExitStack() as undo:
        for prefix, value in ((n, v) for (kind, n), v in saved.items() if kind == "state"):
            if prefix not in takers:
                raise _no_place(f"{prefix}get_extra_state()")
            with suppress(Exception):  # a new module may have none to give
                undo.callback(
                    _put_back, takers[prefix], copy.deepcopy(takers[prefix].get_extra_state())
                )
            takers[prefix].set_extra_state(value)
        yield
        undo.pop_all()


def _put_back(module: nn.Module, state: Any) -> None:
    with suppress(Exception):  # the first error says more
        module.set_extra_state(state)

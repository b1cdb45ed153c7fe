"""Buffers and modules' `get_extra_state()`: collecting them for a save, and restoring them."""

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

# An item's kind and name: "buffer" and its name, or "state" and its module's prefix.
Key = tuple[str, str]
# A buffer's module, its key there, its saved value, and whether it had changed before the save.
NewBuffer = tuple[nn.Module, str, Tensor | None, bool | None]


def of_kind(items: Mapping[Key, Any], wanted: str) -> dict[str, Any]:
    """The items of one kind, by name."""
    return {name: value for (kind, name), value in items.items() if kind == wanted}


def collect(view: View) -> dict[Key, Any]:
    if unsaved := trained.unsaved_buffers(view):
        warn(
            f"{listed(unsaved)}: changed, but not saved, because of persistent=False. That is "
            "right for a cache. Register anything else as persistent, or put it in extra."
        )
    items: dict[Key, Any] = {("buffer", name): rest for name, *rest in trained.buffers(view)}
    states = trained.with_extra_state(view).items()
    return items | {("state", prefix): module.get_extra_state() for prefix, module in states}


def _no_place(name: str) -> FsdpFixError:
    return FsdpFixError(
        f"It has {name}, for which the model has no place. Build the model as it was for the save."
    )


def new_buffers(view: View, saved: Mapping[Key, Any]) -> list[NewBuffer]:
    """Check the saved buffers against the model, and return those for `set_buffers` to write.

    It changes nothing, so a load can still be refused afterwards.
    """
    planned = []
    for name, (value, had_changed) in of_kind(saved, "buffer").items():
        key = name.rpartition(".")[2]
        if (module := view.modules.get(name.removesuffix(key))) is None:
            if had_changed is False or value is None:
                continue
            raise _no_place(name)
        current = modules.own_buffers(module).get(key)
        fits = current is not None and value is not None and current.shape == value.shape
        if not fits and had_changed is not True and not trained.buffer_changed(module, key):
            # Training is not known to have changed it on either side. The model may have been built
            # with another shape on purpose, such as a larger mask for a longer context.
            if had_changed is False or value is None or value.dtype == torch.bool:
                continue
            if current is not None and current.numel():
                warn(f"{name} takes its saved shape, {tuple(value.shape)}.")
        elif value is None and current is not None and not start_values.began_as_none(module, key):
            raise FsdpFixError(
                f"{name} has changed since the save, which left it out because it was still "
                "unchanged then. Load into a newly built model."
            )
        planned.append((module, key, value, had_changed))
    return planned


def set_buffers(buffers: list[NewBuffer]) -> None:
    """Copy each value into its buffer, or replace the buffer if it cannot take the value."""
    for module, key, value, had_changed in buffers:
        current = modules.own_buffers(module).get(key)
        if current is None or value is None:
            vars(module).pop(key, None)  # a plain attribute, as from `self.x = None`, would hide it
            modules.own_buffers(module)[key] = value
        elif _copy_signature(current) == _copy_signature(value) and current.layout == torch.strided:
            current.detach().copy_(value)
        else:
            modules.own_buffers(module)[key] = value.to(current.device)
        if had_changed is not False:
            start_values.mark_changed(module, key)


def _copy_signature(tensor: Tensor) -> Any:
    """Equal for two tensors if they differ at most in their floating-point precision."""
    return tensor.shape, tensor.is_floating_point() or tensor.dtype


@contextmanager
def setting_extra_states(view: View, saved: Mapping[Key, Any]) -> Iterator[None]:
    """Call `set_extra_state`, and put the old states back if that or the `with` block fails."""
    stateful = trained.with_extra_state(view)
    with ExitStack() as undo:
        for prefix, value in of_kind(saved, "state").items():
            if prefix not in stateful:
                raise _no_place(f"{prefix}get_extra_state()")
            with suppress(Exception):  # a newly built module may have no extra state yet
                undo.callback(
                    _put_back, stateful[prefix], copy.deepcopy(stateful[prefix].get_extra_state())
                )
            stateful[prefix].set_extra_state(value)
        yield
        undo.pop_all()


def _put_back(module: nn.Module, state: Any) -> None:
    with suppress(Exception):  # the first error says more
        module.set_extra_state(state)

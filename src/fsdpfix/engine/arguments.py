"""Replacing the tensors among a call's arguments, while the containers stay the caller's.

FSDP casts, moves and hooks the inputs of a unit. torch's helpers for that copy every container, and
older torch also copies every class that is a pytree, such as a key-value cache. Whatever the callee
adds to such a copy is lost to the caller.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..compat import tensors

Convert = Callable[[list[Tensor]], Sequence[Tensor]]
Items = dict[Any, Any]  # the contents of a container, by key, index or field name
_SCALARS = frozenset((type(None), bool, int, float, str))


class Arguments:
    """The arguments of one call. A container is copied only if a tensor in it is replaced."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._write_backs: list[Callable[[], None]] = []

    def tensors(self) -> list[Tensor]:
        """The distinct tensors among the arguments, in order."""
        return _tensors_in(self._values(), _items)

    def get(self, position: int, name: str) -> Any:
        """The argument that was passed at `position` or by `name`, or None."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def run(self, function: Callable[..., Any]) -> Any:
        """Call `function` with the arguments, and then `write_back`."""
        try:
            return function(*self.args, **self.kwargs)
        finally:
            self.write_back()

    def convert(self, convert: Convert, wanted: Callable[[Tensor], bool] | None = None) -> None:
        """Replace the tensors, or only the `wanted` ones, with what one call of `convert` returns
        for the list of them."""
        old = list(filter(wanted, self.tensors())) if wanted else self.tensors()
        self._replace(old, convert(old), _items)

    def move(self, device: torch.device) -> None:
        """Move the tensors to `device`. As in torch's FSDP, those in a dataclass stay."""
        old = _tensors_in(self._values(), _entries)
        self._replace(old, [tensor.to(device) for tensor in old], _entries)

    def write_back(self) -> None:
        """Repeat on the caller's containers and tensors what the callee did to their copies."""
        while self._write_backs:
            self._write_backs.pop()()

    def _values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def _replace(
        self, old: list[Tensor], new: Sequence[Tensor], items: Callable[..., Items]
    ) -> None:
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if a is not b]
        if not pairs:
            return
        # The callee may write in place to a cast. An inference tensor has no version to show that.
        self._write_backs += [
            partial(_write_back_values, a, b, tensors.version(b))
            for a, b in pairs
            if a.device == b.device and not (b.requires_grad or b.is_inference())
        ]
        changes = {id(a): b for a, b in pairs}
        values = tuple([_replaced(v, changes, items, self._write_backs) for v in self._values()])
        count = len(self.args)
        self.args, self.kwargs = values[:count], dict(zip(self.kwargs, values[count:], strict=True))


def converted(convert: Convert, output: Any) -> Any:
    """A call's `output`, with its tensors replaced as by `Arguments.convert`."""
    result = Arguments((output,), {})
    result.convert(convert)
    return result.args[0]


def _tensors_in(value: Any, items: Callable[..., Items]) -> list[Tensor]:
    """The distinct tensors in `value`, in order. `items` gives the contents of a container."""
    seen: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        if type(item := waiting.pop()) not in _SCALARS and id(item) not in seen:
            seen[id(item)] = item
            if type(item) is not Tensor:
                waiting += reversed(item if type(item) is tuple else items(item).values())
    return [item for item in seen.values() if isinstance(item, Tensor)]


def _replaced(
    value: Any, changes: dict[int, Any], items: Callable[..., Items], write_backs: list[Any]
) -> Any:
    """`value`, with each object whose `id` is in `changes` replaced. A container that must be
    copied for that adds its write-back to `write_backs`."""
    if id(value) in changes:
        return changes[id(value)]
    if type(value) is Tensor or type(value) in _SCALARS:
        return value
    if type(value) is tuple and all(type(v) is Tensor and id(v) not in changes for v in value):
        return value
    changes[id(value)] = value  # in case it contains itself
    old = items(value)
    new = {key: _replaced(item, changes, items, write_backs) for key, item in old.items()}
    if _same(old, new):
        return value
    changes[id(value)] = result = _copy_with(value, new)
    originals = {id(new[key]): item for key, item in old.items()}
    write_backs.append(partial(_write_back_items, value, result, _state(result), originals))
    return result


def _copy_with(container: Any, items: Items) -> Any:
    """A shallow copy of `container` that holds `items`."""
    if isinstance(container, tuple):
        make = getattr(container, "_make", type(container))
        return make([items.get(at, item) for at, item in enumerate(container)])
    try:
        _set_items(result := copy.copy(container), items)
        return result
    except (TypeError, NotImplementedError):  # it is read-only
        return type(container)(items if isinstance(container, dict) else items.values())


def _write_back_items(original: Any, given: Any, before: Items, originals: dict[int, Any]) -> None:
    """If the callee changed the container that it was `given`, change the `original` alike.
    `originals` leads from the `id` of a replacement back to the caller's object."""
    now = _state(given)
    if not _same(now, before):
        _set_items(original, {key: originals.get(id(item), item) for key, item in now.items()})


def _write_back_values(original: Tensor, given: Tensor, version: int) -> None:
    if tensors.version(given) != version and given.shape == original.shape:
        original.detach().copy_(given.detach())


def _entries(value: Any) -> Items:
    """The contents of a dict, list or tuple. Anything else has none."""
    if isinstance(value, dict):
        return dict(value)
    entries = dict(enumerate(value)) if isinstance(value, list | tuple) else {}
    if entries and isinstance(value, PackedSequence):
        del entries[1]  # its batch sizes must stay on the CPU
    return entries


def _items(value: Any) -> Items:
    """`_entries`, or the fields of a dataclass: all that FSDP searches for tensors."""
    if isinstance(value, dict) or not hasattr(type(value), "__dataclass_fields__"):
        return _entries(value)
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _state(container: Any) -> Items:
    """All that a callee could change: the contents, and a dataclass's other attributes too."""
    if isinstance(container, dict | list | tuple):
        return _entries(container)
    return _items(container) | getattr(container, "__dict__", {})


def _set_items(container: Any, items: Items) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, dict):  # key by key, since transformers' outputs refuse `update`
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(container, name, item)  # a frozen dataclass too


def _same(first: Items, second: Items) -> bool:
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)

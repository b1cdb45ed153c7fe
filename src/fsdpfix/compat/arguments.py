"""Replacing the tensors among a call's arguments, and nothing else.

torch's own helpers copy every container, and in older torch every class that is a pytree,
such as a key-value cache. Whatever the callee adds to such a copy is lost to the caller.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Convert = Callable[[list[Tensor]], Sequence[Tensor]]


class Arguments:
    """The arguments of one call. A container is copied only if a tensor in it is replaced."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._copies: list[_Copy] = []

    def convert(self, convert: Convert) -> None:
        """Call `convert` once, with each distinct tensor, and put in what it returns."""
        values = _converted(convert, (*self.args, *self.kwargs.values()), self._copies)
        count = len(self.args)
        self.args, self.kwargs = values[:count], dict(zip(self.kwargs, values[count:], strict=True))

    def move(self, device: torch.device) -> None:
        self.convert(lambda found: [tensor.to(device) for tensor in found])

    def write_back(self) -> None:
        """After the call, do to the caller's containers what it did to their copies."""
        while self._copies:
            self._copies.pop().write_back()


def converted(convert: Convert, output: Any) -> Any:
    """`Arguments.convert`, for what a call returns."""
    return _converted(convert, output, [])


def _tensors_in(value: Any) -> list[Tensor]:
    """Each distinct tensor, in order."""
    seen: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            waiting += reversed(_items(item).values())
    return [item for item in seen.values() if isinstance(item, Tensor)]


@dataclasses.dataclass(frozen=True)
class _Copy:
    original: Any
    copy: Any
    old: dict[Any, Any]  # the items of each, when the copy was made
    new: dict[Any, Any]

    def write_back(self) -> None:
        now = _items(self.copy)
        if not _same(now, self.new):
            was = {id(self.new[key]): item for key, item in self.old.items()}
            _set_items(self.original, {key: was.get(id(item), item) for key, item in now.items()})


def _converted(convert: Convert, value: Any, copies: list[_Copy]) -> Any:
    found = _tensors_in(value)
    changes = {id(a): b for a, b in zip(found, convert(found), strict=True) if a is not b}
    return _replaced(value, changes, copies) if changes else value


def _replaced(value: Any, changes: dict[int, Any], copies: list[_Copy]) -> Any:
    if id(value) in changes:
        return changes[id(value)]
    changes[id(value)] = value  # in case it contains itself
    old = _items(value)
    new = {key: _replaced(item, changes, copies) for key, item in old.items()}
    if _same(old, new):
        return value
    if isinstance(value, tuple):
        items = [new.get(at, item) for at, item in enumerate(value)]
        result = getattr(value, "_make", type(value))(items)
    else:
        result = copy.copy(value)
        _set_items(result, new)
        copies.append(_Copy(value, result, old, new))
    changes[id(value)] = result
    return result


def _items(value: Any) -> dict[Any, Any]:
    """The contents of the containers that FSDP looks into."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        items = dict(enumerate(value))
        if isinstance(value, PackedSequence):
            del items[1]  # its batch sizes must stay on the CPU
        return items
    if hasattr(type(value), "__dataclass_fields__"):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {}


def _set_items(container: Any, items: dict[Any, Any]) -> None:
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


def _same(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return one.keys() == other.keys() and all(one[key] is other[key] for key in one)

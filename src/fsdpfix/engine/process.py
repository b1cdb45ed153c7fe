"""Changes to torch that reach the whole process. Each lasts only while something needs it."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class or a module until `undo` is closed."""
    own = vars(owner).get(name)

    def restore() -> None:
        if vars(owner).get(name) is value:  # or someone has replaced it in turn
            delattr(owner, name) if own is None else setattr(owner, name, own)

    undo.callback(restore)
    setattr(owner, name, value)


class Patch:
    """`install` makes the change, and returns a function that undoes it or returns False."""

    def __init__(self, install: Callable[[], Callable[[], bool | None]]) -> None:
        self._install = install
        self._undo: Callable[[], bool | None] | None = None
        self._owners: dict[int, weakref.finalize] = {}  # by `id`, since tensors compare by value

    def keep_for(self, owner: object) -> None:
        """Keep the change until `owner` is released or collected."""
        if id(owner) not in self._owners:
            self._owners[id(owner)] = weakref.finalize(owner, self._forget, id(owner))
            self._undo = self._undo or self._install()

    def owners(self) -> list[Any]:
        """In the order that they came, which is the same on every rank."""
        alive = (finalize.peek() for finalize in list(self._owners.values()))
        return [each[0] for each in alive if each]

    def is_kept_for(self, owner: object) -> bool:
        return id(owner) in self._owners

    def release(self, owner: object) -> None:
        if finalize := self._owners.get(id(owner)):
            finalize()

    def _forget(self, key: int) -> None:
        del self._owners[key]
        if not self._owners and self._undo and self._undo() is not False:
            self._undo = None

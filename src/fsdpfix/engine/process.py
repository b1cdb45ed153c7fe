"""Keeping a process-wide change only while some object needs it.

`process_changes.py` has the changes themselves.
"""

import weakref
from collections.abc import Callable
from typing import Any


class Patch:
    """A change that is made for its first owner, and undone when its last owner is gone.

    `install` makes the change and returns a function that undoes it. That function returns False if
    it could not: the change then stays, and is not made again for the next owner.
    """

    def __init__(self, install: Callable[[], Callable[[], bool | None]]) -> None:
        self._install = install
        self._undo: Callable[[], bool | None] | None = None
        self._owners: dict[int, weakref.finalize] = {}  # by `id`, since tensors compare by value

    def keep_for(self, owner: object) -> None:
        """Keep the change until `owner` is released or garbage collected."""
        if id(owner) not in self._owners:
            self._owners[id(owner)] = weakref.finalize(owner, self._forget, id(owner))
            self._undo = self._undo or self._install()

    def owners(self) -> list[Any]:
        """The live owners in the order that they were added, which is the same on every rank."""
        alive = (finalize.peek() for finalize in list(self._owners.values()))
        return [entry[0] for entry in alive if entry]

    def is_kept_for(self, owner: object) -> bool:
        return id(owner) in self._owners

    def release(self, owner: object) -> None:
        if finalize := self._owners.get(id(owner)):
            finalize()

    def _forget(self, key: int) -> None:
        del self._owners[key]
        if not self._owners and self._undo and self._undo() is not False:
            self._undo = None

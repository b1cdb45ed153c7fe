"""Following a forward pass that freezes parameters for a while, through a list of them.

The list may hold the originals, which the optimizer sees, while the modules compute with copies.
A copy takes `requires_grad` from its original when it is put on the module. The adapters and the
last block stay there through many calls, so each call of a unit looks at the originals again.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from torch import Tensor

from ..compat import tensors


class Toggles:
    """`find_copies` maps each original to what stands for it in a graph, if that exists yet."""

    def __init__(self, find_copies: Callable[[], Mapping[Tensor, Tensor | None]]) -> None:
        self._find_copies = find_copies
        self._copies: Mapping[Tensor, Tensor | None] = {}  # once this pass needs them
        self._trained: dict[Hashable, list[Tensor]] = {}
        self._frozen: dict[Tensor, Tensor] = {}  # the originals seen frozen, with their copies

    def watch(self, params: Iterable[tuple[Tensor, Hashable]]) -> None:
        """Each original comes with the unit that it lies in."""
        self._trained = defaultdict(list)
        for param, unit in params:
            if param.requires_grad:
                self._trained[unit].append(param)

    def follow(self, unit: Hashable) -> None:
        """Call it whenever a forward pass has unsharded the unit, and before each call of it.

        An original that stays frozen counts once, since its copy may be unfrozen in its place.
        """
        self.unfreeze()
        originals = self._trained.get(unit, ())
        if all(map(tensors.requires_grad, originals)):
            return
        new = [each for each in originals if not (each.requires_grad or each in self._frozen)]
        if any(self._copies.get(each) is None for each in new):
            self._copies = self._find_copies()
        for original in new:
            if (copy := self._copies.get(original)) is not None:
                self._frozen[original] = copy.requires_grad_(False)

    def unfreeze(self) -> None:
        """Call it too before a copy's `requires_grad` is carried back to its original."""
        for original in list(filter(tensors.requires_grad, self._frozen)):
            self._frozen.pop(original).requires_grad_()

    def end_pass(self) -> None:
        self.unfreeze()
        self._frozen, self._copies = {}, {}

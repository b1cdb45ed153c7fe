"""Calls, from outside the model, of a submodule that has no block in it.

A loss may call the head on each chunk of tokens, for one. Such a call needs nothing from the
blocks. While a backward pass is pending, what it needs stays cached, and the next call runs no
collective. So ranks may differ in how often they make it.
"""

from dataclasses import dataclass
from itertools import compress

from torch import nn

from ..compat import modules, tensors, watching
from ..distributed import barriers
from . import batched
from .group import ParamGroup
from .param import Param
from .param_index import ParamIndex
from .units import Units

_REMEDY = (
    "Between calls of one module that share a backward pass, make the same edit of its weights on "
    "every rank, or none."
)


@dataclass(frozen=True)
class Needs:
    """What one such call unshards.

    For an embedding or a head that is a unit, that unit and its adapters. For any other submodule,
    all that the root owns outside the blocks, since ranks may call different ones, such as the
    heads of several tasks.
    """

    unit: ParamGroup | None
    modules: set[nn.Module]  # those that can run with `params` alone
    params: list[Param]
    in_root: list[Param]  # those of `params` that the root owns


class SubmoduleCalls:
    def __init__(self, units: Units, index: ParamIndex) -> None:
        self._units, self._index = units, index
        self._cached: dict[ParamGroup | None, Needs] = {}  # by `Needs.unit`
        self.running: Needs | None = None  # of this forward pass, while it has needed no more

    def find(self, module: nn.Module) -> Needs:
        units, unit = self._units, self._units.by_module.get(module)
        outside = set(modules.walk(units.model, skipping=units.block_numbers))
        in_root = [p for p in units.root.params if p.is_in(outside)] if units.root else []
        if unit is None:
            return Needs(None, outside - set(units.by_module), in_root, in_root)
        inside = set(modules.walk(module))
        in_root = [param for param in in_root if param.is_in(inside)]
        return Needs(unit, inside, [*unit.params, *in_root], in_root)

    def find_cached(self, module: nn.Module) -> Needs | None:
        """What a call of `module` needs, if an earlier call has left all of that cached."""
        units = self._units
        if (needs := self._cached.get(units.by_module.get(module))) is None:
            return None
        moved = self._index.tree_changed() or batched.changed(needs.params)
        if moved or not all(param.cached for param in needs.params) or _was_edited(needs.params):
            # A rank that sees no edit runs no collective, so this one would wait with no message.
            call = f"{type(module).__name__} after editing its weights"
            barriers.require_all(units.ranks.shards(), call, _REMEDY)
            return None
        if any(param.resident for param in batched.trained(needs.params)):
            for group in units.groups:
                group.make_all_active()
        return needs

    @property
    def runs_from_cache(self) -> bool:
        """Whether this forward pass repeats an earlier call, which other ranks need not do."""
        return self.running is not None and self.running.unit in self._cached

    def spared_by(self, needs: Needs) -> set[Param]:
        """The cached parameters that a call with `needs` must leave to a pending backward pass."""
        spared = {param for other in self._cached.values() for param in other.params}
        spared.update(self._units.root.params if self._units.root else ())
        return spared.difference(needs.params)

    def remember(self, needs: Needs) -> None:
        """Watch the shards for edits, so that the next call may use what this one has cached."""
        if needs.unit in self._cached or not all(param.cached for param in needs.params):
            return
        with tensors.outside_inference_mode():
            for param in needs.params:
                if not param.resident:
                    param.watch_shard()
        self._cached[needs.unit] = needs

    def forget(self, needs: Needs | None = None) -> None:
        """Stop trusting what the call with `needs` has cached, or what any call has."""
        if needs is None:
            self._cached = {}
        else:
            self._cached.pop(needs.unit, None)

    def unshard_rest_of_root(self, *, fresh: bool) -> None:
        """For a pass that turns out to need more than its submodule, as any backward pass does.

        With `fresh`, units are all-gathered again, since nobody has checked what they have cached.
        """
        self.running, self._cached = None, {}
        for group in self._units.groups:
            group.check_frozen()
            if fresh and group.is_sharded:
                group.invalidate()
        if (root := self._units.root) and root.only is not None:
            root.only = None
            root.unshard()


def _was_edited(params: list[Param]) -> bool:
    touched = list(compress(params, watching.read([param.edited() for param in params])))
    if any(not param.was_only_read for param in touched):
        return True
    for param in touched:
        param.watch_shard()
    return False

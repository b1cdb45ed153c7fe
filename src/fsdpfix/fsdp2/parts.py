"""Calls of one part of a model from outside it, as a loss calls the head on each chunk.

Such a call needs nothing from the blocks. While a backward pass is pending, what it needs stays
cached, and the next call sends nothing. So ranks may differ in how often they make it.
"""

from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

from torch import nn

from ..compat import modules, tensors, watching
from ..distributed import barriers
from . import params as batched
from .param import Param
from .param_group import ParamGroup

if TYPE_CHECKING:
    from .runtime import Runtime

_REMEDY = (
    "Between calls of one module that share a backward pass, make the same edit of its weights on "
    "every rank, or none."
)


@dataclass(frozen=True)
class Part:
    """An embedding or a head that is a unit; or else all that the root has outside the blocks.

    Those are one part, since ranks may call different ones, such as the heads of several tasks.
    """

    unit: ParamGroup | None
    inside: set[nn.Module]
    params: list[Param]
    in_root: list[Param]  # those of them that the root owns


class Parts:
    def __init__(self, step: "Runtime") -> None:
        self._step = step
        self._cached: dict[ParamGroup | None, Part] = {}

    def find(self, module: nn.Module) -> Part:
        """`module` has no block in it."""
        step, unit = self._step, self._step.by_module.get(module)
        outside = set(modules.walk(step.model, skipping=step.block_numbers))
        in_root = [param for param in step.root.params if param.is_in(outside)] if step.root else []
        if unit is None:
            return Part(None, outside - set(step.by_module), in_root, in_root)
        inside = set(modules.walk(module))
        in_root = [param for param in in_root if param.is_in(inside)]
        return Part(unit, inside, [*unit.params, *in_root], in_root)

    def reuse(self, module: nn.Module) -> Part | None:
        """The part, if an earlier call has left all that this one needs."""
        step = self._step
        part = self._cached.get(step.by_module.get(module))
        if part is None or not step.awaits_backward:
            return None
        moved = step.tree_changed() or batched.changed(part.params)
        if moved or not all(param.cached for param in part.params) or self._was_edited(part):
            # A rank that sees no edit sends nothing, so no collective could tell that it is absent.
            call = f"{type(module).__name__} after editing its weights"
            barriers.require_all(step.ranks.shards(), call, _REMEDY)
            return None
        if any(param.resident for param in batched.trained(part.params)):
            for group in step.groups:
                group.make_all_active()
        return part

    def _was_edited(self, part: Part) -> bool:
        touched = list(compress(part.params, watching.read([p.edited() for p in part.params])))
        if any(not param.was_only_read for param in touched):
            return True
        for param in touched:
            param.watch_shard()
        return False

    def is_cached(self, part: Part | None) -> bool:
        return part is not None and part.unit in self._cached

    def cached_params(self) -> set[Param]:
        return {param for part in self._cached.values() for param in part.params}

    def remember(self, part: Part) -> None:
        """Call it when the pass has ended."""
        if part.unit in self._cached or not all(param.cached for param in part.params):
            return
        with tensors.outside_inference_mode():
            for param in part.params:
                if not param.resident:
                    param.watch_shard()
        self._cached[part.unit] = part

    def forget(self, part: Part | None = None) -> None:
        """That one, or all."""
        self._cached = {k: each for k, each in self._cached.items() if part and k is not part.unit}

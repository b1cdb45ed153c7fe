"""Calls of one part of a model from outside it, as a loss calls the head on each chunk.

Such a call needs only the parameters under that module. While a backward pass is pending they stay
cached, and the next call sends nothing. So ranks may differ in how often they make it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from ..compat import modules, tensors, watching
from ..distributed import meeting
from . import params as batched
from .param import Param

if TYPE_CHECKING:
    from .step import Step


@dataclass(frozen=True)
class Part:
    module: nn.Module
    inside: set[nn.Module]
    params: list[Param]
    in_root: list[Param]  # those of them that the root owns


class Parts:
    def __init__(self, step: "Step") -> None:
        self._step = step
        self._cached: dict[nn.Module, tuple[Part, Callable[[], bool]]] = {}

    def find(self, module: nn.Module) -> Part:
        """`module` has no block in it."""
        inside, root = set(modules.walk(module)), self._step.root
        owned = [p for group in self._step.groups for p in group.params if p.is_in(inside)]
        in_root = set(root.params if root else ())
        return Part(module, inside, owned, [param for param in owned if param in in_root])

    def reuse(self, module: nn.Module) -> Part | None:
        """The part, if an earlier call has left all that this one needs."""
        if module not in self._cached or not self._step.awaits_backward:
            return None
        part, tree_changed = self._cached[module]
        edited = watching.read([not param.cached or param.edited() for param in part.params])
        if not (any(edited) or batched.changed(part.params) or tree_changed()):
            if any(param.resident for param in batched.trained(part.params)):
                for group in self._step.groups:
                    group.make_all_active()
            return part
        # A rank that sees no edit sends nothing, so a collective could not tell that it is absent.
        name = type(module).__name__
        meeting.require_all(self._step.ranks.shards(), f"{name} after editing its weights", _REMEDY)
        return None

    def cached_params(self) -> set[Param]:
        return {param for part, _ in self._cached.values() for param in part.params}

    def remember(self, part: Part) -> None:
        """Call it when the pass has ended."""
        if part.module in self._cached or not all(param.cached for param in part.params):
            return
        with tensors.lasting_tensors():
            for param in part.params:
                if not param.resident:
                    param.watch_shard()
        self._cached[part.module] = part, modules.watch_tree(part.module)

    def forget(self, module: nn.Module | None = None) -> None:
        self._cached = {m: each for m, each in self._cached.items() if module and m is not module}


_REMEDY = (
    "Between calls of one module that share a backward pass, make the same edit of its weights on "
    "every rank, or none."
)

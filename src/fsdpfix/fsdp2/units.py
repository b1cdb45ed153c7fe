"""A sharded model's parameters: its FSDP2 units, and the replicated ones outside every unit."""

from torch import nn

from ..compat import fsdp2
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..engine.forward_writes import Writes
from ..planning import Plan
from . import batched
from .group import ParamGroup
from .phases import Event, PassState, Phase
from .replicated import Replicated


class Units:
    """Make it once `fully_shard` has made the units of `plan`."""

    def __init__(
        self, model: nn.Module, plan: Plan, replicated: Replicated, ranks: Ranks, state: PassState
    ) -> None:
        self.model, self.replicated, self.ranks, self._state = model, replicated, ranks, state
        named: dict[str, ParamGroup] = {}
        self.by_kind: dict[str, list[ParamGroup]] = {
            kind: [] for kind in ("root", "block", "embedding", "head")
        }
        for unit in plan.units:
            module = model.get_submodule(unit.name)
            for inner in fsdp2.groups_of(module):  # none, for a root that owns no parameter
                named[unit.name] = ParamGroup(unit.name, module, inner, ranks, state)
                self.by_kind[unit.kind].append(named[unit.name])
        self.root, self.groups = named.get(""), list(named.values())
        self.blocks, self.heads = self.by_kind["block"], self.by_kind["head"]
        self.embeddings = self.by_kind["embedding"]
        self.by_module = {group.module: group for group in self.groups}
        self.block_numbers = {group.module: at for at, group in enumerate(self.blocks)}
        self.order = Order(named, tuple(unit.numel for unit in plan.units), ranks)
        adapters = {id(model.get_parameter(name)) for name in plan.adapters}
        for group in self.groups:
            group.order = self.order
            for param in group.params:
                param.is_adapter = id(param.shard) in adapters

    def shard_ids(self) -> set[int]:
        return {id(shard) for group in self.groups for shard in batched.shards(group.params)}

    def leaf_ids(self) -> set[int]:
        """The `id` of each tensor that stands for a parameter in autograd's graph."""
        unsharded = (param.unsharded for group in self.groups for param in group.params)
        return set(map(id, (*unsharded, *self.replicated.params, *self.replicated.casts.values())))

    def writes_near(self, block: nn.Module) -> list[Writes]:
        """What watches for writes to the trained weights that `block` computes with."""
        groups = filter(None, (self.root, self.by_module.get(block)))
        return [*filter(None, [self.replicated.writes]), *(w for g in groups for w in g.writes)]

    def hold_for_double_backward(self, holds: bool) -> None:
        for group in self.groups:
            group.holds.double_backward = holds

    def end_pass(self, event: Event) -> None:
        """Put the user's own parameters back on the modules, and free what nothing holds."""
        state = self._state
        state.advance(event)
        self.replicated.restore(for_all=state.phase is Phase.IDLE)
        for group in self.groups:
            group.end_pass()
            if (event is Event.FORWARD_ENDS and group.holds.user_after_forward) or (
                event is Event.BACKWARD_ENDS and not group.reshards_after_backward
            ):
                group.keep_for_next_pass()
            elif not state.awaits_backward:
                group.free()

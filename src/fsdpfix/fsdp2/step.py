"""The life of a step: entering the model, leaving it, backward, and recovery from an exception.

Outside a forward or backward pass the model always shows its shards (see the note on parked
copies in `compat.copies`), so users and hosts may do to it whatever they could before the pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..common import backward
from ..common.arguments import Arguments
from ..compat import modules, tensors
from ..distributed import replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..errors import refuse_backward
from ..planning import Plan
from .cpu import Overlap
from .gradients import Gradients
from .group import Group
from .residency import Residency
from .root_state import Root

ATTRIBUTE = "_fsdpfix_step"


class Step:
    """The run-time state of one model that `apply_fsdp2` sharded."""

    def __init__(
        self, model: nn.Module, plan: Plan, groups: dict[str, Group], ranks: Ranks, budget: float
    ) -> None:
        self.model, self.ranks = model, ranks
        self.groups = list(groups.values())
        self.by_kind: dict[str, list[Group]] = {"block": [], "embedding": [], "head": []}
        for unit in plan.units[1:]:
            self.by_kind[unit.kind].append(groups[unit.name])
        self._root_group = groups.get("")
        self._by_module = {group.module: group for group in self.groups}
        others = [group for group in self.groups if group is not self._root_group]
        units = [model, *(group.module for group in others)]
        lookups = [group.module for group in self.by_kind["embedding"]]
        self.root = Root(model, units, lookups, self._on_backward)
        adapters = {id(model.get_parameter(name)) for name in plan.adapters}
        self._adapters = {
            s for group in self.groups for s in group.slots if id(s.shard) in adapters
        }
        self.order = Order(groups, ranks)
        self.gradients = Gradients(self._root_group, others, ranks, self.order)
        self._residency = self._plan_residency(budget) if budget else None
        # A simulation stands for GPUs, and debugging names the unit that a rank is about to run.
        overlaps = ranks.device.type == "cpu" and not (ranks.simulated or self.order.debug)
        blocks = self.by_kind["block"] if overlaps else []
        self._overlap = Overlap(blocks, self.order, self._in_forward)
        self._has_towers = bool(plan.towers)
        self.block_numbers = {group.module: at for at, group in enumerate(self.by_kind["block"])}

        self.opener: object = None  # whoever began the forward pass that is under way
        self.in_gathered = False  # inside `gathered`
        self.check_copies: Callable[[], None] | None = None  # there, before each outermost call
        self.anchors: set[int] = set()  # blocks whose input must require grad
        self.direct: set[Group] = set()  # resident blocks, which run without FSDP2's hooks
        self.pending = False  # a backward pass may follow
        self._fresh_anchors: set[int] = set()
        self._records = False  # this forward pass builds a graph
        self._backward: object = None  # stands for the backward pass that is under way
        self._replicated: list[nn.Parameter] = []
        self._params: list[tuple[nn.Parameter, int | None]] = []  # each with its block's number
        self._tree_changed: Callable[[], bool] = lambda: True
        self._watched: dict[Any, Tensor] = {}
        for group in self.groups:
            group.in_use = lambda: self.inside
        vars(model)[ATTRIBUTE] = self
        backward.watch_backward()

    def __deepcopy__(self, memo: Any) -> "Step":
        return self  # a copied layer brings its hooks along, and must not copy the model

    def _plan_residency(self, budget: float) -> Residency:
        ends = [*self.by_kind["head"], *self.by_kind["embedding"]]
        frozen = {
            group: [s for s in group.slots if not (s.shard.requires_grad or s in self._adapters)]
            for group in (*self.by_kind["block"], *ends, self._root_group)
            if group is not None
        }
        return Residency(frozen, self._root_group, budget, self.ranks)

    @property
    def inside(self) -> bool:
        """Whether the root is gathered, so that a call needs nothing more."""
        return self.opener is not None or (self._backward is not None and tensors.in_backward())

    def _in_forward(self) -> bool:
        """Whether a forward pass is under way in which all ranks gather the same units."""
        return self.opener is not None and not (self.order.is_joining or tensors.in_backward())

    def owned(self) -> set[int]:
        """The `id` of every parameter that a unit owns."""
        return {id(slot.shard) for group in self.groups for slot in group.slots}

    # Forward

    def prepare(self) -> None:
        """Catch up with whatever was done to the model since it last ran."""
        self._recover(self._backward)
        with tensors.lasting_tensors():
            for group in self.groups:
                group.park()
                group.follow()
            self.root.prepare()
            self.survey()
            self.gradients.obey_zero_grad()
            if self._residency:
                self._residency.refresh()

    def survey(self) -> None:
        """Find the replicated parameters, and the blocks that backward must reach on every rank."""
        if self._tree_changed():
            self._params = list(modules.parameters_by_owner(self.model, self.block_numbers))
            sharded, known = self.owned(), set(map(id, self._replicated))
            replicated = {id(param): param for param, _ in self._params if id(param) not in sharded}
            if new := [param for key, param in replicated.items() if key not in known]:
                replication.sync_replicated(self.model, new, self.ranks)
            self._replicated = list(replicated.values())
            self._tree_changed = modules.watch_tree(self.model)
        anchors: set[int] = set()
        adapters = {id(slot.shard) for slot in self._adapters}  # a load may replace the tensors
        following, trains = 0, False
        for param, block in self._params:
            if block is not None:
                following = block + 1
            trains = trains or param.requires_grad
            if id(param) in adapters or param.requires_grad:  # another rank may train it
                # A tower feeds the first block, wherever it is in the tree.
                outside = 0 if self._has_towers else following
                anchors.add(outside if block is None else block)
        self._fresh_anchors = anchors if trains else set()

    def enter(self, opener: object, call: Arguments, *, trains: bool = True) -> None:
        self._records = trains and torch.is_grad_enabled()
        try:
            self.prepare()
            if self._records and self._fresh_anchors:
                # A reference pass must not change what a pending backward will recompute.
                self.anchors = self._fresh_anchors
            self._set_prefetchable()
            if self._residency and (self._records or not self.pending):
                self.direct = self._residency.complete(self.by_kind["block"])
            self.opener = opener
            self._overlap.begin_pass()
            self.root.begin_forward(self.model, call)
            if self._records:
                self._watch_trainables()
        except BaseException:
            self.abort()
            raise

    def _set_prefetchable(self) -> None:
        """Backward gathers the unit before ahead of time. Spare it those that it never reaches."""
        first = min(self.anchors, default=0)
        for group in self.groups:
            reached = self.block_numbers.get(group.module, first) >= first
            group.prefetchable = self._records and reached
        for group in self.by_kind["embedding"]:
            group.prefetchable = False

    def _watch_trainables(self) -> None:
        # FSDP2 learns of a backward pass from hooks on the outputs, which it cannot find inside a
        # custom object and loses when one is changed in place. A gradient cannot pass unseen here.
        for slot in self._root_group.slots if self._root_group else ():
            copy = slot.copy
            if copy is not None and copy.requires_grad and self._watched.get(slot) is not copy:
                self._watched[slot] = copy
                copy.register_hook(self._on_gradient)

    def show(self, group: Group) -> None:
        """Gather a unit that may be read without being called."""
        group.show()
        self.ran(group)

    def ran(self, group: Group) -> None:
        if torch.is_grad_enabled():
            self.gradients.ran(group)

    def leave(self, output: Any) -> Any:
        try:
            self.order.end_of_pass(backward=False)
            output = self.root.end_forward(self.model, output)
        except BaseException:
            self.abort()
            raise
        self.opener = None
        self.pending |= self._records and bool(self._fresh_anchors or _needs_grad(output))
        self.rest()
        return output

    def abort(self) -> None:
        self.opener = None
        self.rest()
        self.root.reset()
        self.order.forget()

    def rest(self) -> None:
        """Show the shards. Copies that a pending backward needs stay in memory."""
        for group in self.groups:
            group.reset()
            if not self.pending:
                group.release()

    # Backward

    def _on_gradient(self, grad: Tensor) -> None:
        if self._backward is None:
            self._on_backward(self.model)

    def _on_backward(self, module: nn.Module) -> None:
        if self._backward is None:
            self._begin_backward()
        if (group := self._by_module.get(module)) is not None:
            self.gradients.ran(group)

    def _begin_backward(self) -> None:
        if self.in_gathered:
            refuse_backward()
        self._backward = token = object()
        backward.when_backward_ends(self._end_backward, partial(self._recover, token))
        self.gradients.obey_zero_grad()
        self.root.begin_backward()
        for group in self.by_kind["block"]:
            if group in self.direct:
                group.show()

    def _end_backward(self) -> None:
        with torch.no_grad():
            self.order.end_of_pass(backward=True)
            unused = self.gradients.reduce(self._replicated)
            self.root.end_backward()
            for slot in unused:
                slot.shard.grad = None
            self._backward, self.pending = None, False
            self.rest()
            self.gradients.mark_unsynced()

    def _recover(self, token: object) -> None:
        """If the backward pass `token` never ended, drop its half-done state."""
        if token is None or token is not self._backward:
            return
        self.pending = False
        self.abort()
        self.gradients.discard()
        self.root.forget_half_reduced()
        self._backward = None


def _needs_grad(output: Any) -> bool:
    """Whether `output` may lead to a backward pass. An object that hides its tensors may."""
    if isinstance(output, Tensor):
        return output.requires_grad
    if isinstance(output, dict | list | tuple):
        values = output.values() if isinstance(output, dict) else output
        return any(map(_needs_grad, values))
    return not isinstance(output, str | int | float | None)


def steps_in(model: nn.Module) -> Sequence[Step]:
    """The state of each part of `model` that `apply_fsdp2` sharded, or of the whole around it."""
    if step := vars(model).get(ATTRIBUTE):
        return [step]
    found = (step for _, child in modules.children(model) for step in steps_in(child))
    return list(dict.fromkeys(found))

"""A training step: what is done when a forward or backward pass begins, ends or fails.

In the phase IDLE the modules always hold their shards (see the note on cached parameters in
`param_group`), so users and hosts may do to the model whatever they could before the pass.
"""

import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, filterfalse
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp2, modules, tensors
from ..compiling.model import Compiled
from ..distributed.order import Order
from ..engine import backward, rank_local, start_values
from ..engine.arguments import Arguments
from ..engine.calls import Calls, may_continue_graph
from ..engine.forward_writes import Writes
from ..planning import Plan
from ..planning.backward import blocks_that_start_graph
from ..planning.sizes import CUDA_GRAPHS
from . import params as batched
from . import phases
from .buffers import TURNS, Buffer
from .controls import Controls
from .gradients import Gradients
from .model_parallel import parallel_adapters
from .model_parallel.agreement import Agreement
from .model_parallel.mesh_info import MeshInfo
from .param import Param
from .param_group import ParamGroup
from .parts import Part, Parts
from .phases import Event, Phase
from .replicated import Replicated
from .requests import Requests
from .residency import Residency
from .root_state import RootState
from .schedule import Schedule
from .write_back import WriteBack

ATTRIBUTE = "_fsdpfix_step"


@dataclass
class _Forward:
    root: object  # the hook or method that began the pass, and that will end it
    builds_graph: bool
    start: int  # the number of autograd's next node
    continues: bool  # it may use what an earlier pass made inside a block
    part: Part | None  # the one that was called, while the pass has needed no more
    frame: FrameType | None = None  # of a method that may raise, and tell no hook of it

    @property
    def abandoned(self) -> bool:
        if self.frame is None or tensors.in_backward():
            return False
        return all(frame is not self.frame for frame, _ in traceback.walk_stack(None))


class Runtime:
    """The run-time state of one model that `apply_fsdp2` sharded."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        layout: MeshInfo,
        budget: float,
        replicated: Replicated,
        compile: bool | str,
    ) -> None:
        """Call it once `fully_shard` has made the units of `plan`."""
        self.replicated, self.calls = replicated, Calls(self.leaf_ids)
        self.model, self.ranks, self._has_towers = model, layout.ranks, bool(plan.towers)
        self.layout = layout
        named: dict[str, ParamGroup] = {}
        self.by_kind: dict[str, list[ParamGroup]] = {"block": [], "embedding": [], "head": []}
        for unit in plan.units:
            module = model.get_submodule(unit.name)
            for inner in fsdp2.groups_of(module):  # a root may own nothing
                named[unit.name] = ParamGroup(self, unit.name, module, inner)
                self.by_kind.get(unit.kind, []).append(named[unit.name])
        self.root, self.groups = named.get(""), list(named.values())
        self.by_module = {group.module: group for group in self.groups}
        self.block_numbers = {group.module: at for at, group in enumerate(self.by_kind["block"])}
        self.compiled: Compiled | None = None
        if compile:
            blocks = [unit.name for unit in plan.units if unit.kind == "block"]
            self.compiled = Compiled(
                model,
                blocks,
                self.ranks.device,
                compile == CUDA_GRAPHS and not layout.beside,  # a graph would hold collectives
                lambda: self.in_pass,
                self._writes_near,
            )
        self._has_graphs = bool(self.compiled and self.compiled.graphs.enabled)
        buffers = [Buffer(self.ranks.device, self._has_graphs) for _ in range(TURNS)]
        for group, buffer in zip(self.by_kind["block"], cycle(buffers)):
            group.share(buffer)
        adapters = {id(model.get_parameter(name)) for name in plan.adapters}
        self._adapters = [p for g in self.groups for p in g.params if id(p.shard) in adapters]
        for param in self._adapters:
            param.is_adapter, param.has_fixed_address = True, self._has_graphs

        experts = [g.module for g in self.groups if g.inner.mesh_info.mesh is not layout.mesh]
        self.agreement = Agreement(model, layout, experts)
        self.root_state = RootState(self)
        self.order = Order(named, tuple(unit.numel for unit in plan.units), self.ranks)
        self.order.can_join = not layout.exchanges_tokens
        self.controls = Controls(self)
        self.gradients = Gradients(self)
        self.schedule = Schedule(self)
        self.residency = Residency(self, budget)
        self.parts = Parts(self)

        self.phase = Phase.IDLE
        self.forward: _Forward | None = None
        self.is_nested = False  # a forward pass has begun, and has all of the root unsharded
        self._in_backward = self._is_reducing = False
        self.awaits_backward = False  # so what a backward pass needs stays cached
        self.thread: int | None = None  # of the last forward pass
        self.backward_passes = 0
        self.creates_graph = False  # whether the backward pass that is running does
        self.graph_reads_weights = False  # a pass made such a graph, so nothing may be freed
        self.write_backs: list[WriteBack] = []  # inside `gathered`
        self.require_input_grad: set[int] = set()  # the numbers of blocks
        self.unhooked: set[ParamGroup] = set()  # resident blocks, which skip FSDP2's hooks
        self._uncalled: set[ParamGroup] = set()  # heads, which may be read and have no hook
        self._finishing: list[ParamGroup] | None = None  # heads; None outside a backward pass
        self._ends_gradients = False  # the engine's wrapper has not announced this backward pass
        self._params: list[tuple[nn.Parameter, int | None]] = []  # each with its block's number
        self._leaves: list[nn.Parameter] = []  # the same, alone
        self._trainable: list[bool] | None = None  # of each, when `_trained_blocks` was found
        self.tree_changed: Callable[[], bool] = lambda: True
        self._has_new_params, self.deleted_adapter = True, False
        self._trained_blocks: set[int] = set()
        self._hooked: dict[Any, Tensor] = {}
        vars(model)[ATTRIBUTE] = self
        self._requests = Requests(self)

    def __deepcopy__(self, memo: Any) -> "Runtime":
        return self  # a copied layer brings its hooks along, and must not copy the model

    def advance(self, event: Event) -> None:
        self.phase = phases.after(self.phase, event)
        self._in_backward = self.phase in (Phase.BACKWARD, Phase.BACKWARD_IN_FORWARD)

    @property
    def in_pass(self) -> bool:
        """Whether the root is unsharded for a pass, so that a call needs nothing more."""
        if self.phase is Phase.BACKWARD:
            return tensors.in_backward()  # or it has failed, and nobody has told us yet
        if self.forward and self.forward.abandoned:
            self.abort_forward()
        return self.phase in (Phase.FORWARD, Phase.BACKWARD_IN_FORWARD)

    @property
    def in_gathered(self) -> bool:
        return self.phase is Phase.GATHERED

    def shard_ids(self) -> set[int]:
        return {id(shard) for group in self.groups for shard in batched.shards(group.params)}

    def leaf_ids(self) -> set[int]:
        """Of what stands for the parameters in a graph."""
        unsharded = (param.unsharded for group in self.groups for param in group.params)
        return set(map(id, (*unsharded, *self.replicated.params, *self.replicated.casts.values())))

    # Forward

    def catch_up(self, part: Part | None = None) -> None:
        """Take in whatever was done to the model since it last ran."""
        self.recover()
        self.parts.forget(part)
        spared: set[Param] = set()  # a pending backward pass needs them, and this call does not
        if part:
            spared = self.parts.cached_params().union(self.root.params if self.root else ())
            spared.difference_update(part.params)
        with tensors.outside_inference_mode():
            for group in self.groups:
                group.to_sharded()
                group.reset_sharded_params(spared)
            self._drop_deleted_adapters()
            self._check_kept()
            self.root_state.lazy_init()
            self.find_params()
            self.replicated.catch_up()
            self.gradients.obey_zero_grad()
            self.residency.refresh(gathers_root=part is None)

    def _drop_deleted_adapters(self) -> None:
        """Only after PEFT's own call: a module that is merely out of the tree may come back."""
        if self.deleted_adapter and not self.awaits_backward:
            self.deleted_adapter, present = False, set(modules.walk(self.model))
            for group in self.groups:
                group.drop({p for p in group.params if p.is_adapter and not p.is_in(present)})

    def forget(self, gone: set[Param]) -> None:
        self._adapters = [param for param in self._adapters if param not in gone]
        self._hooked = {param: leaf for param, leaf in self._hooked.items() if param not in gone}
        self.residency.forget(gone)

    def _check_kept(self) -> None:
        kept = [group for group in self.groups if group.kept]
        edited = self.ranks.shards().maximum([group.edited for group in kept])
        for group, is_edited in zip(kept, edited, strict=True):
            group.kept = False
            if is_edited:
                group.invalidate()

    def find_params(self) -> None:
        """Find the replicated parameters, and the blocks that backward must reach on every rank."""
        if self.tree_changed():
            sharded = self.shard_ids()
            rank_local.refresh()
            parallel_adapters.adopt(self.model, self.layout, sharded)
            self._params = list(modules.parameters_by_owner(self.model, self.block_numbers))
            others = (param for param, _ in self._params if id(param) not in sharded)
            self.replicated.found(filterfalse(rank_local.is_rank_local, others))
            self.controls.find_homes()
            self.tree_changed, self._has_new_params = modules.watch_tree(self.model), True
            self._leaves, self._trainable = [param for param, _ in self._params], None
        if (trainable := list(map(tensors.requires_grad, self._leaves))) == self._trainable:
            return
        self._trainable = trainable
        adapters = set(map(id, batched.shards(self._adapters))) | self.replicated.adapters
        blocks = blocks_that_start_graph(self._params, adapters, self._has_towers)
        self._trained_blocks = blocks if any(trainable) else set()

    def begin_forward(
        self, root: object, call: Arguments, *, trains: bool = True, part: nn.Module | None = None
    ) -> None:
        """`part` is the module that is called, if it has no block in it."""
        builds_graph = trains and torch.is_grad_enabled()
        try:
            if part is None:
                self.agreement.before_forward(call, in_gathered=False)
            needed = self._catch_up_for(part, builds_graph)
            if self._has_new_params:
                self._has_new_params = False
                start_values.record(self.model)
            if builds_graph and self._trained_blocks:
                # A reference pass must not change what a pending backward will recompute.
                self.require_input_grad = self._trained_blocks
            self._set_prefetchable(builds_graph)
            if builds_graph or not self.awaits_backward:
                self.unhooked = self.residency.whole_blocks()
            continues = builds_graph and self.awaits_backward and may_continue_graph(call)
            self.graph_reads_weights &= builds_graph  # a pass through that graph gathers again
            self.advance(Event.FORWARD_BEGINS)
            self.forward = _Forward(root, builds_graph, self.calls.begin(call), continues, needed)
            self.is_nested = needed is None
            self.thread = threading.get_ident() if builds_graph else self.thread
            self.controls.begin_forward()
            if self.compiled:
                self.compiled.blocks.begin_forward()
            self.replicated.use_casts(fresh=True)
            self.schedule.begin_forward()
            if self.root and needed:
                self.root.only = needed.in_root
            self.root_state.pre_forward(call)
            if builds_graph:
                self._hook_gradients()
            if builds_graph and not needed:
                self.residency.watch_frozen_adapters()
        except BaseException:
            self.abort_forward()
            raise

    def _writes_near(self, block: nn.Module) -> list[Writes]:
        """What watches the trained weights that `block` computes with."""
        groups = filter(None, (self.root, self.by_module.get(block)))
        return [*filter(None, [self.replicated.writes]), *(w for g in groups for w in g.writes)]

    def _catch_up_for(self, module: nn.Module | None, builds_graph: bool) -> Part | None:
        """Return the part, if the pass will unshard only that."""
        self.recover()
        if module is not None and (part := self.parts.reuse(module)):
            self.replicated.catch_up()
            self.gradients.obey_zero_grad()
            return part
        part = None if module is None else self.parts.find(module)
        if part and part.in_root and builds_graph and not self.awaits_backward:
            part = None  # its backward pass would all-gather the rest of the root
        self.catch_up(part)
        return part

    def enter(self, module: nn.Module) -> None:
        """A call inside a pass. One that leaves the part needs all of the root after all."""
        if self.forward and self.forward.part and module not in self.forward.part.inside:
            self._unshard_whole_root(fresh=True)

    def _unshard_whole_root(self, *, fresh: bool) -> None:
        if self.forward:
            self.forward.part = None
        self.parts.forget()
        for group in self.groups:
            group.check_frozen()
            if fresh and group.is_sharded:
                group.invalidate()
        if self.root and self.root.only is not None:
            self.root.only = None
            self.root.unshard()

    def _set_prefetchable(self, builds_graph: bool) -> None:
        """Backward prefetches the unit before. Spare it those that it never reaches."""
        first = min(self.require_input_grad, default=0)
        for group in self.groups:
            reached = self.block_numbers.get(group.module, first) >= first
            group.prefetchable = builds_graph and reached
        for group in self.by_kind["embedding"]:
            group.prefetchable = False

    def _hook_gradients(self) -> None:
        # FSDP2 learns of a backward pass from hooks on the outputs, which it cannot find inside a
        # custom object and loses when one is changed in place. A gradient cannot pass unseen here.
        for param in batched.trained(self.root.active) if self.root else ():
            leaf = param.unsharded
            if self._hooked.get(param) is not leaf and leaf is not None and leaf.requires_grad:
                self._hooked[param] = leaf
                leaf.register_hook(self._begin_backward)

    def unshard(self, group: ParamGroup) -> None:
        """Unshard a unit that may be read without being called."""
        group.unshard()
        self.note_run(group)
        if torch.is_grad_enabled() and group in self.by_kind["head"]:
            self._uncalled.add(group)

    def note_run(self, group: ParamGroup) -> None:
        if torch.is_grad_enabled():
            self.gradients.note_run(group)

    def end_forward(self, output: Any) -> Any:
        forward = self.forward
        trains = bool(forward and forward.builds_graph)
        trains = trains and bool(self._trained_blocks or _needs_grad(output))
        try:
            if not (forward and self.parts.is_cached(forward.part)):  # ranks may differ
                self.order.end_of_forward(trains and self.model.training)
            output = self.root_state.post_forward(output, forward.start if forward else 0)
        except BaseException:
            self.abort_forward()
            raise
        if forward:
            self.calls.add("root", forward.start, self._begin_backward, forward.continues)
        self.awaits_backward |= trains
        part = forward.part if forward else None
        self._leave(Event.FORWARD_ENDS)
        if part and self.awaits_backward:
            self.parts.remember(part)
        return output

    def abort_forward(self) -> None:
        self.parts.forget()
        self._leave(Event.FORWARD_ENDS)
        self.root_state.reset()
        self.order.reset()

    def _leave(self, event: Event) -> None:
        if event is Event.FORWARD_ENDS:
            self.recover()  # of a backward pass inside it
        self.advance(event)
        self.forward = self.forward if self.phase is Phase.FORWARD else None
        self.is_nested &= self.forward is not None
        self._finishing = None
        if self.compiled:
            self.compiled.graphs.end_forward()
        self.replicated.restore(for_all=self.phase is Phase.IDLE)
        for group in self.groups:
            group.end_pass()
            if (event is Event.FORWARD_ENDS and group.stays_after_forward) or (
                event is Event.BACKWARD_ENDS and not group.reshards_after_backward
            ):
                group.keep()
            elif not self.awaits_backward:
                group.free()

    # Backward

    def pre_backward(self, module: nn.Module) -> None:
        """A gradient has reached the output of a unit."""
        self._begin_backward()
        if module in self.block_numbers:
            self._finish_heads()
        if (group := self.by_module.get(module)) and group not in self.unhooked:
            self.gradients.note_run(group)

    def postpones(self, group: ParamGroup) -> bool:
        """A head may have been called on many chunks. It stays until backward enters a block."""
        if self._finishing is None or group not in self.by_kind["head"]:
            return False
        self._finishing += [] if group in self._finishing or group.in_compiled else [group]
        return True

    def _finish_heads(self) -> None:
        while self._finishing:
            self._finishing.pop(0).finish_backward()

    def _begin_backward(self, *unused: Any) -> None:
        if self._in_backward:
            return
        self.advance(Event.BACKWARD_BEGINS)
        backward.when_it_ends(self._end_backward, self.recover)
        self.backward_passes += 1
        self._finishing = []
        self._unshard_whole_root(fresh=False)
        self.graph_reads_weights |= self.creates_graph
        self._ends_gradients = self.gradients.begin()
        self.replicated.use_casts(fresh=False)
        self.root_state.pre_backward()
        for group in self.groups:
            has_no_hook = group in self._uncalled or group.in_compiled
            if group in self.unhooked or (has_no_hook and not group.is_cached):
                group.unshard()
            if self.graph_reads_weights:
                self.gradients.note_run(group)

    def begin_double_backward(self, *unused: Any) -> None:
        """The nodes that `create_graph=True` made read the weights, and belong to no unit."""
        self._begin_backward()
        self.graph_reads_weights = True
        for group in self.groups:
            self.gradients.note_run(group)
            if not group.is_cached:
                group.unshard()

    @torch.no_grad()
    def _end_backward(self) -> None:
        self._finish_heads()
        self._finishing = None
        self.order.end_of_backward()
        self._is_reducing = True
        unused = self.gradients.reduce()
        self._is_reducing = False
        if self._has_graphs and self.gradients.unsynced:
            self.gradients.copy_unreduced()
        self.root_state.final_callback()
        if self.gradients.aside and self.gradients.aside.has_hooks:
            self.root_state.wait_for_reductions()  # even after `set_is_last_backward(False)`
        for param in unused:
            param.shard.grad = None
        self.awaits_backward = False
        self.graph_reads_weights = self.creates_graph
        self._leave(Event.BACKWARD_ENDS)
        if self._ends_gradients:
            self.gradients.end()

    def reduce_pending(self) -> None:
        """Reduce outside a backward pass."""
        with self.gradients.collecting(), tensors.outside_inference_mode():
            unused = self.gradients.reduce()
            self.root_state.wait_for_reductions()
            for param in unused:
                param.shard.grad = None
            for group in self.groups:
                group.end_pass()

    def reset(self) -> None:
        """Forget the pass that is under way, and the gradients that are not yet reduced."""
        if self.forward:
            self.abort_forward()
        self.recover()
        self.gradients.discard()
        self.root_state.reset_after_backward()

    def recover(self) -> None:
        """End a backward pass that has failed. As in one process, what it has computed stays, and
        so do earlier micro-batches. Only a failure of the last reduction spoils them."""
        if not self._in_backward:
            return
        self.awaits_backward = False
        self._leave(Event.BACKWARD_FAILS)
        self.order.reset()
        self.root_state.wait_for_reductions()
        if self._is_reducing:
            self._is_reducing = False
            self.gradients.discard()
        with self.gradients.kept_through_reset():
            self.root_state.reset_after_backward()
        if self._has_graphs:
            self.gradients.copy_unreduced()


def _needs_grad(output: Any) -> bool:
    """Whether `output` may lead to a backward pass. An object that hides its tensors may."""
    if isinstance(output, Tensor):
        return output.requires_grad
    if isinstance(output, dict | list | tuple):
        values = output.values() if isinstance(output, dict) else output
        return any(map(_needs_grad, values))
    return not isinstance(output, str | int | float | None)


def runtimes_in(model: nn.Module) -> Sequence[Runtime]:
    """The state of each part of `model` that `apply_fsdp2` sharded, or of the whole around it."""
    if step := vars(model).get(ATTRIBUTE):
        return [step]
    found = (step for _, child in modules.children(model) for step in runtimes_in(child))
    return list(dict.fromkeys(found))

"""When the units of `apply_fsdp1` are unsharded, freed and reduced.

Note [The order of FSDP1's collectives]
---------------------------------------
Ranks may use different adapters, so their autograd graphs differ. Their collectives must not.

1. The root unit is unsharded for the length of a pass, and any other unit while it runs. When the
   outermost call returns, every module holds its shards again. The root and some other units keep
   their all-gathered buffers (they are "cached") for the backward pass. The next forward pass
   trusts no cache, since the shards may have changed.
2. Forward records each call of a unit. A call is "expected" if backward may reach it on some rank.
   Backward visits the expected calls in exactly the reverse order of forward. A rank whose graph
   misses one (it used no adapter up to there) still all-gathers and reduces that unit in its turn:
   when it reaches an earlier call, or at the latest when its backward pass ends.
3. A unit is freed, and its gradient reduced, when backward visits a call that is neither inside nor
   around it. A rank without a gradient for it sends zeros. The root's is reduced at the end.
4. Reduced gradients stay out of `.grad` until the backward pass ends. Then one all-reduce tells
   which parameters some rank used, and compares the ranks' orders (Note [The order check] in
   `distributed.order`). Only the used parameters get a gradient, so that an optimizer leaves the
   others alone, as it does in one process.
5. Nothing is freed while autograd may read it without our hooks running first: after a unit has
   returned an object in which no tensor could be found, and after `create_graph=True`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count, islice
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compat import fsdp1, modules, tensors
from ..distributed import replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..engine import backward, calls, start_values
from ..engine.arguments import Arguments
from ..errors import FsdpFixError, refuse_backward
from .flat_param import FlatGroup, FlatParam


@dataclass(eq=False)
class _Call:
    """One call of a unit other than the root, with gradients enabled."""

    unit: FlatGroup
    number: int  # later calls have higher numbers, also across forward passes
    around: list[FlatGroup]  # the units that it was called from
    expected: bool  # whether every rank visits it in backward
    visited: int = -1  # the number of the last backward pass that visited it


@dataclass(eq=False)
class _ForwardPass:
    throughout: list[FlatGroup]  # unsharded until this pass ends, and again in its backward pass
    follows: bool = False  # whether an earlier pass was still waiting for its backward pass
    expecting: bool = False  # whether one of its calls so far is expected
    calls: list[_Call] = field(default_factory=list)


class Schedule:
    """The state of one model's forward and backward passes. `units` has the root first."""

    def __init__(
        self, units: dict[str, FlatGroup], replicated: list[nn.Parameter], ranks: Ranks
    ) -> None:
        self.units, self.root, self.ranks = list(units.values()), units[""], ranks
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.order = Order(units, tuple(flat.param.numel() for flat in self.flats), ranks)
        self.calls = calls.Calls(self._leaf_ids)
        self.offloaded = ranks.device.type != "cpu" and self.root.wrapper.cpu_offload.offload_params
        self._unit_of = {unit.wrapper: unit for unit in self.units}
        for unit in self.units:
            unit.subtree = {self._unit_of[m] for m in unit.wrapper.modules() if m in self._unit_of}
        self._replicated = {id(param): param for param in replicated}
        # For the order check, which has numbered the units from zero.
        self._flat_numbers = {flat: at for at, flat in enumerate(self.flats, len(self.units))}
        self._numbers = count()  # for calls and for backward passes
        # transformers takes the first parameter's device for the model's, and an offloaded shard
        # is on the CPU. So under offload a leading embedding is unsharded with the root.
        leading = [unit for unit in self.units[1:2] if unit.kind == "embedding"]
        self._always_unsharded = [self.root, *(leading if self.offloaded else ())]
        self._enter, self._leave = tensors.eager(self._on_entry), tensors.eager(self._on_exit)

        # The forward pass
        self._forward = _ForwardPass([])  # the current or the last one
        self._running: list[FlatGroup] = []  # the units whose calls are on the stack
        self._latest: FlatGroup | None = None  # the unit that was entered last
        self._next_unit: dict[FlatGroup, FlatGroup] = {}  # what followed each the last time
        self._has_run = self._awaits_backward = self._began_summoned = False

        # The backward pass
        self.backward_passes = 0
        self.unsynced = False  # whether a backward pass has left gradients unreduced
        self.creates_graph = False  # whether the running pass has `create_graph=True`
        self._prefetches_backward = self.root.wrapper.backward_prefetch is not None
        self._backward: int | None = None  # the number of the running pass
        self._reached: list[_ForwardPass] = []  # the forward passes whose graphs it has entered
        self._waiting: list[_Call] = []  # their expected calls, with the next to visit at the end
        self._open: list[FlatGroup] = []  # the units that it has unsharded and not yet left
        self._reducing: FlatParam | None = None  # the one whose reduction is in flight

        # The two reasons to free nothing: point 5 of the note above
        self._unhooked_output = self._graph_reads_weights = False

    def _leaf_ids(self) -> set[int]:
        return {*self._replicated, *(id(orig.leaf) for flat in self.flats for orig in flat.origs)}

    @property
    def summoned(self) -> bool:
        """Whether `summon_full_params` has unsharded every unit, so there is nothing to do."""
        if self._running and self._began_summoned:  # saves a loop over all units in every call
            return True
        return all(flat.summoned for flat in self.flats)

    @property
    def running(self) -> bool:
        """Whether a forward or a backward pass is in progress."""
        return bool(self._running) or self._backward is not None

    def run(self, unit: FlatGroup, function: Callable[..., Any], call: Arguments) -> Any:
        """Call `function` with `unit` unsharded."""
        if unit in self._running:
            return call.run(function)
        was_unsharded, output, failed, start = unit.is_unsharded, None, True, 0
        try:
            self._enter(unit)
            start = self.calls.begin(call)
            output = call.run(function)
            failed = False
        finally:
            self._leave(unit, was_unsharded, output, None if failed else (call, start))
        return output

    def keep_unsharded(self, unit: FlatGroup) -> bool:
        """Unshard `unit` for the rest of this forward pass, and for its backward pass.

        Return False, and do nothing, outside a forward pass or if it is unsharded already.
        """
        if not self._running or unit.is_unsharded or self.summoned:
            return False
        self._forward.throughout.append(unit)
        self._unshard(unit)
        return True

    def end_joining(self) -> None:
        """Forget which unit ran last and which are cached: after `Order.joining`, ranks differ in
        both, and would go on to start different all-gathers."""
        self._latest = None
        for unit in self.units:
            unit.cached &= unit.is_unsharded

    def purge(self, unit: FlatGroup) -> None:
        self._recover()
        if self.running:
            raise FsdpFixError(
                "The unsharded parameters are in use by the model's own forward or backward pass. "
                "Call purge_fsdp and gathered() outside it."
            )
        self._release(unit)

    # One unit

    def _prefetch(self, unit: FlatGroup) -> None:
        if not unit.cached:
            self.order.before_all_gather(unit)
            unit.all_gather()

    def _unshard(self, unit: FlatGroup) -> None:
        self._prefetch(unit)
        if not unit.is_unsharded:
            in_forward = bool(self._running) and self._backward is None and not self.summoned
            unit.unshard(watch=in_forward)

    def _to_sharded(self, unit: FlatGroup) -> None:
        """Put the shards back on the modules, and leave `unit` cached."""
        # Each rank keeps only its slice of what forward wrote, so all must have written the same.
        for value in unit.to_sharded():
            self.order.note(value)

    def _release(self, unit: FlatGroup) -> None:
        """Put the shards back, and free the buffers if that is safe."""
        self._to_sharded(unit)
        if not (self._unhooked_output or self._graph_reads_weights):
            unit.free()

    # Forward

    def _on_entry(self, unit: FlatGroup) -> None:
        if outermost := not self._running:
            self._began_summoned = self.summoned
        self._running.append(unit)
        if self.summoned:
            return
        if tensors.in_backward():  # activation checkpointing is recomputing the unit
            self.begin_backward()
            self._forward = _ForwardPass([self.root]) if outermost else self._forward
            if not unit.is_unsharded:
                self._open.append(unit)
            self._unshard(unit)
            return
        if outermost:
            self._begin_forward()
        if unit is self.root:
            return
        # Some ranks may call an embedding twice and others once, so it stays cached until here,
        # when another unit runs.
        latest = self._latest
        if latest and latest is not unit and latest.kind == "embedding" and not latest.is_unsharded:
            self._release(latest)
        self._prefetch(unit)
        if latest is not unit and not self.order.is_joining:
            if latest is not None:
                self._next_unit[latest] = unit
            if following := self._next_unit.pop(unit, None):
                self._prefetch(following)
        self._latest = unit
        self._unshard(unit)

    def _begin_forward(self) -> None:
        self._recover()
        self._forward = _ForwardPass([*self._always_unsharded], self._awaits_backward)
        self._latest = None
        # An evaluation may free the weights: `begin_double_backward` all-gathers them again.
        self._graph_reads_weights &= torch.is_grad_enabled()
        for unit in self.units:
            unit.cached = False  # the shards may have changed
        for flat in self.flats:
            flat.obey_zero_grad()
        if not any(flat.summoned for flat in self.root.flats):
            if not self._has_run:
                self._has_run = True
                start_values.record(self.root.wrapper)
            self._prefetch(self.root)
            self._find_replicated()
        for unit in self._forward.throughout:
            self._unshard(unit)

    def _find_replicated(self) -> None:
        """Find the parameters that are in no flat parameter, such as scalars and adapters added
        after wrapping, and give new ones the first rank's values."""
        model, found = self.root.wrapper, {}
        for param, unit in list(modules.parameters_by_owner(model, self._unit_of)):
            if not fsdp1.is_flattened(param):
                found[id(param)] = param
            unit.may_train |= param.requires_grad and unit is not self.root
        # An unknown parameter may have been assigned in the place of a shard, and then is one.
        if found.keys() - self._replicated.keys():
            for flat in self.flats:
                flat.reset_sharded_params()
            found = {key: param for key, param in found.items() if not fsdp1.is_flattened(param)}
        if new := [param for key, param in found.items() if key not in self._replicated]:
            with tensors.outside_inference_mode():
                replication.sync_replicated(model, new, self.ranks)
        self._replicated = found

    def _on_exit(
        self, unit: FlatGroup, was_unsharded: bool, output: Any, ran: tuple[Arguments, int] | None
    ) -> None:
        """`ran` is None if the call raised. Otherwise it has the call's arguments, and the
        sequence number of the first autograd node that the call could make."""
        self._running.pop()
        if self.summoned:
            backward.forbid(output)
            return
        recomputing = tensors.in_backward()
        if torch.is_grad_enabled() and ran:
            self._expect_backward(unit, output, recomputing, *ran)
        if recomputing:
            return
        if unit not in self._forward.throughout and not was_unsharded:
            keeps_cache = unit.stays_cached or unit.kind == "embedding"
            self._to_sharded(unit) if keeps_cache else self._release(unit)
        if not self._running:
            self._end_forward(failed=not ran)

    def _end_forward(self, *, failed: bool) -> None:
        for unit in self.units:
            keeps_cache = unit in self._forward.throughout or unit.stays_cached
            self._to_sharded(unit) if keeps_cache and self._awaits_backward else self._release(unit)
        if failed:
            return self.order.reset()
        trains = torch.is_grad_enabled() and self._awaits_backward
        try:
            self.order.end_of_forward(trains and self.root.wrapper.module.training)
        except FsdpFixError:
            self._next_unit.clear()  # the ranks ran different orders, and must not prefetch by them
            raise

    def _expect_backward(
        self, unit: FlatGroup, output: Any, recomputing: bool, given: Arguments, start: int
    ) -> None:
        """Record the call that has just returned, and hook the places where backward enters it."""
        forward, call = self._forward, None
        outputs = backward.in_graph(output)
        if unit is not self.root:
            # Gradients pass through whatever follows an expected call. They do not pass through
            # an embedding, whose input is token ids.
            follows = forward.expecting and unit.kind != "embedding"
            trains = any(inner.may_train for inner in unit.subtree)
            expected = not recomputing and (follows or trains or bool(outputs))
            forward.expecting |= expected
            if forward.calls and forward.calls[-1].unit is unit:  # calls in a row count as one
                call = forward.calls[-1]
            else:
                call = _Call(unit, next(self._numbers), list(self._running), expected)
                forward.calls.append(call)
        enter = partial(self._on_reached, forward, call)
        for tensor in outputs:
            tensor.register_hook(enter)
        if not recomputing:
            # Backward may also enter by other ways than these outputs: see `engine.calls`.
            hidden = calls.hides_tensors(output, given) if call else False
            hidden |= not call and forward.follows and calls.may_continue_graph(given)
            self.calls.add(unit.kind, start, enter, hidden)
            calls.hook_bases(outputs, start, enter)
            opaque = next(backward.tensors_in(output), None) is None
            self._unhooked_output |= opaque and unit is not self.root
            self._awaits_backward |= bool(outputs) or opaque

    # Backward

    def begin_backward(self) -> None:
        """Call it from every hook by which a backward pass can first reach the model."""
        if self._backward is not None:
            return
        if any(flat.summoned for flat in self.flats):
            refuse_backward()
        self._backward = next(self._numbers)
        self.backward_passes += 1
        self._graph_reads_weights |= self.creates_graph
        backward.when_it_ends(self._end_backward, self._abort)
        for flat in self.flats:
            flat.obey_zero_grad()
        self._unshard(self.root)

    def begin_double_backward(self, *unused: Any) -> None:
        """Begin a pass through the nodes that `create_graph=True` made. They read the weights but
        belong to no call, so every unit is needed."""
        self.begin_backward()
        if not self._graph_reads_weights:
            self._graph_reads_weights = True
            for unit in self.units:
                self._unshard(unit)

    def _on_reached(self, forward: _ForwardPass, call: _Call | None, grad: Tensor) -> None:
        """Backward is about to enter `call`, or the root if that is None."""
        self.begin_backward()
        if forward not in self._reached:
            self._reached.append(forward)
            self._waiting += filter(attrgetter("expected"), forward.calls)
            self._waiting.sort(key=attrgetter("number"))
            for unit in forward.throughout:
                self._unshard(unit)
        if call is None or call.visited == self._backward:
            return
        while (missed := self._next_call()) and missed.number > call.number:
            self._visit(missed)
        self._visit(call)

    def _next_call(self) -> _Call | None:
        """The latest of the expected calls that backward has yet to visit."""
        while self._waiting and self._waiting[-1].visited == self._backward:
            self._waiting.pop()
        return self._waiting[-1] if self._waiting else None

    def _visit(self, call: _Call) -> None:
        """Close the units that backward has left, and unshard the unit of `call`."""
        call.visited = cast(int, self._backward)
        for unit in self._open[::-1]:
            if call.unit not in unit.subtree and unit not in call.around:
                self._close(unit)
        if call.unit not in self._open:
            self._open.append(call.unit)
        self._prefetch(call.unit)
        if self._prefetches_backward and (following := self._next_call()):
            self._prefetch(following.unit)
        self._unshard(call.unit)

    def _close(self, unit: FlatGroup) -> None:
        """Free a unit that backward has left, and start reducing its gradients."""
        self._open.remove(unit)
        if unit not in self._running and all(unit not in p.throughout for p in self._reached):
            self._release(unit)
        for flat in unit.flats:
            if flat.trainable:
                flat.collect()
                if unit.syncs:
                    self._reduce(flat)

    def _reduce(self, flat: FlatParam | None) -> None:
        """Finish the reduction in flight, and start that of `flat`, which then overlaps with the
        next unit's computation."""
        if self._reducing is not None:
            self._reducing.finish_reduce(self.ranks.groups)
        self._reducing = flat
        if flat is not None:
            self.order.note(self._flat_numbers[flat])
            flat.reduce(self.ranks.size)

    @torch.no_grad()
    def _end_backward(self) -> None:
        try:
            while call := self._next_call():
                self._visit(call)
            for unit in self._open[::-1]:
                self._close(unit)
            self._leave_backward()
            self.order.end_of_backward()
            for flat in self.flats:
                flat.collect()
            self.reduce_all() if self.root.syncs else self._leave_unreduced()
        except BaseException:
            self._discard()
            raise

    def _leave_unreduced(self) -> None:
        self.unsynced = True
        for flat in self.flats:
            flat.watch_zero_grad()

    @torch.no_grad()
    def reduce_all(self) -> None:
        """Agree on which parameters were used, reduce what is left, and fill their `.grad`."""
        self.unsynced = False
        replicated = list(self._replicated.values())
        mask = [flat.grad_pending for flat in self.flats]
        mask += [orig.used for flat in self.flats for orig in flat.origs]
        mask += [param.grad is not None for param in replicated]
        on_any_rank = iter(self.order.check_with(mask))
        pending = list(islice(on_any_rank, len(self.flats)))
        used = {flat: list(islice(on_any_rank, len(flat.origs))) for flat in self.flats}
        for flat, flags in used.items():
            if not flat.use_orig_params and any(flags) and not all(flags):
                raise FsdpFixError(
                    f"No rank used {flat.origs[flags.index(0)].name} in this step. With "
                    "use_orig_params=False it is one tensor with weights that were used, and the "
                    "optimizer would move it too. Pass use_orig_params=True."
                )
        for flat in compress(self.flats, pending):
            self._reduce(flat)
        self._reduce(None)
        for flat, flags in used.items():
            flat.accumulate_grads(flags)
        replication.average_grads(list(compress(replicated, on_any_rank)), self.ranks)

    def _leave_backward(self) -> None:
        self._backward, self._reached, self._waiting, self._open = None, [], [], []
        if self._running:  # the model took a gradient inside its own forward pass, which goes on
            return
        self._awaits_backward = self._unhooked_output = False
        self._graph_reads_weights = self.creates_graph
        for unit in self.units:
            self._release(unit)

    def _recover(self) -> None:
        """Clean up after a backward pass that failed without our being told."""
        if not tensors.in_backward():
            self._abort()

    @torch.no_grad()
    def _abort(self) -> None:
        """End a backward pass that has failed. As in one process, the gradients that it computed
        stay, and so do those of earlier micro-batches."""
        if self._backward is not None:
            self._leave_backward()
            self._reduce(None)
            self.order.reset()
            for flat in self.flats:
                flat.collect()
            self._leave_unreduced()

    def _discard(self) -> None:
        """Drop the gradients of a step that failed as it ended, for example in the order check."""
        self._leave_backward()
        self._reducing, self.unsynced, self._next_unit = None, False, {}
        self.order.reset()
        for flat in self.flats:
            flat.discard()

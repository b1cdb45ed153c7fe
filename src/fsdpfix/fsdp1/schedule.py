"""When the units of `apply_fsdp1` are unsharded, freed and reduced.

The root is unsharded for the whole of a pass, and any other unit while it runs. Backward visits
the units in exactly the reverse order of forward, on every rank: a rank whose graph misses a unit
(it used none of the adapters up to there) still joins that unit's collectives. One all-reduce at
the end tells which weights some rank used, and only those get a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count, islice
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..compat import autograd, fsdp1, modules, tensors
from ..distributed import replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..engine import backward, calls, start_values
from ..engine.arguments import Arguments
from ..errors import FsdpFixError, refuse_backward
from . import requests, wrapping
from .flat_group import FlatGroup
from .flat_param import FlatParam, OrigParam


@dataclass(eq=False)
class _Call:
    """One run of a unit with gradients on."""

    unit: FlatGroup
    number: int
    around: list[FlatGroup]  # the units that were running
    expected: bool  # whether every rank visits it in backward
    visited: int = -1  # the last backward pass that did


@dataclass(eq=False)
class _Pass:
    throughout: list[FlatGroup]  # unsharded until the pass ends
    follows: bool = False  # an earlier pass still waits for its backward pass
    expecting: bool = False
    calls: list[_Call] = field(default_factory=list)


class Schedule:
    """The schedule of one model. `units` has the root first."""

    def __init__(
        self, units: dict[str, FlatGroup], known: list[nn.Parameter], ranks: Ranks
    ) -> None:
        self.units, self.root, self.ranks = list(units.values()), units[""], ranks
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.order = Order(units, tuple(flat.param.numel() for flat in self.flats), ranks)
        self.calls = calls.Calls(self._leaf_ids)
        self.backward_passes = 0
        self.unsynced = False  # a backward pass has left gradients unreduced
        self.creates_graph = False  # whether the backward pass that is running does
        self.graph_reads_weights = False  # a pass made such a graph, so nothing may be freed
        self._prefetches_backward = self.root.wrapper.backward_prefetch is not None
        self._owners = {unit.wrapper: unit for unit in self.units}
        self._replicated = {id(param): param for param in known}
        self._flat_numbers = {flat: at for at, flat in enumerate(self.flats, len(self.units))}
        self._numbers = count()
        self._running: list[FlatGroup] = []
        self._pass = _Pass([])
        self._after: dict[FlatGroup, FlatGroup] = {}  # what came next, the last time
        self._latest: FlatGroup | None = None
        self._has_run = self._awaits_backward = self._began_summoned = False
        self._unhooked_output = False  # an output could not be hooked, so nothing may be freed
        self._backward: int | None = None
        self._passes: list[_Pass] = []  # those that the backward pass has reached
        self._waiting: list[_Call] = []  # their expected calls, the next to be visited last
        self._open: list[FlatGroup] = []
        self._reducing: FlatParam | None = None
        self.offloaded = ranks.device.type != "cpu" and self.root.wrapper.cpu_offload.offload_params
        # transformers takes the first parameter's device for the model's.
        leading = [unit for unit in self.units[1:2] if unit.kind == "embedding"]
        self._always_unsharded = [self.root, *(leading if self.offloaded else ())]
        self._enter, self._leave = tensors.eager(self._on_entry), tensors.eager(self._on_exit)
        for unit in self.units:
            unit.schedule = self
            unit.inner = {self._owners[m] for m in unit.wrapper.modules() if m in self._owners}
        for flat in self.flats:
            flat.on_gradient(self._on_gradient)
        self._requests = requests.Requests(self)

    def _leaf_ids(self) -> set[int]:
        return {*self._replicated, *(id(orig.leaf) for flat in self.flats for orig in flat.origs)}

    @property
    def summoned(self) -> bool:
        if self._running and self._began_summoned:  # or each unit would ask every other
            return True
        return all(flat.summoned for flat in self.flats)

    @property
    def running(self) -> bool:
        return bool(self._running) or self._backward is not None

    def run(self, unit: FlatGroup, function: Callable[..., Any], call: Arguments) -> Any:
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
        """Keep `unit` unsharded for the rest of this pass, and for its backward pass."""
        if not self._running or unit.is_unsharded or self.summoned:
            return False
        self._pass.throughout.append(unit)
        unit.unshard()
        return True

    def end_joining(self) -> None:
        """Forget what only the ranks that ran a unit know, and not those that joined them."""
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

    def _release(self, unit: FlatGroup) -> None:
        unit.to_sharded() if self._unhooked_output or self.graph_reads_weights else unit.free()

    # Forward

    def _on_entry(self, unit: FlatGroup) -> None:
        if first := not self._running:
            self._began_summoned = self.summoned
        self._running.append(unit)
        if self.summoned:
            return
        if tensors.in_backward():  # a checkpoint is recomputed
            self._begin_backward()
            self._pass = _Pass([self.root]) if first else self._pass
            if not unit.is_unsharded:
                self._open.append(unit)
            unit.unshard()
            return
        if first:
            self._begin_forward()
        if unit is self.root:
            return
        # An embedding may be called again until the next unit runs, on some ranks only.
        latest = self._latest
        if latest and latest is not unit and latest.kind == "embedding" and not latest.is_unsharded:
            self._release(latest)
        unit.prefetch()
        if latest is not unit and not self.order.is_joining:
            if latest is not None:
                self._after[latest] = unit
            if following := self._after.pop(unit, None):
                following.prefetch()
        self._latest = unit
        unit.unshard()

    def _begin_forward(self) -> None:
        self._recover()
        self._pass, self._latest = _Pass([*self._always_unsharded], self._awaits_backward), None
        self.graph_reads_weights &= torch.is_grad_enabled()  # a pass through it gathers again
        for unit in self.units:
            unit.cached = False  # the shards may have changed
        for flat in self.flats:
            flat.obey_zero_grad()
        if not any(flat.summoned for flat in self.root.flats):
            if not self._has_run:
                self._has_run = True
                start_values.record(self.root.wrapper)
            self.root.prefetch()
            self._find_replicated()
        for unit in self._pass.throughout:
            unit.unshard()

    @property
    def in_forward(self) -> bool:
        return bool(self._running) and self._backward is None and not self.summoned

    def _find_replicated(self) -> None:
        """Parameters outside every flat one: scalars, tied views and adapters added later."""
        model, found = self.root.wrapper, {}
        for param, unit in list(modules.parameters_by_owner(model, self._owners)):
            if not fsdp1.is_flattened(param):
                found[id(param)] = param
            unit.may_train |= param.requires_grad and unit is not self.root
        if found.keys() - self._replicated.keys():  # a new one may have replaced a shard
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
        """`ran` is None if the call raised, or else its arguments and autograd's first number."""
        self._running.pop()
        if self.summoned:
            backward.forbid(output)
            return
        this, recomputing = self._pass, tensors.in_backward()
        if torch.is_grad_enabled() and ran:
            self._expect_backward(unit, output, recomputing, *ran)
        if recomputing:
            return
        if unit not in this.throughout and not was_unsharded:
            unit.to_sharded() if unit.stays or unit.kind == "embedding" else self._release(unit)
        if self._running:
            return
        for each in self.units:
            needed = self._awaits_backward and (each in this.throughout or each.stays)
            each.to_sharded() if needed else self._release(each)
        if not ran:
            return self.order.reset()
        trains = torch.is_grad_enabled() and self._awaits_backward
        try:
            self.order.end_of_forward(trains and self.root.wrapper.module.training)
        except FsdpFixError:
            self._after.clear()  # or each rank would prefetch in its own order
            raise

    def _expect_backward(
        self, unit: FlatGroup, output: Any, recomputing: bool, given: Arguments, start: int
    ) -> None:
        this, call = self._pass, None
        outputs = backward.in_graph(output)
        if unit is not self.root:
            follows = this.expecting and unit.kind != "embedding"
            trains = any(each.may_train for each in unit.inner)
            expected = not recomputing and (follows or trains or bool(outputs))
            this.expecting |= expected
            if this.calls and this.calls[-1].unit is unit:
                call = this.calls[-1]
            else:
                call = _Call(unit, next(self._numbers), list(self._running), expected)
                this.calls.append(call)
        for tensor in outputs:
            tensor.register_hook(partial(self._reached, this, call))
        if not recomputing:
            hidden = calls.hides_tensors(output, given) if call else False
            hidden |= not call and this.follows and calls.may_continue_graph(given)
            self.calls.add(unit.kind, start, enter := partial(self._reached, this, call), hidden)
            calls.hook_bases(outputs, start, enter)
            opaque = next(backward.tensors_in(output), None) is None
            self._unhooked_output |= opaque and unit is not self.root
            self._awaits_backward |= bool(outputs) or opaque

    # Backward

    def _begin_backward(self) -> None:
        if self._backward is not None:
            return
        if any(flat.summoned for flat in self.flats):
            refuse_backward()
        self._backward = next(self._numbers)
        self.backward_passes += 1
        self.graph_reads_weights |= self.creates_graph
        backward.when_it_ends(self._end_backward, self._abort)
        for flat in self.flats:
            flat.obey_zero_grad()
        self.root.unshard()

    def _on_gradient(self, orig: OrigParam, grad: Tensor) -> None:
        self._begin_backward()
        if autograd.has_hooks(orig.source):
            requests.run_hooks(orig, grad)

    def begin_double_backward(self, *unused: Any) -> None:
        """The nodes that `create_graph=True` made read the weights, and belong to no unit."""
        self._begin_backward()
        if not self.graph_reads_weights:
            self.graph_reads_weights = True
            for unit in self.units:
                unit.unshard()

    def _reached(self, this: _Pass, call: _Call | None, grad: Tensor) -> None:
        self._begin_backward()
        if this not in self._passes:
            self._passes.append(this)
            self._waiting += (each for each in this.calls if each.expected)
            self._waiting.sort(key=attrgetter("number"))
            for unit in this.throughout:
                unit.unshard()
        if call is None or call.visited == self._backward:
            return
        while (missed := self._next_call()) and missed.number > call.number:
            self._visit(missed)
        self._visit(call)

    def _next_call(self) -> _Call | None:
        """The latest of the calls that backward has yet to visit."""
        while self._waiting and self._waiting[-1].visited == self._backward:
            self._waiting.pop()
        return self._waiting[-1] if self._waiting else None

    def _visit(self, call: _Call) -> None:
        call.visited = cast(int, self._backward)
        for unit in self._open[::-1]:
            if call.unit not in unit.inner and unit not in call.around:
                self._close(unit)
        if call.unit not in self._open:
            self._open.append(call.unit)
        call.unit.prefetch()
        if self._prefetches_backward and (following := self._next_call()):
            following.unit.prefetch()
        call.unit.unshard()

    def _close(self, unit: FlatGroup) -> None:
        self._open.remove(unit)
        if unit not in self._running and all(unit not in this.throughout for this in self._passes):
            self._release(unit)
        for flat in unit.flats:
            if flat.trainable:
                flat.collect()
                if wrapping.syncs(unit.wrapper):
                    self._reduce(flat)

    def _reduce(self, flat: FlatParam | None) -> None:
        """One reduction runs while the next unit computes."""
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
            self.reduce_all() if wrapping.syncs(self.root.wrapper) else self._leave_unreduced()
        except BaseException:
            self._discard()
            raise

    def _leave_unreduced(self) -> None:
        self.unsynced = True
        for flat in self.flats:
            flat.watch_zero_grad()

    @torch.no_grad()
    def reduce_all(self) -> None:
        self.unsynced = False
        replicated = list(self._replicated.values())
        mask = [flat.grad_pending for flat in self.flats]
        mask += [orig.used for flat in self.flats for orig in flat.origs]
        mask += [param.grad is not None for param in replicated]
        agreed = iter(self.order.check_with(mask))
        pending = list(islice(agreed, len(self.flats)))
        used = {flat: list(islice(agreed, len(flat.origs))) for flat in self.flats}
        for flat, flags in used.items():
            if not flat.has_originals and any(flags) and not all(flags):
                raise FsdpFixError(
                    f"No rank used {flat.origs[flags.index(0)].name} in this step. With "
                    "use_orig_params=False it is one tensor with weights that were used, and the "
                    "optimizer would move it too. Pass use_orig_params=True."
                )
        for flat, wanted in zip(self.flats, pending, strict=True):
            if wanted:
                self._reduce(flat)
        self._reduce(None)
        for flat, flags in used.items():
            flat.accumulate_grads(flags)
        replication.average_grads(list(compress(replicated, agreed)), self.ranks)

    def _leave_backward(self) -> None:
        self._backward, self._passes, self._waiting, self._open = None, [], [], []
        if self._running:  # the forward pass took a gradient of its own
            return
        self._awaits_backward = self._unhooked_output = False
        self.graph_reads_weights = self.creates_graph
        for unit in self.units:
            self._release(unit)

    def _recover(self) -> None:
        if not tensors.in_backward():
            self._abort()

    @torch.no_grad()
    def _abort(self) -> None:
        """End a backward pass that has failed. As in one process, what it has computed stays, and
        so do earlier micro-batches."""
        if self._backward is not None:
            self._leave_backward()
            self._reduce(None)
            self.order.reset()
            for flat in self.flats:
                flat.collect()
            self._leave_unreduced()

    def _discard(self) -> None:
        self._leave_backward()
        self._reducing, self.unsynced, self._after = None, False, {}
        self.order.reset()
        for flat in self.flats:
            flat.discard()

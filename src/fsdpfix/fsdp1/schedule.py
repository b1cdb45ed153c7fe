"""When the units of `apply_fsdp1` are gathered, freed and reduced.

The root is gathered for the whole of a pass, and any other unit while it runs. Backward visits
the units in exactly the reverse order of forward, on every rank: a rank whose graph misses a unit
(it used none of the adapters up to there) still joins that unit's collectives. One all-reduce at
the end tells which weights some rank used, and only those get a gradient.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..common import backward
from ..compat import fsdp1, modules, tensors
from ..distributed import replication
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError, refuse_backward
from . import wrapping
from .flat_param import Flat
from .flat_param_group import Unit


@dataclass(eq=False)
class _Call:
    """One run of a unit with gradients on."""

    unit: Unit
    number: int
    around: list[Unit]  # the units that were running
    expected: bool  # whether every rank visits it in backward
    visited: int = -1  # the last backward pass that did


@dataclass(eq=False)
class _Pass:
    wide: list[Unit]  # gathered throughout
    expecting: bool = False
    calls: list[_Call] = field(default_factory=list)


class Step:
    """The schedule of one model. `units` has the root first."""

    def __init__(
        self, units: dict[str, Unit], known: list[nn.Parameter], ranks: Ranks, prefetches: bool
    ) -> None:
        self.units, self.root, self.ranks = list(units.values()), units[""], ranks
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.order = Order(units, ranks)
        self._prefetches_backward = prefetches
        self._owners = {unit.wrapper: unit for unit in self.units}
        self._loose = {id(param): param for param in known}
        self._numbers = count()
        self._running: list[Unit] = []
        self._pass = _Pass([])
        self._after: dict[Unit, Unit] = {}  # what was gathered next, the last time
        self._latest: Unit | None = None
        self._awaits_backward = False
        self._blind = False  # an output could not be hooked, so nothing may be freed
        self._backward: int | None = None
        self._passes: list[_Pass] = []  # those that the backward pass has reached
        self._open: list[Unit] = []
        self._reducing: Flat | None = None
        self.offloaded = ranks.device.type != "cpu" and self.root.wrapper.cpu_offload.offload_params
        # transformers takes the first parameter's device for the model's.
        leading = [unit for unit in self.units[1:2] if unit.kind == "embedding"]
        self._always_wide = [self.root, *(leading if self.offloaded else ())]
        self._enter, self._leave = tensors.eager(self._on_entry), tensors.eager(self._on_exit)
        for unit in self.units:
            unit.step = self
            unit.inner = {self._owners[m] for m in unit.wrapper.modules() if m in self._owners}
        for flat in self.flats:
            flat.on_gradient(lambda grad: self._begin_backward())
        backward.watch_backward()

    @property
    def summoned(self) -> bool:
        return all(flat.summoned for flat in self.flats)

    @property
    def running(self) -> bool:
        return bool(self._running) or self._backward is not None

    def run(self, unit: Unit, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if unit in self._running:
            return function(*args, **kwargs)
        was_shown, output, failed = unit.shown, None, True
        try:
            self._enter(unit)
            output = function(*args, **kwargs)
            failed = False
        finally:
            self._leave(unit, was_shown, output, failed)
        return output

    def widen(self, unit: Unit) -> bool:
        """Keep `unit` gathered for the rest of this pass, and for its backward pass."""
        if not self._running or unit.shown or self.summoned:
            return False
        self._pass.wide.append(unit)
        unit.show()
        return True

    def end_serving(self) -> None:
        """Forget what only the ranks that ran a unit know, and not those that served them."""
        self._latest = None
        for unit in self.units:
            unit.held &= unit.shown

    def purge(self, unit: Unit) -> None:
        self._recover()
        if self.running:
            raise FsdpFixError(
                "The gathered weights are in use by the model's own forward or backward pass. "
                "Call purge_fsdp and gathered() outside it."
            )
        self._release(unit)

    def _release(self, unit: Unit) -> None:
        unit.hide() if self._blind else unit.free()

    # Forward

    def _on_entry(self, unit: Unit) -> None:
        first = not self._running
        self._running.append(unit)
        if self.summoned:
            return
        if tensors.in_backward():  # a checkpoint is recomputed
            self._begin_backward()
            self._pass = _Pass([self.root]) if first else self._pass
            if not unit.shown:
                self._open.append(unit)
            unit.show()
            return
        if first:
            self._begin_forward()
        if unit is self.root:
            return
        # An embedding may be called again until the next unit runs, on some ranks only.
        latest = self._latest
        if latest and latest is not unit and latest.kind == "embedding" and not latest.shown:
            self._release(latest)
        unit.gather()
        if latest is not unit and not self.order.is_serving:
            if latest is not None:
                self._after[latest] = unit
            if following := self._after.pop(unit, None):
                following.gather()
        self._latest = unit
        unit.show()

    def _begin_forward(self) -> None:
        self._recover()
        self._pass, self._latest = _Pass([*self._always_wide]), None
        for unit in self.units:
            unit.held = False  # the shards may have changed
        for flat in self.flats:
            flat.obey_zero_grad()
        if not any(flat.summoned for flat in self.root.flats):
            self.root.gather()
            self._find_loose()
        for unit in self._pass.wide:
            unit.show()

    def _find_loose(self) -> None:
        """Parameters outside every flat one: scalars, tied views and adapters added later."""
        model, found = self.root.wrapper, {}
        for param, unit in modules.parameters_by_owner(model, self._owners):
            if not fsdp1.is_flattened(param) and not self._replaces_shard(param):
                found[id(param)] = param
            unit.may_train |= param.requires_grad and unit is not self.root
        if new := [param for key, param in found.items() if key not in self._loose]:
            with tensors.lasting_tensors():
                replication.adopt(model, new, self.ranks)
        self._loose = found

    def _replaces_shard(self, param: nn.Parameter) -> bool:
        if id(param) in self._loose:
            return False
        for flat in self.flats:
            flat.follow()
        return fsdp1.is_flattened(param)

    def _on_exit(self, unit: Unit, was_shown: bool, output: Any, failed: bool) -> None:
        self._running.pop()
        if self.summoned:
            for tensor in _in_graph(output):
                tensor.register_hook(refuse_backward)
            return
        this, recomputing = self._pass, tensors.in_backward()
        if torch.is_grad_enabled() and not failed:
            self._expect_backward(unit, output, recomputing)
        if recomputing:
            return
        if unit not in this.wide and not was_shown:
            unit.hide() if unit.stays or unit.kind == "embedding" else self._release(unit)
        if self._running:
            return
        for each in self.units:
            needed = self._awaits_backward and (each in this.wide or each.stays)
            each.hide() if needed else self._release(each)
        if failed:
            self.order.forget()
        else:
            self.order.end_of_pass(backward=False)

    def _expect_backward(self, unit: Unit, output: Any, recomputing: bool) -> None:
        this, call = self._pass, None
        outputs = _in_graph(output)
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
            opaque = next(_tensors_in(output), None) is None
            self._blind |= opaque and unit is not self.root
            self._awaits_backward |= bool(outputs) or opaque

    # Backward

    def _begin_backward(self) -> None:
        if self._backward is not None:
            return
        if any(flat.summoned for flat in self.flats):
            refuse_backward()
        self._backward = number = next(self._numbers)
        backward.when_backward_ends(self._end_backward, partial(self._abort, number))
        for flat in self.flats:
            flat.obey_zero_grad()
        self.root.show()

    def _reached(self, this: _Pass, call: _Call | None, grad: Tensor) -> None:
        self._begin_backward()
        if this not in self._passes:
            self._passes.append(this)
            for unit in this.wide:
                unit.show()
        if call is None or call.visited == self._backward:
            return
        waiting = self._waiting()
        for missed in waiting:
            if missed.number > call.number:
                self._visit(missed)
        self._visit(call)

    def _waiting(self) -> list[_Call]:
        """The calls that backward has yet to visit, in the order in which it will."""
        calls = (call for this in self._passes for call in this.calls)
        waiting = [call for call in calls if call.expected and call.visited != self._backward]
        return sorted(waiting, key=lambda call: -call.number)

    def _visit(self, call: _Call) -> None:
        call.visited = cast(int, self._backward)
        for unit in self._open[::-1]:
            if call.unit not in unit.inner and unit not in call.around:
                self._close(unit)
        if call.unit not in self._open:
            self._open.append(call.unit)
        call.unit.gather()
        for following in self._waiting()[:1] if self._prefetches_backward else ():
            following.unit.gather()
        call.unit.show()

    def _close(self, unit: Unit) -> None:
        self._open.remove(unit)
        if unit not in self._running and all(unit not in this.wide for this in self._passes):
            self._release(unit)
        for flat in unit.flats:
            if flat.trainable:
                flat.collect()
                if wrapping.syncs(unit.wrapper):
                    self._reduce(flat)

    def _reduce(self, flat: Flat | None) -> None:
        """One reduction runs while the next unit computes."""
        if self._reducing is not None:
            self._reducing.settle(self.ranks.groups)
        self._reducing = flat
        if flat is not None:
            self.order.note(len(self.units) + self.flats.index(flat))
            flat.reduce(self.ranks.size)

    @torch.no_grad()
    def _end_backward(self) -> None:
        try:
            for call in self._waiting():
                self._visit(call)
            for unit in self._open[::-1]:
                self._close(unit)
            self._leave_backward()
            self.order.end_of_pass(backward=True)
            for flat in self.flats:
                flat.collect()
            if wrapping.syncs(self.root.wrapper):
                self._deliver()
            else:
                for flat in self.flats:
                    flat.mark_unsynced()
        except BaseException:
            self._discard()
            raise

    def _deliver(self) -> None:
        replicated = list(self._loose.values())
        flags = [flat.grad_pending for flat in self.flats]
        flags += [piece.used for flat in self.flats for piece in flat.pieces]
        flags += [param.grad is not None for param in replicated]
        agreed = iter(self.order.check_with(flags))
        pending = list(islice(agreed, len(self.flats)))
        used = {flat: list(islice(agreed, len(flat.pieces))) for flat in self.flats}
        for flat, mask in used.items():
            if not flat.has_originals and any(mask) and not all(mask):
                raise FsdpFixError(
                    f"No rank used {flat.pieces[mask.index(0)].name} in this step. With "
                    "use_orig_params=False it is one tensor with weights that were used, and the "
                    "optimizer would move it too. Pass use_orig_params=True."
                )
        for flat, wanted in zip(self.flats, pending, strict=True):
            if wanted:
                self._reduce(flat)
        self._reduce(None)
        for flat, mask in used.items():
            flat.deliver(mask)
        replication.average_grads(
            [p for p, on in zip(replicated, agreed, strict=True) if on], self.ranks
        )

    def _leave_backward(self) -> None:
        self._backward, self._passes, self._open = None, [], []
        if self._running:  # the forward pass took a gradient of its own
            return
        self._awaits_backward = self._blind = False
        for unit in self.units:
            unit.free()

    def _recover(self) -> None:
        if not tensors.in_backward():
            self._abort(self._backward)

    def _abort(self, number: int | None) -> None:
        """If the backward pass `number` never ended, drop its half-done state."""
        if number is not None and number == self._backward:
            self._discard()

    def _discard(self) -> None:
        self._leave_backward()
        self._reducing = None
        self.order.forget()
        for flat in self.flats:
            flat.discard()


def _in_graph(output: Any) -> list[Tensor]:
    return [tensor for tensor in _tensors_in(output) if tensor.grad_fn is not None]


def _tensors_in(value: Any, outermost: bool = True) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | set):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, False)
    # An object inside a container is likely a cache, with every earlier block's tensors.
    elif (outermost or dataclasses.is_dataclass(value)) and hasattr(value, "__dict__"):
        yield from _tensors_in(vars(value), False)

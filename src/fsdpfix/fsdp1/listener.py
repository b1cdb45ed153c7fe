"""What a model from `apply_fsdp1` does when the user calls autograd or an optimizer.

Outside a pass, each parameter is a one-dimensional slice of a flat shard, and is in no autograd
graph. Whatever would be silently wrong on such a slice is refused here.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, takewhile
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from ..compat import autograd, fsdp1, tensors
from ..distributed.optimizers import Kind
from ..distributed.ranks import Ranks
from ..engine import calls, process_changes
from ..engine.backward import BackwardCall
from ..errors import STEPS_IN_BACKWARD, USE_FSDP2, FsdpFixError
from .flat_param import OrigParam
from .schedule import Schedule


class Listener:
    """One model's `backward.Listener` and `optimizer_hook.Trained`.

    The process-wide hooks that call it refer to it weakly, and are removed once it is collected.
    So whoever makes one must keep it for as long as the model.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.calls = schedule, schedule.calls
        self._approved: WeakSet[Any] = WeakSet()  # optimizers
        self._origs = [orig for flat in schedule.flats for orig in flat.origs]
        for orig in self._origs:
            orig.leaf.register_hook(partial(self._on_gradient, orig))
        process_changes.keep_for(self, dtensors=False)

    def _on_gradient(self, orig: OrigParam, grad: Tensor) -> None:
        self._schedule.begin_backward()
        if autograd.has_hooks(orig.source):
            _run_hooks(orig, grad)

    def _trained(self, params: Sequence[Any]) -> list[OrigParam]:
        """The model's trained parameters that are among `params`, or in a flat one that is."""
        given = set(map(id, params))
        return [o for o in self._origs if id(o.source) in given and o.source.requires_grad]

    @contextmanager
    def around_backward(self, request: BackwardCall) -> Iterator[None]:
        schedule = self._schedule
        if asked := self._trained(request.inputs):
            if not request.accumulates:
                raise FsdpFixError(
                    f"autograd.grad was asked for the gradient of {asked[0].name}, which FSDP1 "
                    f"keeps in a flat shard outside the graph. Call backward(). Or: {USE_FSDP2}"
                )
            # `backward(inputs=...)` names the shards, but the graph holds their leaves.
            request.inputs += [orig.leaf.requires_grad_() for orig in asked]
        if not schedule.summoned:
            names = {id(orig.source): orig.name for orig in self._origs}
            _check_penalties(request.roots, names, self.calls.made)
        schedule.creates_graph, passes = request.creates_graph, schedule.backward_passes
        try:
            yield
        finally:
            schedule.creates_graph = False
        if request.creates_graph and schedule.backward_passes != passes:  # it reached this model
            self.calls.add_gradients(request.graph_outputs(), schedule.begin_double_backward)

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        schedule = self._schedule
        if schedule.unsynced and not schedule.running and self._trained(params):
            for flat in schedule.flats:
                flat.obey_zero_grad(before_step=True)
            schedule.reduce_all()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        if optimizer not in self._approved and self._trained(params):
            require_support(optimizer, self._schedule.root.wrapper, self._schedule.ranks, USE_FSDP2)
            self._approved.add(optimizer)
        accept_sharded_scaler(optimizer)

    def mean_over_ranks(self, value: Any, params: Sequence[Tensor]) -> Any:
        return self._schedule.ranks.mean(value) if self._trained(params) else value


# Optimizers


def require_support(optimizer: Any, model: nn.Module, ranks: Ranks, remedy: str) -> None:
    """Refuse an optimizer that is wrong on the flat shards of `model`, or whose groups were chosen
    by the shards' shapes. Every rank must call this."""
    if reason := Kind.of(optimizer).objection(ranks):
        name = type(optimizer).__name__
        raise FsdpFixError(f"{name} {reason}, and FSDP1 gives it flattened slices. {remedy}")
    groups, matrices = optimizer.param_groups, fsdp1.matrices(model)
    lost_decay = _lost_decay(optimizer, matrices, ranks)
    # PEFT's four groups for LoRA+ are A, embeddings, B, and B without decay. It takes whatever has
    # one dimension for a B, which leaves the first group empty.
    is_lora_plus = len(groups) == 4 and not groups[0]["params"]
    for group in groups:
        names = [matrices[id(p)] for p in group["params"] if id(p) in matrices and p.requires_grad]
        if is_lora_plus and group["lr"] != groups[0]["lr"] and any("lora_A" in n for n in names):
            mistake = "LoRA+ gave lora_A the learning rate of lora_B"
        elif names and lost_decay:
            mistake = f"No parameter has weight decay, not even {names[0]}"
        else:
            continue
        raise FsdpFixError(
            f"{mistake}, because every shard of FSDP1 has one dimension. Group the parameters by "
            "name or before sharding, and leave out empty groups. For no decay, give "
            "weight_decay=0 to the optimizer and not to its groups. Or use apply_fsdp2."
        )


def _lost_decay(optimizer: Any, matrices: Container[int], ranks: Ranks) -> bool:
    """Whether the weights to decay seem to have been chosen by `ndim > 1`, which finds none. That
    leaves an empty group, or none but groups that turn decay off."""
    groups = optimizer.param_groups
    if any(group["params"] and group.get("weight_decay") for group in groups):
        return False
    if empty := [group for group in groups if not group["params"]]:
        return any(group.get("weight_decay") for group in empty)
    has_matrix = [any(id(p) in matrices for p in group["params"]) for group in groups]
    if has_matrix == [True, False]:  # Trainer's two groups, which have no decay by default
        return False
    if not all(_sets_own_decay(group, optimizer.defaults) for group in groups):
        return False
    was_asked = any(fsdp1.WAS_ASKED_NDIM in vars(p) for group in groups for p in group["params"])
    # Code that groups parameters runs on every rank. A read on only some, as in a log, is harmless.
    return not ranks.maximum([not was_asked])[0]


def _sets_own_decay(group: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """Whether the user wrote `weight_decay` in the group. torch appends the defaults that a group
    lacks in their own order, so a key that is out of that order is the user's."""
    if "weight_decay" not in group or "weight_decay" not in defaults:
        return False
    before = takewhile("weight_decay".__ne__, defaults)
    is_early = not set(takewhile("weight_decay".__ne__, group)).issuperset(before)
    return is_early or group["weight_decay"] != defaults["weight_decay"]


def accept_sharded_scaler(optimizer: Any, *unused: Any) -> None:
    """Reshape the `found_inf` that `ShardedGradScaler` sets: fused optimizers need a scalar."""
    if isinstance(found_inf := vars(optimizer).get("found_inf"), Tensor):
        optimizer.found_inf = found_inf.reshape(())


# Gradient hooks


def _run_hooks(orig: OrigParam, grad: Tensor) -> None:
    """Run the user's hooks on a parameter. `grad` is this rank's, not yet averaged, so they may
    look at it but not change it."""
    if autograd.steps_in_backward(orig.source):
        raise FsdpFixError(STEPS_IN_BACKWARD)
    if autograd.post_accumulate_hooks(orig.source):
        raise FsdpFixError(
            f"{orig.name} has a post-accumulate hook, which FSDP1 cannot run. Use apply_fsdp2."
        )
    hooks = list((autograd.grad_hooks(orig.source) or {}).values())
    for hook in filterfalse(autograd.needs_engine, hooks):
        version = tensors.version(grad)
        try:
            result = hook(grad)
        except (RuntimeError, IndexError):  # it expects the shard's shape, and is refused below
            result = False
        # A change is told by identity and not by value, so that every rank refuses.
        if not (result is None or result is grad) or tensors.version(grad) != version:
            raise FsdpFixError(
                f"A hook changes the gradient of {orig.name}, as those of OSF and CPT do. FSDP1 "
                "cannot give it the full, averaged gradient. Use apply_fsdp2."
            )


# Penalties on the weights
#
# A loss that reads a parameter outside a forward pass reads only this rank's slice. Its gradient is
# right all the same if the loss just adds a sum over the elements, as an L1 or L2 penalty does:
# element-wise operations, then `sum`, then linear ones. Anything else, such as a norm, is refused.
# Operations are named as autograd names its nodes.

_LINEAR = "Add Sub Rsub Neg Sum Stack Cat View UnsafeView Squeeze Unsqueeze Clone ToCopy"
_ELEMENTWISE = f"{_LINEAR} Mul Div Pow Abs Sqrt Exp Log Log1P Clamp Where Relu Sigmoid Tanh"


@dataclass(frozen=True)
class _FromShards:
    """Describes a value in the loss's graph that was computed from shards."""

    name: str  # of one of those parameters
    summed: bool = False  # whether the sum over the elements has been taken
    wrong: str | None = None  # the first operation that needed the full weight


def _check_penalties(
    roots: Sequence[Any], names: Mapping[int, str], in_model: Callable[[Any], bool]
) -> None:
    """Walk the graph from `roots`. `names` has the shards by `id`. The walk stops at the nodes that
    are `in_model`, since a forward pass reads the unsharded weights."""
    values: dict[Any, _FromShards | None] = {None: None}
    waiting = calls.nodes(roots)
    while waiting:
        node = waiting[-1]
        inputs = [] if in_model(node) else [source for source, _ in node.next_functions]
        if missing := [source for source in inputs if source not in values]:
            waiting += missing
        elif name := names.get(id(getattr(waiting.pop(), "variable", None))):
            values[node] = _FromShards(name)
        else:
            values[node] = _output_of(node, [values[source] for source in inputs])
    for value in map(values.get, calls.nodes(roots)):
        if value and value.wrong:
            raise FsdpFixError(
                f"The loss computes {value.wrong} from {value.name} outside a forward pass, where "
                f"FSDP1 holds only this rank's flattened slice of it. {USE_FSDP2}"
            )


def _output_of(node: Any, inputs: list[_FromShards | None]) -> _FromShards | None:
    """None stands for a value that does not depend on any shard."""
    sharded, op = list(filter(None, inputs)), node.name().partition("Backward")[0]
    if not sharded or (op == "Mul" and autograd.multiplies_by_zero(node)):
        return None
    if wrong := next((value for value in sharded if value.wrong), None):
        return wrong
    if not any(value.summed for value in sharded):
        return _FromShards(sharded[0].name, op == "Sum", None if op in _ELEMENTWISE.split() else op)
    scales = len(sharded) == 1 and (op == "Mul" or (op == "Div" and inputs[0] is not None))
    linear = (op in _LINEAR.split() or scales) and all(value.summed for value in sharded)
    return _FromShards(sharded[0].name, True, None if linear else op)

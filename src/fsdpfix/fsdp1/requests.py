"""What the user asks of autograd and of optimizers. What flat shards cannot give is refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from torch import Tensor, nn

from ..compat import autograd, fsdp1, tensors
from ..distributed.optimizers import Kind
from ..distributed.ranks import Ranks
from ..engine import process_changes
from ..engine.backward import BackwardCall
from ..errors import STEPS_IN_BACKWARD, USE_FSDP2, FsdpFixError
from . import penalties
from .flat_param import OrigParam

if TYPE_CHECKING:
    from .schedule import Schedule


class Requests:
    """One model's listener to autograd's engine and to optimizers."""

    def __init__(self, schedule: "Schedule") -> None:
        self._schedule, self.calls = schedule, schedule.calls
        self._approved: WeakSet[Any] = WeakSet()
        process_changes.keep_for(self, dtensors=False)

    def _origs(self, params: Sequence[Any]) -> list[OrigParam]:
        """The trained parameters that are among `params`, or in a flat one that is."""
        given = set(map(id, params))
        every = (orig for flat in self._schedule.flats for orig in flat.origs)
        return [orig for orig in every if id(orig.source) in given and orig.source.requires_grad]

    @contextmanager
    def around_backward(self, request: BackwardCall) -> Iterator[None]:
        schedule = self._schedule
        if asked := self._origs(request.inputs):
            if not request.accumulates:
                raise FsdpFixError(
                    f"autograd.grad was asked for the gradient of {asked[0].name}, which FSDP1 "
                    f"keeps in a flat shard outside the graph. Call backward(). Or: {USE_FSDP2}"
                )
            request.inputs += [orig.leaf.requires_grad_() for orig in asked]
        if not schedule.summoned:
            names = {id(orig.source): orig.name for flat in schedule.flats for orig in flat.origs}
            penalties.check(request.roots, names, self.calls.made)
        schedule.creates_graph, passes = request.creates_graph, schedule.backward_passes
        try:
            yield
        finally:
            schedule.creates_graph = False
        if request.creates_graph and schedule.backward_passes != passes:
            self.calls.add_gradients(request.graph_outputs(), schedule.begin_double_backward)

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        schedule = self._schedule
        if schedule.unsynced and not schedule.running and self._origs(params):
            for flat in schedule.flats:
                flat.obey_zero_grad(before_step=True)
            schedule.reduce_all()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        if optimizer not in self._approved and self._origs(params):
            require_support(optimizer, self._schedule.root.wrapper, self._schedule.ranks, USE_FSDP2)
            self._approved.add(optimizer)
        accept_sharded_scaler(optimizer)

    def mean_loss(self, loss: Any, params: Sequence[Tensor]) -> Any:
        return loss


def require_support(optimizer: Any, model: nn.Module, ranks: Ranks, remedy: str) -> None:
    """Refuse an optimizer that is wrong on the flat shards of `model`, or was grouped by their
    shapes. Every rank must call this."""
    if reason := Kind.of(optimizer).objection(ranks):
        name = type(optimizer).__name__
        raise FsdpFixError(f"{name} {reason}, and FSDP1 gives it flat pieces. {remedy}")
    groups, matrices = optimizer.param_groups, fsdp1.matrices(model)
    # Code that gives matrices a group of their own finds none.
    empty = [group for group in groups if not group["params"]]
    decays = any(group.get("weight_decay") for group in empty)
    # PEFT's groups for LoRA+ are A, embeddings, B, and B without decay.
    is_lora_plus = len(groups) == 4 and not groups[0]["params"]
    for group in groups:
        names = [matrices[id(p)] for p in group["params"] if id(p) in matrices and p.requires_grad]
        if is_lora_plus and group["lr"] != groups[0]["lr"] and any("lora_A" in n for n in names):
            mistake = "LoRA+ gave lora_A the learning rate of lora_B"
        elif names and decays and not any(g["params"] and g.get("weight_decay") for g in groups):
            mistake = f"The group with weight decay is empty, and {names[0]} has none"
        else:
            continue
        raise FsdpFixError(
            f"{mistake}, because every shard of FSDP1 has one dimension. Group the parameters by "
            "name or before sharding, and leave out empty groups. Or use apply_fsdp2."
        )


def accept_sharded_scaler(optimizer: Any, *unused: Any) -> None:
    """`ShardedGradScaler` gives fused optimizers a vector of one where they need a scalar."""
    if isinstance(found := vars(optimizer).get("found_inf"), Tensor):
        optimizer.found_inf = found.reshape(())


def run_hooks(orig: OrigParam, grad: Tensor) -> None:
    """The user's hooks on a parameter may look at this rank's gradient, and no more."""
    if autograd.steps_in_backward(orig.source):
        raise FsdpFixError(STEPS_IN_BACKWARD)
    if autograd.post_accumulate_hooks(orig.source):
        raise FsdpFixError(
            f"{orig.name} has a post-accumulate hook, which FSDP1 cannot run. Use apply_fsdp2."
        )
    for hook in filterfalse(
        autograd.needs_engine, [*(autograd.grad_hooks(orig.source) or {}).values()]
    ):
        version = tensors.version(grad)
        try:
            result = hook(grad)
        except (RuntimeError, IndexError):  # it was made for the shape of the shard
            result = False
        # By identity and not by value, so that every rank refuses.
        if not (result is None or result is grad) or tensors.version(grad) != version:
            raise FsdpFixError(
                f"A hook changes the gradient of {orig.name}, as those of OSF and CPT do. FSDP1 "
                "cannot give it the whole, averaged gradient. Use apply_fsdp2."
            )

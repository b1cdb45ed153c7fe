"""What the user asks of autograd and of optimizers. What flat shards cannot give is refused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..common import backward, optimizer_hook
from ..common.backward import Request
from ..compat import autograd, tensors
from ..errors import STEPS_IN_BACKWARD, USE_FSDP2, FsdpFixError
from . import penalties
from .flat_param import OrigParam

if TYPE_CHECKING:
    from .schedule import Schedule


class Requests:
    """One model's listener to autograd's engine and to optimizers."""

    def __init__(self, schedule: "Schedule") -> None:
        self._schedule, self.calls = schedule, schedule.calls
        backward.ENGINE.keep_for(self)
        optimizer_hook.HOOK.keep_for(self)

    def _origs(self, params: Sequence[Any]) -> list[OrigParam]:
        """The trained parameters that are among `params`, or in a flat one that is."""
        given = set(map(id, params))
        every = (orig for flat in self._schedule.flats for orig in flat.origs)
        return [orig for orig in every if id(orig.source) in given and orig.source.requires_grad]

    @contextmanager
    def around_backward(self, request: Request) -> Iterator[None]:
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
        name, groups = type(optimizer).__name__, optimizer.param_groups
        reason = optimizer_hook.needs_whole_weights(type(optimizer))
        if reason and self._origs(params):
            raise FsdpFixError(f"{name} {reason}, and FSDP1 gives it flat pieces. {USE_FSDP2}")
        # PEFT's groups for LoRA+ are A, embeddings, B, and B without decay.
        if len(groups) == 4 and not groups[0]["params"] and groups[0]["lr"] != groups[3]["lr"]:
            for orig in self._origs([*groups[2]["params"], *groups[3]["params"]]):
                if "lora_A" in orig.name:
                    raise FsdpFixError(
                        f"LoRA+ gave {orig.name} the learning rate of lora_B, because every shard "
                        "of FSDP1 has one dimension. Use apply_fsdp2."
                    )

    def mean_loss(self, loss: Any, params: Sequence[Tensor]) -> Any:
        return loss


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

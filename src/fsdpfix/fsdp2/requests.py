"""What the user asks of autograd and of optimizers, in terms of the parameters that they hold."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..compat import tensors, watching
from ..distributed.optimizers import Kind
from ..engine import calls, process_changes
from ..engine.backward import BackwardCall
from ..errors import REPLICATE, FsdpFixError
from .phases import Phase

if TYPE_CHECKING:
    from .runtime import Runtime

MADE_TO_REQUIRE_GRAD = "_fsdpfix_input"  # on the leaf that makes backward reach a block


class Requests:
    """One model's listener to autograd's engine and to optimizers."""

    def __init__(self, step: "Runtime") -> None:
        self._step, self.calls = step, step.calls
        self._approved: set[type] = set()  # classes of optimizers
        self._awaits_training = _is_trainable(step.model)  # and has had no backward pass
        process_changes.keep_for(self, dtensors=True)

    @contextmanager
    def around_backward(self, request: BackwardCall) -> Iterator[None]:
        step = self._step
        in_forward, passes = step.in_pass, step.backward_passes
        asked = {} if in_forward or step.in_gathered else self._add_leaves(request)
        # Another thread's pass is most likely another model's. If not, the model's hooks tell.
        if step.in_gathered or (step.thread != threading.get_ident() and not asked):
            yield
            return
        for root in filter(tensors.is_dtensor, request.roots):
            if root.device_mesh not in step.layout.beside:  # as under `loss_parallel`
                self._check_sharded_root(root, bool(asked))
        step.creates_graph = request.creates_graph
        try:
            with step.gradients.collecting():
                yield
                if step.backward_passes == passes:
                    self._reduce_penalty()
                elif request.creates_graph:
                    self.calls.add_gradients(request.graph_outputs(), step.begin_double_backward)
                if self._awaits_training and step.backward_passes != passes:
                    self._refuse_idle_training(request)
                if asked and not request.accumulates:
                    self._finish_results(request, asked)
        finally:
            step.creates_graph = False

    def _refuse_idle_training(self, request: BackwardCall) -> None:
        """With nothing to train, backward fails, unless transformers' checkpointing has made the
        embeddings require grad."""
        model = self._step.model
        if not (_is_trainable(model) or request.inputs):
            names = (name for module in model.modules() for name in vars(module))
            others = any(isinstance(leaf, nn.Parameter) for leaf in calls.leaves(request.roots))
            if not others and any("require_grads_hook" in name for name in names):
                raise FsdpFixError(
                    "This backward pass trained nothing: every parameter was frozen after the "
                    "model was sharded. PEFT's prepare_model_for_kbit_training does that to a "
                    "model that already has its adapters, as one from fsdpfix.from_pretrained "
                    "does. Call model.gradient_checkpointing_enable() in its place."
                )
        self._awaits_training = False

    def _check_sharded_root(self, root: Tensor, asks_for_shards: bool) -> None:
        if asks_for_shards and not root.requires_grad and self._step.graph_reads_weights:
            raise FsdpFixError(
                f"A shard's `.grad` has no graph, even after create_graph=True. {REPLICATE}"
            )
        if not self._step.leaf_ids().isdisjoint(map(id, calls.leaves([root]))):
            raise FsdpFixError(
                "The loss has a term that was computed from sharded parameters or gradients "
                f"outside the forward pass, and backward cannot mix the two. {REPLICATE}"
            )

    def _add_leaves(self, request: BackwardCall) -> dict[int, int | None]:
        """Beside each of the model's parameters among the inputs, ask for what stands for it in the
        graph. Return the positions of the two."""
        if not request.inputs:
            return {}
        step = self._step
        leaves: dict[int, Any] = {id(p.shard): p.unsharded for g in step.groups for p in g.params}
        leaves |= {id(param): step.replicated.casts.get(param) for param in step.replicated.params}
        asked: dict[int, int | None] = {}
        for at, param in enumerate(list(request.inputs)):
            if id(param) in leaves and param.requires_grad:
                leaf = leaves[id(param)]
                asked[at] = None if leaf is None else len(request.inputs)
                request.inputs += [] if leaf is None else [leaf.requires_grad_()]
        for leaf in calls.leaves(request.roots) if asked else ():
            if MADE_TO_REQUIRE_GRAD in vars(leaf):
                request.inputs.append(leaf)
        return asked

    def _finish_results(self, request: BackwardCall, asked: dict[int, int | None]) -> None:
        """Turn this rank's results of `autograd.grad` into those of one process."""
        gradients, results = self._step.gradients, request.results
        own: dict[int, Any] = {}
        for at, leaf in asked.items():
            param, found = request.inputs[at], None if leaf is None else results[leaf]
            own[at] = None if found is None else found.to(param.device, param.dtype)
            if request.creates_graph or not tensors.is_dtensor(param):
                own[at], results[at] = _sum(own[at], results[at]), None
        if request.creates_graph:  # they are terms of this rank's loss
            gradients.may_be_local = True
            for at, grad in own.items():
                results[at] = grad
            return
        used = list(compress(own, self._step.ranks.maximum([g is not None for g in own.values()])))
        layout = self._step.layout
        for at in filter(lambda at: tensors.is_dtensor(own[at]), used):  # model parallelism cuts it
            own[at] = tensors.full_tensor(own[at]) * layout.scale(layout.split(own[at]))
        means = gradients.average([request.inputs[at] for at in used], [own[at] for at in used])
        for at, mean in zip(used, means, strict=True):
            param = request.inputs[at]
            mean = gradients.aside.through_hooks(param, mean) if gradients.aside else mean
            part = tensors.shard_like(mean, param) if tensors.is_dtensor(param) else mean
            results[at] = _sum(part, results[at])

    def _reduce_penalty(self) -> None:
        """A pass may reach replicated parameters, and nothing else of the model."""
        step = self._step
        if any(param.grad is not None for param in step.replicated.params):
            step.replicated.collect()
            step.gradients.unsynced = True
            if step.phase is Phase.IDLE and step.gradients.syncs:
                step.reduce_pending()

    def _holds_any(self, params: Sequence[Tensor]) -> bool:
        own = self._step.shard_ids().union(map(id, self._step.replicated.params))
        return not own.isdisjoint(map(id, params))

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        step, gradients = self._step, self._step.gradients
        if not (gradients.unsynced or gradients.may_be_local) or not self._holds_any(params):
            return
        if step.phase is not Phase.IDLE:
            raise FsdpFixError(
                "Gradients that accumulated without sync cannot be reduced during a pass or inside "
                "gathered(). Clip and step outside them."
            )
        grads = (param.grad for param in params if tensors.is_our_shard(param))
        if not all(grad is None or tensors.is_dtensor(grad) for grad in grads):
            raise FsdpFixError(
                "A shard's `.grad` is a whole gradient from autograd.grad(create_graph=True), "
                f"which is this rank's own. {REPLICATE}"
            )
        gradients.obey_zero_grad(before_step=True)
        if gradients.may_be_local and not gradients.unsynced:
            step.replicated.collect()
        with step.controls.syncing():
            step.reduce_pending()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        if type(optimizer) not in self._approved and any(map(tensors.is_our_shard, params)):
            self._require_support(optimizer, params)
        if self._step.layout.same_batch and self._holds_any(params):
            self._step.agreement.before_step(p.shard for g in self._step.groups for p in g.params)
        self._step.parts.forget()
        if any(group.get("fused") for group in optimizer.param_groups):
            for param in filter(tensors.is_our_shard, params):
                if param.grad is not None:  # on CUDA, such a kernel would leave the mark on
                    watching.unwatch(tensors.local(param))

    def _require_support(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        own = self._step.shard_ids()
        trained = (p for p in params if id(p) in own and (p.requires_grad or p.grad is not None))
        if (shard := next(trained, None)) is None:
            return
        if reason := Kind.of(optimizer).objection(self._step.ranks, shard):
            raise FsdpFixError(
                f"{type(optimizer).__name__} {reason}, and was given shards. {REPLICATE} "
                "Or use an optimizer such as torch's AdamW."
            )
        self._approved.add(type(optimizer))

    def mean_loss(self, loss: Any, params: Sequence[Tensor]) -> Any:
        if not self._holds_any(params):
            return loss
        ranks = self._step.ranks
        ranks.all_reduce(total := torch.as_tensor(loss).detach().to(ranks.device, copy=True))
        return total / ranks.size


def _is_trainable(model: nn.Module) -> bool:
    return any(param.requires_grad for param in model.parameters())


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other

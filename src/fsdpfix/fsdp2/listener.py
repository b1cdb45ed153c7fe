"""Answering autograd's engine and optimizers, which ask about the parameters that the user holds.

Those are shards, which are in no graph. Here each call is translated to the unsharded parameters
that are, and its results are translated back.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from ..compat import tensors, watching
from ..distributed.optimizers import Kind
from ..engine import calls, process_changes
from ..engine.backward import BackwardCall
from ..engine.calls import Calls
from ..errors import REPLICATE, FsdpFixError
from .backward_pass import BackwardPass
from .gradients import Gradients
from .model_parallel.agreement import Agreement
from .model_parallel.mesh_info import MeshInfo
from .phases import PassState, Phase
from .submodule_calls import SubmoduleCalls
from .units import Units

MADE_TO_REQUIRE_GRAD = "_fsdpfix_input"  # on the leaf that makes backward reach a block


class Listener:
    """One model's `backward.Listener` and `optimizer_hook.Trained`."""

    def __init__(
        self,
        units: Units,
        state: PassState,
        mesh_info: MeshInfo,
        calls: Calls,
        gradients: Gradients,
        backward: BackwardPass,
        agreement: Agreement,
        submodule_calls: SubmoduleCalls,
    ) -> None:
        self._units, self._state, self._mesh_info, self.calls = units, state, mesh_info, calls
        self._gradients, self._backward = gradients, backward
        self._agreement, self._submodule_calls = agreement, submodule_calls
        self.before_step: list[Callable[[Any], None]] = []  # more checks of any optimizer
        self._approved: WeakValueDictionary[int, Any] = WeakValueDictionary()  # optimizers, by id
        self._awaits_training = _is_trainable(units.model)  # and has had no backward pass
        process_changes.keep_for(self, dtensors=True)

    @contextmanager
    def around_backward(self, request: BackwardCall) -> Iterator[None]:
        state, backward = self._state, self._backward
        in_pass, count = state.in_pass, backward.count
        asked = {} if in_pass or state.in_gathered else self._add_leaves(request)
        # Another thread's pass is most likely another model's. If not, the model's hooks tell.
        if state.in_gathered or (state.thread != threading.get_ident() and not asked):
            yield
            return
        for root in filter(tensors.is_dtensor, request.roots):
            if root.device_mesh not in self._mesh_info.model_meshes:  # `loss_parallel` gives those
                self._check_sharded_root(root, bool(asked))
        backward.creates_graph = request.creates_graph
        try:
            with self._gradients.collecting():
                yield
                reached_model = backward.count != count
                if not reached_model:
                    self._reduce_penalty()
                elif request.creates_graph:
                    self.calls.add_gradients(
                        request.graph_outputs(), backward.begin_double_backward
                    )
                if self._awaits_training and reached_model:
                    self._refuse_idle_training(request)
                if asked and not request.accumulates:
                    self._finish_results(request, asked)
        finally:
            backward.creates_graph = False

    def _refuse_idle_training(self, request: BackwardCall) -> None:
        """Refuse a first backward pass with nothing to train. torch would, but not once
        transformers' gradient checkpointing has made the embeddings' output require grad."""
        model = self._units.model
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
        """`root` is a DTensor on FSDP's mesh from which a backward pass is to start."""
        made_graph = any(group.holds.double_backward for group in self._units.groups)
        if asks_for_shards and not root.requires_grad and made_graph:
            raise FsdpFixError(
                f"A shard's `.grad` has no graph, even after create_graph=True. {REPLICATE}"
            )
        if not self._units.leaf_ids().isdisjoint(map(id, calls.leaves([root]))):
            raise FsdpFixError(
                "The loss has a term that was computed from sharded parameters or gradients "
                f"outside the forward pass, and backward cannot mix the two. {REPLICATE}"
            )

    def _add_leaves(self, request: BackwardCall) -> dict[int, int | None]:
        """For each of the model's parameters in `inputs=`, also ask for the tensor that stands for
        it in the graph. Return that tensor's position in the inputs, by the parameter's."""
        if not request.inputs:
            return {}
        units = self._units
        leaves: dict[int, Any] = {id(p.shard): p.unsharded for g in units.groups for p in g.params}
        leaves |= {
            id(param): units.replicated.casts.get(param) for param in units.replicated.params
        }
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
        gradients, results = self._gradients, request.results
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
        used = list(compress(own, self._units.ranks.maximum([g is not None for g in own.values()])))
        mesh_info = self._mesh_info
        for at in filter(lambda at: tensors.is_dtensor(own[at]), used):  # a tensor-parallel weight
            own[at] = tensors.full_tensor(own[at]) * mesh_info.scale(mesh_info.split(own[at]))
        means = gradients.average([request.inputs[at] for at in used], [own[at] for at in used])
        for at, mean in zip(used, means, strict=True):
            param = request.inputs[at]
            mean = gradients.aside.through_hooks(param, mean) if gradients.aside else mean
            local = tensors.shard_like(mean, param) if tensors.is_dtensor(param) else mean
            results[at] = _sum(local, results[at])

    def _reduce_penalty(self) -> None:
        """A pass may reach replicated parameters and nothing else, as a weight penalty's does."""
        if any(param.grad is not None for param in self._units.replicated.params):
            self._units.replicated.collect()
            self._gradients.unsynced = True
            if self._state.phase is Phase.IDLE and self._gradients.syncs:
                self._backward.reduce_pending()

    def _holds_any(self, params: Sequence[Tensor]) -> bool:
        own = self._units.shard_ids().union(map(id, self._units.replicated.params))
        return not own.isdisjoint(map(id, params))

    def finish_reductions(self, params: Sequence[Tensor]) -> None:
        gradients = self._gradients
        if not (gradients.unsynced or gradients.may_be_local) or not self._holds_any(params):
            return
        if self._state.phase is not Phase.IDLE:
            raise FsdpFixError(
                "Gradients that accumulated without sync cannot be reduced during a pass or inside "
                "gathered(). Clip and step outside them."
            )
        grads = (param.grad for param in params if tensors.is_our_shard(param))
        if not all(grad is None or tensors.is_dtensor(grad) for grad in grads):
            raise FsdpFixError(
                "A shard's `.grad` is a full gradient from autograd.grad(create_graph=True), "
                f"which is this rank's own. {REPLICATE}"
            )
        gradients.obey_zero_grad(before_step=True)
        if gradients.may_be_local and not gradients.unsynced:
            self._units.replicated.collect()
        with gradients.sync_set_to(True):
            self._backward.reduce_pending()

    def check_optimizer(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        if id(optimizer) not in self._approved and any(map(tensors.is_our_shard, params)):
            self._require_support(optimizer, params)
        for check in self.before_step:
            check(optimizer)
        if self._mesh_info.same_batch and self._holds_any(params):
            self._agreement.before_step(p.shard for g in self._units.groups for p in g.params)
        self._submodule_calls.forget()
        if any(group.get("fused") for group in optimizer.param_groups):
            for param in filter(tensors.is_our_shard, params):
                if param.grad is not None:  # on CUDA, a fused kernel writes past the watch
                    watching.unwatch(tensors.local(param))

    def _require_support(self, optimizer: Any, params: Sequence[Tensor]) -> None:
        own = self._units.shard_ids()
        trained = (p for p in params if id(p) in own and (p.requires_grad or p.grad is not None))
        if (shard := next(trained, None)) is None:
            return
        if reason := Kind.of(optimizer).objection(self._units.ranks, shard):
            raise FsdpFixError(
                f"{type(optimizer).__name__} {reason}, and was given shards. {REPLICATE} "
                "Or use an optimizer such as torch's AdamW."
            )
        self._approved[id(optimizer)] = optimizer

    def mean_over_ranks(self, value: Any, params: Sequence[Tensor]) -> Any:
        return self._units.ranks.mean(value) if self._holds_any(params) else value


def _is_trainable(model: nn.Module) -> bool:
    return any(param.requires_grad for param in model.parameters())


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other

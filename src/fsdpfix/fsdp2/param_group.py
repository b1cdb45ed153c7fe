"""The parameters of one FSDP2 unit: unsharding them, caching them and reducing their gradients.

torch still runs every collective and owns every buffer. A few methods of its `FSDPParamGroup` are
replaced, on our own instances alone, and each replacement calls the original.

Note: cached parameters
-----------------------
In FSDP2 a module holds either its shards, with the unsharded parameters freed, or the unsharded
parameters. Between steps the second is unsafe, since edits and `zero_grad()` never reach the
shards. So there is a third state: the module holds its shards, and the unsharded parameters stay
in memory (`Param.cached`). To torch that is a sharded unit, so at worst it all-gathers again.
A pending backward, `resident=` and `gathered` all use this state.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..common import forward_writes
from ..compat import tensors, watching
from ..compat.fsdp2 import setting
from .param import Param
from .phases import Phase

if TYPE_CHECKING:
    from .step import Step


class ParamGroup:
    """Wraps torch's `FSDPParamGroup`, which is `inner`."""

    def __init__(self, step: "Step", module: nn.Module, inner: Any) -> None:
        self.module, self.inner, self._step = module, inner, step
        self.params = [Param(each) for each in inner.fsdp_params]
        self.prefetchable = True  # a later unit's backward may all-gather this one ahead
        self.stays_after_forward = False  # by `set_reshard_after_forward(False)`
        self.kept = False  # cached for the next pass, unless a shard is edited before it
        self._hybrid = self.params[0].shard.device_mesh.ndim > 1
        self._writes: tuple[list[Param], forward_writes.Writes] | None = None
        self._shown: Sequence[Param] = ()
        self._gathering: Sequence[Param] = ()  # their all-gather is in flight
        self._post_forward_cached = False  # the larger shards of `reshard_after_forward=<int>` are
        self._torch = type(inner)
        vars(inner).update(
            fsdpfix=self,
            unshard=self._unshard,
            wait_for_unshard=self._wait_for_unshard,
            post_backward=tensors.eager(self._post_backward),
            _to_sharded=self.reshard,
            _to_sharded_post_forward=self._to_sharded_post_forward,
            _init_mp_dtypes=self._init_mp_dtypes,
            _record_post_forward=self._record_post_forward,
        )
        vars(module)["_apply"] = self._apply

    @property
    def is_sharded(self) -> bool:
        """Whether the module holds its shards."""
        return self.inner.is_sharded

    @property
    def is_cached(self) -> bool:
        """Whether an unsharded parameter that is not resident is in memory."""
        return any(param.allocated for param in self.params if not param.resident)

    @property
    def is_sharded_post_forward(self) -> bool:
        """Whether the next all-gather needs only some of the ranks."""
        return self._post_forward_cached or self.inner.is_sharded_post_forward

    @property
    def offloaded(self) -> bool:
        return self.inner.device.type != "cpu" and any(p.inner.offload_to_cpu for p in self.params)

    # Unsharding

    def unshard(self) -> None:
        """Put the unsharded parameters on the module, all-gathering those that are not cached."""
        self._start_unshard()
        self._wait_for_unshard()

    def prefetch(self) -> None:
        """Start the all-gather that `unshard` will wait for."""
        self._start_unshard(async_op=self.inner.device.type == "cpu")  # a device has streams

    def cache(self, params: Sequence[Param]) -> None:
        """All-gather exactly `params`, cached already or not, and leave the unit sharded."""
        self.to_sharded()
        self._all_gather(params, False)
        self._copy_out()
        for param in params:
            param.cached = True
        self._register_shards()

    def cache_with_flag(self, params: Sequence[Param], flag: bool) -> Tensor:
        """Like `cache`, and tell at no extra cost whether any rank raised `flag`.

        Such a rank sends NaN in place of its first shard. The caller must all-gather again.
        """
        carrier = next(param for param in params if param.can_carry_flag).inner
        data = carrier._sharded_param_data
        with setting(carrier, _sharded_param_data=data * torch.nan if flag else data):
            self.cache(params)
        return carrier.all_gather_outputs[0].isnan().any()

    def join(self) -> None:
        """Take part in another rank's all-gather of this unit, and leave the unit as it was."""
        was_sharded, was_cached = self.is_sharded, self.is_cached
        self.cache([param for param in self.params if not param.resident])
        if not was_sharded:
            self.unshard()
        elif not was_cached:  # or a pending backward may read it
            self.free()

    def _unshard(self, async_op: bool = False) -> None:
        if not self._step.in_pass and self.is_sharded:
            # The user's own `unshard()`. Nobody has checked what is cached.
            self._post_forward_cached = False
            for param in self.params:
                param.cached = False
            self._start_unshard(async_op)
            self._wait_for_unshard()
            for param in self.params:
                param.cached, param.edited = False, lambda: True  # the user may edit a resident one
            self.keep()
        self._start_unshard(async_op or self in self._step.prefetcher)

    def _start_unshard(self, async_op: bool = False) -> None:
        if self._gathering or self.inner.is_unsharded:
            return
        if self._post_forward_cached:
            self._post_forward_cached = False
            self._set_state("SHARDED_POST_FORWARD")
        if missing := [param for param in self.params if not param.cached]:
            self._step.order.before_all_gather(self)
            self._all_gather(missing, async_op)

    def _wait_for_unshard(self) -> None:
        arrived = set(self._gathering)
        if arrived:
            self._copy_out()
        elif self.inner.is_unsharded or not all(param.cached for param in self.params):
            return
        for param in self.params:
            if param not in arrived:
                param.inner.to_unsharded()
        self.inner._sharded_state = type(self.inner._sharded_state).UNSHARDED
        if self._step.phase is Phase.FORWARD:
            watched = [param for param in self.params if not (param.packed or param.extended)]
            leaves = [param.inner._unsharded_param for param in watched]
            self._writes = watched, forward_writes.Writes(leaves, [p.home() for p in watched])
        if arrived:
            self._step.prefetcher.after_all_gather(self)

    def _all_gather(self, params: Sequence[Param], async_op: bool) -> None:
        with self._narrowed_to(params), ExitStack() as stack:
            for param in params:
                if param.packed:
                    stack.enter_context(setting(param.inner, **param.as_bytes()))
            stack.enter_context(self._on_all_gather_streams())
            self._torch.unshard(self.inner, async_op)
        # None after `set_unshard_in_backward(False)`.
        self._gathering = () if self.inner._all_gather_result is None else params

    def _copy_out(self) -> None:
        params, self._gathering = self._gathering, ()
        if self.inner._all_gather_result is None:
            return  # when backward ends, torch drops a prefetch that nothing needed
        with self._narrowed_to(params):
            self._torch.wait_for_unshard(self.inner)
            for param in params:
                if param.resident:
                    param.cached = True
                    param.watch_shard()

    @contextmanager
    def _narrowed_to(self, params: Sequence[Param]) -> Iterator[None]:
        with setting(self.inner, fsdp_params=[p.inner for p in params]), tensors.lasting_tensors():
            yield

    def _on_all_gather_streams(self) -> AbstractContextManager[Any]:
        """FSDP2 uses its own streams only for a unit that is about to run."""
        inner, state = self.inner, self.inner._training_state
        stream = getattr(inner.comm_ctx, "all_gather_copy_in_stream", None)  # from the first pass
        if stream is None or inner.device.type == "cpu" or state.name != "IDLE":
            return nullcontext()
        if not self._step.in_pass:  # a pass begins with this wait for the optimizer
            stream.wait_stream(getattr(torch, inner.device.type).current_stream())
        return inner.use_training_state(type(state).FORWARD)

    def _record_post_forward(self) -> None:
        # While ranks join each other, they run units in orders that backward must not follow.
        if self.prefetchable and not self._step.order.is_joining:
            self._torch._record_post_forward(self.inner)

    # Resharding

    def to_sharded(self) -> None:
        """Put the shards on the module, and leave the unsharded parameters cached."""
        if self._gathering:
            self._copy_out()
        if self.inner.is_unsharded:
            for param in self.params:
                param.cached = True
        self._post_forward_cached |= self.inner.is_sharded_post_forward
        self._register_shards()

    def reshard(self) -> None:
        """Put the shards on the module, and free what is not resident."""
        if (self._shown or not self.is_sharded) and not self._step.in_gathered:
            self._register_shards()
            self.free()

    def free(self, *, resident: bool = False) -> None:
        """Free the cached parameters: the resident ones too, if asked."""
        self._post_forward_cached = self.kept = False
        for param in self.params:
            if (self._step.graph_reads_weights or param.keeps_storage) and not resident:
                param.cached &= param.resident
            elif resident or not param.resident:
                param.free()

    def keep(self) -> None:
        """Let the next pass use what is cached now."""
        if not self.kept:
            self.kept = True
            for param in self.params:
                if not param.resident:
                    param.watch_shard()

    @property
    def edited(self) -> bool:
        """Whether a shard may have changed since `keep`."""
        return any(watching.read([p.edited() for p in self.params if not p.resident]))

    def purge(self) -> None:
        if not self._step.in_gathered:
            self.to_sharded()
            self.free(resident=True)

    def invalidate(self) -> None:
        """All-gather the unit when it is next needed, as ranks that have not cached it will."""
        self.to_sharded()
        self._post_forward_cached = self.kept = False
        for param in self.params:
            param.cached &= param.resident

    def end_pass(self) -> None:
        self.to_sharded()
        self.inner._training_state = type(self.inner._training_state).IDLE

    def _to_sharded_post_forward(self) -> None:
        # A rank that joins takes part in all-gathers on the whole process group.
        whole = self._step.order.is_joining or self._step.graph_reads_weights
        if whole or any(param.resident for param in self.params):
            self.reshard()
        else:
            self._keep_writes()
            self._torch._to_sharded_post_forward(self.inner)
            for param in self.params:
                param.cached = False  # torch has freed it

    def show(self, params: Sequence[Param]) -> None:
        """Put just these cached parameters on their modules. To torch the unit stays sharded."""
        self.to_sharded()
        self._shown = params
        for param in params:
            param.inner._setattr_on_modules(param.inner._unsharded_param)

    def _register_shards(self) -> None:
        for param in self._shown:
            param.inner._setattr_on_modules(param.shard)
        self._shown = ()
        if not self.is_sharded:
            self._keep_writes()
            for param in self.params:
                param.inner._setattr_on_modules(param.shard)
            self._set_state("SHARDED")

    def _keep_writes(self) -> None:
        """Carry over to the shards what the forward pass wrote to the unsharded parameters."""
        if self._writes is None:
            return
        (params, writes), self._writes = self._writes, None
        maybe, surely = writes.finish()
        for value in surely:
            self._step.order.note(value)  # each rank keeps its own part, so all must write alike
        if maybe:
            forward_writes.merge([params[at].own_parts() for at in maybe])
            self._step.root_state.order_all_gathers()

    def _set_state(self, name: str) -> None:
        self.inner._sharded_state = state = type(self.inner._sharded_state)[name]
        for param in self.params:
            param.inner.sharded_state = state

    # Between passes

    def reset_sharded_params(self) -> None:
        """Catch up with what was done to the shards since the unit last ran."""
        gone = [param for param in self.params if not tensors.is_dtensor(param.registered)]
        if gone:  # a deleted adapter, which torch would put back
            for param in gone:
                param.inner._post_load_hook_handle.remove()
            self.params = [param for param in self.params if param not in gone]
            self.inner.fsdp_params = [param.inner for param in self.params]
        cast = self._post_forward_cached = False
        for param in self.params:
            cast |= param.reset_sharded_param()
            param.cached &= param.resident or self.kept
        if gone or cast:
            self._init_mp_dtypes()
            getattr(self.inner, "_init_reduce_scatter_param_order", list)()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # Someone who moves a model off the GPU wants the resident parameters freed too.
        if self._step.root and self._step.phase is Phase.IDLE:
            self._step.root.to_sharded()  # `unshard()` may have put some of its parameters here
        result = type(self.module)._apply(self.module, *args, **kwargs)
        if self.is_sharded and not self._gathering:
            self.reset_sharded_params()
        return result

    def _init_mp_dtypes(self) -> None:
        # torch wants one dtype in a unit, and fixes it at the first forward. `reduce` sets it
        # for each batch of gradients instead.
        with suppress(AssertionError):
            self._torch._init_mp_dtypes(self.inner)
        for param in self.params:
            if param.packed or not param.shard.is_floating_point():
                param.inner.param_dtype = None

    # Gradients

    @property
    def syncs(self) -> bool:
        """False while the user accumulates gradients without communication."""
        return self.inner.reduce_grads and (self.inner.all_reduce_grads or not self._hybrid)

    def syncing(self) -> AbstractContextManager[None]:
        return setting(self.inner, reduce_grads=True, all_reduce_grads=True)

    @property
    def reduces(self) -> bool:
        """Whether the next `reduce` communicates. Hybrid sharding may do half of it."""
        if self.syncs or not self.inner.reduce_grads:
            return self.syncs
        # torch keeps one buffer for a half-reduced gradient, and so assumes one layout.
        return len(self._batches(p for p in self.params if p.shard.requires_grad)) <= 1

    @property
    def reshards_after_backward(self) -> bool:
        return self.inner.reshard_after_backward

    @property
    def zeros_for_unused(self) -> bool:
        """Whether the user wants a gradient even for a parameter that no rank used."""
        return getattr(self.inner, "reduce_scatter_unused_params", False)

    def drop_partial_reduction(self) -> None:
        self.inner._partial_reduce_output = None

    def _batches(self, params: Iterable[Param]) -> dict[Any, list[Param]]:
        batches: dict[Any, list[Param]] = defaultdict(list)
        for param in params:
            attributes = self._step.controls.attributes(self, param.shard)
            batches[param.inner.orig_dtype, param.inner.reduce_dtype, attributes].append(param)
        return batches

    def reduce(self, *, withheld: bool = False) -> None:
        """Finish this unit's backward, with one reduce-scatter for each dtype."""
        batches = self._batches(filter(Param.has_grad, self.params))
        # `Gradients` has made the zeros. torch's would be for every batch, and of any dtype.
        zeros = {"reduce_scatter_unused_params": False} if self.zeros_for_unused else {}
        with setting(self.inner, **zeros):
            if not batches:
                self._torch.post_backward(self.inner)
            elif self.reduces and not withheld:
                self._reduce_each(batches)
            else:
                with setting(self.inner, reduce_grads=False):
                    self._run_post_backward()

    def _reduce_each(self, batches: dict[Any, list[Param]]) -> None:
        grads: dict[Param, Any] = {p: p.take_grad() for batch in batches.values() for p in batch}
        predivide = self._step.gradients.predivide
        for (orig_dtype, reduce_dtype, attributes), batch in batches.items():
            widest = max({grads[param].dtype for param in batch}, key=lambda dtype: dtype.itemsize)
            with setting(self.inner, **dict(attributes)):
                sums = getattr(self.inner, "force_sum_reduction_for_comms", False)
                for param in batch:
                    grad = grads.pop(param).to(widest)
                    param.put_grad(grad if sums else predivide(grad, reduce_dtype or widest))
                del grad  # torch frees it as soon as it is copied
                vars(self.inner).update(_orig_dtype=orig_dtype, _reduce_dtype=reduce_dtype)
                self._run_post_backward()

    def _run_post_backward(self) -> None:
        # torch 2.4 reads gradients only off parameters that it takes to be unsharded.
        with ExitStack() as stack:
            for param in self.params if self.is_sharded else ():
                unsharded = type(param.inner.sharded_state).UNSHARDED
                stack.enter_context(setting(param.inner, sharded_state=unsharded))
            self._torch.post_backward(self.inner)

    def _post_backward(self, *unused: Any) -> None:
        # In a double backward, gradients also come from the nodes that the first pass made.
        later = self._step.graph_reads_weights or self is self._step.root
        if not later:
            self._step.gradients.fill_missing(self)
        self.reduce(withheld=later)

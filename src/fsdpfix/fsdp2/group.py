"""The parameters of one FSDP2 unit: unsharding them, resharding them and caching them.

A few methods of torch's `FSDPParamGroup` are replaced, on our own instances alone. torch still runs
every reduction, and any all-gather that `AllGather` does not cover.
See Note [Cached parameters] for the state that this adds to torch's.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ..compat import tensors, watching
from ..compat.fsdp2 import setting
from ..distributed.order import Order
from ..distributed.ranks import Ranks
from ..engine import forward_writes
from ..quantization import shards
from . import batched, frozen
from .all_gather import AllGather, Channel
from .buffers import Buffer
from .holds import Holds
from .param import Param
from .phases import PassState, Phase

# What the user may change about a unit's all-gathers, in one version or another.
_ALL_GATHER_SETTINGS = (
    "unshard_in_backward",
    "allocate_memory_from_process_group",
    "_all_gather_comm",
    "_all_gather_output_fn",
)
_is_cached, _is_resident = attrgetter("cached"), attrgetter("resident")


def _number(params: Sequence[Param], at: int) -> int:
    return params[at].number


class ParamGroup:
    """Wraps torch's `FSDPParamGroup`, which is `inner`."""

    order: Order  # `Units` sets it, since the order check is made from all the groups

    def __init__(
        self, name: str, module: nn.Module, inner: Any, ranks: Ranks, state: PassState
    ) -> None:
        self.module, self.inner, self._ranks, self._state = module, inner, ranks, state
        self.params = [Param(each, at) for at, each in enumerate(inner.fsdp_params)]
        self.shard_group = inner.mesh_info.shard_process_group  # the experts have their own
        self.holds = Holds()
        self.after_all_gather: Callable[[ParamGroup], None] | None = None
        # A pass loops over the `active` parameters alone. `_frozen` handles the others in bulk.
        self._frozen: frozen.Frozen | None = None
        self.active = self.params
        self.only: Sequence[Param] | None = None  # all that a submodule call needs of this unit
        self._shown: Sequence[Param] = ()  # unsharded on their modules while the unit is sharded
        self._writes: list[tuple[list[Param], forward_writes.Writes]] = []
        self._gathering: Sequence[Param] = ()  # their all-gather is in flight
        self._in_flight: AllGather | None = None  # that all-gather, unless it is torch's
        self._default_settings = list(map(vars(inner).get, _ALL_GATHER_SETTINGS))
        self._is_plain = all(param.is_even and not param.extended for param in self.params)
        self._buffer: Buffer | None = None
        self._channel = Channel.of(self.shard_group, inner.device)
        self._label = f"FSDP::all_gather ({name})" if name else "FSDP::all_gather"
        self._states, self.training = type(inner._sharded_state), type(inner._training_state)
        self._post_forward_cached = False  # the larger shards of `reshard_after_forward=<int>` are
        self._torch = type(inner)
        vars(inner).update(
            fsdpfix=self,
            unshard=self._unshard,
            wait_for_unshard=self._wait_for_unshard,
            _to_sharded=self.reshard,
            _to_sharded_post_forward=self._to_sharded_post_forward,
            _init_mp_dtypes=self._init_mp_dtypes,
            _record_post_forward=lambda: None,  # `Prefetcher` keeps the order
        )

    def share(self, buffer: Buffer) -> None:
        """Take turns with other blocks at `buffer`."""
        self._buffer = buffer
        for param in self.params:
            param.shared_buffer = buffer

    @property
    def is_sharded(self) -> bool:
        """Whether the module holds its shards."""
        return self.inner.is_sharded

    @property
    def is_unsharded(self) -> bool:
        return self.inner._sharded_state is self._states.UNSHARDED

    @property
    def is_cached(self) -> bool:
        """Whether an unsharded parameter that is not resident is in memory."""
        return not self._gathering and any(param.allocated for param in self.not_resident())

    def not_resident(self) -> list[Param]:
        return list(filterfalse(_is_resident, self.active))

    def active_resident(self) -> Iterator[Param]:
        return filter(_is_resident, self.active)

    @property
    def has_inactive(self) -> bool:
        return self._frozen is not None

    def set_frozen_apart(self) -> None:
        """Take the resident parameters that nobody trains out of `active`.

        Call it once they are known to be unedited, and not while a backward pass is pending.
        """
        if new := set(frozen.eligible(self.active)):
            self.active = [param for param in self.active if param not in new]
            active = set(self.active)
            self._frozen = frozen.Frozen([param for param in self.params if param not in active])

    def check_frozen(self) -> None:
        """Notice an unfrozen or replaced shard, in a pass that goes on with cached values."""
        if self._frozen and self.is_sharded and not self._shown and not self._frozen.is_in_place:
            self.make_all_active()

    def make_all_active(self) -> None:
        self._frozen, self.active = None, self.params

    @property
    def is_sharded_post_forward(self) -> bool:
        """Whether the next all-gather needs only some of the ranks."""
        return self._post_forward_cached or self.inner.is_sharded_post_forward

    @property
    def reshards_after_forward(self) -> bool:
        return self.inner.post_forward_mesh_info is not None and not self.holds.user_after_forward

    @property
    def offloaded(self) -> bool:
        return self.inner.device.type != "cpu" and any(p.inner.offload_to_cpu for p in self.params)

    # Unsharding

    def unshard(self, async_op: bool = False) -> None:
        """Put the unsharded parameters on the module, all-gathering those that are not cached."""
        self._start_unshard(async_op)
        self._wait_for_unshard()

    def prefetch(self, *, for_backward: bool = False) -> None:
        """Start the all-gather that `unshard` will wait for."""
        inner, state = self.inner, self.inner._training_state
        inner._training_state = self.training.PRE_BACKWARD if for_backward else state
        try:  # the CPU has no streams
            self._start_unshard(
                inner.device.type == "cpu" or getattr(inner, "unshard_async_op", False)
            )
        finally:
            inner._training_state = state

    def cache(self, params: Sequence[Param]) -> None:
        """All-gather exactly `params`, cached already or not, and leave the unit sharded."""
        self.to_sharded()
        self._all_gather(params, False)
        self._copy_out()

    def join(self) -> None:
        """Take part in another rank's all-gather of this unit, and leave the unit as it was."""
        was_sharded, was_cached = self.is_sharded, self.is_cached
        self.cache(self.not_resident())
        if not was_sharded:
            self.unshard()
        elif not was_cached:  # or a pending backward may read it
            self.free()

    def _unshard(self, async_op: bool = False) -> None:
        if not self._state.in_pass and self.is_sharded:
            # The user has called `unshard()`. Cached values may be stale, as no pass checked them.
            self._post_forward_cached = False
            self.make_all_active()
            for param in self.params:
                param.cached = False
            self._start_unshard(async_op)
            self._wait_for_unshard()
            for param in self.params:
                param.cached, param.edited = False, lambda: True  # the user may edit a resident one
            self.keep_for_next_pass()
        self._start_unshard(async_op)

    @property
    def _needed(self) -> Sequence[Param]:
        return self.active if self.only is None else self.only

    def _start_unshard(self, async_op: bool = False) -> None:
        if self._gathering or self.is_unsharded:
            return
        if self._post_forward_cached:
            self._post_forward_cached = False
            self.inner._sharded_state = state = self._states.SHARDED_POST_FORWARD
            for param in self.params:
                param.inner.sharded_state = state
        if missing := list(filterfalse(_is_cached, self._needed)):
            self.order.before_all_gather(self)
            self._all_gather(missing, async_op)

    def _wait_for_unshard(self) -> None:
        if arrives := bool(self._gathering):
            self._copy_out()
        elif (
            self.is_unsharded or self._shown is self.only or not all(map(_is_cached, self._needed))
        ):
            return
        if self.only is None:
            self.inner._sharded_state = state = self._states.UNSHARDED
            batched.register_unsharded(self.active, state)
            if self._frozen:
                self._frozen.register(sharded=False)
        else:
            self.show(self.only)
        if self._state.phase is Phase.FORWARD:
            self._writes = [self._frozen.watch()] if self._frozen and self.only is None else []
            if self._needed:
                watched, leaves, memory = batched.watchable(self._needed)
                writes = forward_writes.Writes(leaves, memory, self._ranks.is_model_parallel)
                self._writes.append((watched, writes))
        if arrives and self.after_all_gather:
            self.after_all_gather(self)

    def _all_gather(self, params: Sequence[Param], async_op: bool) -> None:
        inner = self.inner
        settings = list(map(vars(inner).get, _ALL_GATHER_SETTINGS))
        is_default = settings == self._default_settings and not tensors.in_functorch()
        for param in params:
            param.permit_reads()
        if self._is_plain and is_default and inner.is_sharded and params:
            # torch frees the unsharded parameters itself when it makes larger shards of them.
            borrows = self._state.in_pass and not inner._use_post_forward_mesh
            buffer = self._buffer if borrows else None
            stream = None if async_op else self._all_gather_stream()
            with tensors.profiled(self._label):
                self._in_flight = AllGather(params, self._channel, buffer, stream, async_op)
            self._gathering = params
            return
        with self._narrowed_to(params), ExitStack() as stack:
            for param in params:
                if param.packing:
                    stack.enter_context(setting(param.inner, **param.as_bytes()))
            stack.enter_context(self._on_all_gather_streams())
            self._torch.unshard(self.inner, async_op)
        # None after `set_unshard_in_backward(False)`.
        self._gathering = () if self.inner._all_gather_result is None else params

    def _copy_out(self) -> None:
        params, self._gathering = self._gathering, ()
        ours, self._in_flight = self._in_flight, None
        if ours is not None:
            ours.finish()
        elif self.inner._all_gather_result is None:
            return  # when backward ends, torch drops a prefetch that nothing needed
        else:
            with self._narrowed_to(params):
                self._torch.wait_for_unshard(self.inner)
            for param in filter(attrgetter("extended"), params):
                param.refresh_unsplit_leaves()
            batched.register_shards(params, self._states.SHARDED)  # as `AllGather` leaves them
            self.inner._sharded_state = self._states.SHARDED
        for param in params:
            param.cached = True
            if param.resident:
                param.watch_shard()

    def drop_prefetch(self) -> None:
        """Give up an all-gather that nothing needed, as torch does when backward ends."""
        if self._in_flight is not None:
            self._in_flight.wait()
            self._in_flight, self._gathering = None, ()

    @contextmanager
    def _narrowed_to(self, params: Sequence[Param]) -> Iterator[None]:
        with (
            setting(self.inner, fsdp_params=[p.inner for p in params]),
            tensors.outside_inference_mode(),
        ):
            yield

    def _on_all_gather_streams(self) -> AbstractContextManager[Any]:
        """FSDP2 uses its own streams only for a unit that is about to run."""
        if self.inner._training_state is self.training.IDLE and self._all_gather_stream():
            return self.inner.use_training_state(self.training.FORWARD)
        return nullcontext()

    def _all_gather_stream(self) -> Any:
        """None on the CPU, and before the first pass."""
        stream = getattr(self.inner.comm_ctx, "all_gather_stream", None)
        if stream is None or self.inner.device.type == "cpu":
            return None
        if not self._state.in_pass:  # in a pass, torch's root hook has waited for the optimizer
            self._order_all_gathers()
        return stream

    def _order_all_gathers(self) -> None:
        """Make later all-gathers wait for what the current stream has written to the shards."""
        if self.inner.device.type != "cpu":
            current, comm = tensors.current_stream(self.inner.device), self.inner.comm_ctx
            comm.all_gather_copy_in_stream.wait_stream(current)
            comm.all_gather_stream.wait_stream(current)

    # Resharding

    def to_sharded(self) -> None:
        """Put the shards on the module, and leave the unsharded parameters cached."""
        if self._gathering:
            self._copy_out()
        if self.is_unsharded:
            for param in filterfalse(_is_cached, self._needed):
                param.cached = True
        self._post_forward_cached |= self.inner.is_sharded_post_forward
        self._register_shards()

    def reshard(self) -> None:
        """Put the shards on the module, and free what is not resident."""
        if (self._shown or not self.is_sharded) and not self._state.in_gathered:
            self._register_shards()
            self.free()

    def free(self, *, resident: bool = False) -> None:
        """Free the cached parameters: the resident ones too, if asked."""
        self._post_forward_cached = self.holds.next_pass = False
        if resident:
            self.make_all_active()
        for param in self.params if resident else self.not_resident():
            if (self.holds.double_backward or param.keeps_storage) and not resident:
                param.cached = False
            else:
                param.free()

    def keep_for_next_pass(self) -> None:
        """Let the next pass use what is cached now, unless a shard is edited before it."""
        if not self.holds.next_pass:
            self.holds.next_pass = True
            for param in self.not_resident():
                param.watch_shard()

    @property
    def edited(self) -> bool:
        """Whether a shard may have changed since `keep_for_next_pass`."""
        return any(watching.read([param.edited() for param in self.not_resident()]))

    def purge(self) -> None:
        if not self._state.in_gathered:
            self.to_sharded()
            self.free(resident=True)
            self._release_buffer()

    def _release_buffer(self) -> None:
        if self._buffer is not None:
            self._buffer.release()

    def invalidate(self) -> None:
        """All-gather the unit when it is next needed, as ranks that have not cached it will."""
        self.to_sharded()
        self._post_forward_cached = self.holds.next_pass = False
        for param in self.not_resident():
            param.cached = False

    def end_pass(self) -> None:
        self.to_sharded()
        self.inner._training_state, self.only = self.training.IDLE, None

    def _to_sharded_post_forward(self) -> None:
        # A rank that joins takes part in all-gathers on the whole process group.
        fully = self.order.is_joining or self.holds.double_backward
        if fully or any(param.resident or not param.has_larger_shards for param in self.params):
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
        batched.register_unsharded(params, self._states.SHARDED)

    def _register_shards(self) -> None:
        if self._writes:
            self._keep_writes()
        if self.inner._sharded_state is not self._states.SHARDED:
            self.inner._sharded_state = self._states.SHARDED
            batched.register_shards(self.active, self._states.SHARDED)
            if self._frozen:
                self._frozen.register(sharded=True)
        elif self._shown:
            batched.register_shards(self._shown, self._states.SHARDED)
        self._shown = ()

    @property
    def writes(self) -> list[forward_writes.Writes]:
        return [writes for _, writes in self._writes]

    def _keep_writes(self) -> None:
        """Carry over to the shards what the forward pass wrote to the unsharded parameters."""
        watches, self._writes = self._writes, []
        written: list[int] = []
        for params, writes in watches:  # ranks may divide the parameters among these differently
            maybe, surely = writes.finish(partial(_number, params))
            written += surely
            if maybe:
                with ExitStack() as stack:
                    for param in filter(_is_resident, map(params.__getitem__, maybe)):
                        stack.enter_context(param.edited_only_if_changed())
                    forward_writes.merge([params[at].local_slices() for at in maybe])
                self._order_all_gathers()
                self.make_all_active()
        for value in sorted(written):  # each rank keeps only its slice, so all must write alike
            self.order.note(value)

    # Between passes

    def reset_sharded_params(self, spared: Container[Param] = ()) -> None:
        """Catch up with what was done to the shards since the unit last ran.

        Of the cached parameters, only those that are `spared`, kept or resident stay so.
        """
        if self._frozen and not self._frozen.is_unchanged:
            self.make_all_active()
        changed = batched.changed(self.active)
        gone = {param for param in changed if not tensors.is_dtensor(param.registered)}
        was_cast = self._post_forward_cached = False
        for param in filterfalse(gone.__contains__, changed):
            was_cast |= param.reset_sharded_param()
        self.drop(gone)  # a deleted adapter, which torch would put back
        for param in () if self.holds.next_pass else self.not_resident():
            param.cached = param.cached and param in spared
        if was_cast:
            self._init_dtypes_and_order()

    def drop(self, gone: set[Param]) -> None:
        """Take out of the unit parameters that are no longer in the model."""
        if gone:
            for param in gone:
                param.inner._post_load_hook_handle.remove()
            self.params = [param for param in self.params if param not in gone]
            self.inner.fsdp_params = [param.inner for param in self.params]
            self.make_all_active()
            self._init_dtypes_and_order()

    def _init_dtypes_and_order(self) -> None:
        self._init_mp_dtypes()
        getattr(self.inner, "_init_reduce_scatter_param_order", list)()

    def apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `Module._apply`. Someone who moves a model off the GPU wants its memory back, so the
        buffer and the resident parameters are freed too."""
        if any(param.extended for param in self.params):
            fn = partial(shards.convert, fn)
        result = type(self.module)._apply(self.module, fn, *args, **kwargs)
        if self.is_sharded and not self._gathering:
            if batched.changed(self.params):
                self._release_buffer()
            self.reset_sharded_params()
        return result

    def _init_mp_dtypes(self) -> None:
        # torch wants one dtype in a unit, and fixes it at the first forward. `Reduction` sets it
        # for each batch of gradients instead.
        with suppress(AssertionError):
            self._torch._init_mp_dtypes(self.inner)
        for param in self.params:
            if param.packing or not param.shard.is_floating_point():
                param.inner.param_dtype = None

    # Backward

    @property
    def reshards_after_backward(self) -> bool:
        return self.inner.reshard_after_backward

    def take_partial_grad(self) -> Tensor | None:
        """Remove and return the gradient that is reduce-scattered, and not yet all-reduced."""
        grad, self.inner._partial_reduce_output = self.inner._partial_reduce_output, None
        return grad

    def put_partial_grad(self, grad: Tensor | None) -> None:
        self.inner._partial_reduce_output = grad

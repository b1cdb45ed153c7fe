"""One FSDP2 unit, taught to keep its gathered copies.

torch still runs every collective and owns every buffer. A few methods of its `FSDPParamGroup` are
replaced, on our own instances alone, and each replacement calls the original.

Note: parked copies
-------------------
FSDP2 has two states: the module shows its shards and the copy is freed, or it shows the copy.
The second is a trap between steps, since edits and `zero_grad()` reach the copy and vanish. So
there is a third: the module shows its shards, and the copy stays in memory (`Slot.held`). To torch
that is a sharded unit, so the worst it can do is gather again. A pending backward, `resident=`
and `gathered` all rest on this.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tensors
from .param import Slot


@contextmanager
def setting(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


class Copies:
    """The parameters that one `fully_shard` call took."""

    def __init__(self, module: nn.Module, inner: Any) -> None:
        self.module = module
        self.inner = inner
        self.slots = [Slot(param) for param in inner.fsdp_params]
        self.in_gathered = False  # the copy stays on show, whoever asks to reshard
        self.reshards_partly = True  # as `reshard_after_forward=<int>` asks
        self.prefetchable = True  # a later unit's backward may gather this one ahead
        self.before_gather: Callable[[], None] = lambda: None
        self.after_gather: Callable[[], None] = lambda: None
        self.asynchronous = False  # a gather that FSDP2 starts is waited for only when needed
        self.in_use: Callable[[], bool] = lambda: False  # a pass is under way
        self._incoming: Sequence[Slot] = ()
        self._half_gathered = False  # parked while `reshard_after_forward=<int>` held a part
        self._torch = type(inner)
        vars(inner).update(
            fsdpfix=self,
            unshard=self._unshard,
            wait_for_unshard=self._finish_gather,
            _to_sharded=self.reshard,
            _to_sharded_post_forward=self._reshard_partly,
            _init_mp_dtypes=self._init_dtypes,
            _record_post_forward=self._record_forward,
        )
        vars(module)["_apply"] = self._apply

    @property
    def on_show(self) -> bool:
        return not self.inner.is_sharded

    @property
    def offloaded(self) -> bool:
        return self.inner.device.type != "cpu" and any(s.inner.offload_to_cpu for s in self.slots)

    @property
    def parked(self) -> bool:
        """Whether a copy that is not kept is in memory."""
        return any(slot.allocated for slot in self.slots if not slot.kept)

    @property
    def half_gathered(self) -> bool:
        """Whether the next gather needs only some of the ranks."""
        return self._half_gathered or self.inner.is_sharded_post_forward

    def show(self) -> None:
        """Put the gathered copy on the module, gathering what is not held."""
        self._start_gather()
        self._finish_gather()

    def send_for(self) -> None:
        """Start what `show` will wait for."""
        self._start_gather(async_op=self.inner.device.type == "cpu")  # a device has streams

    def fetch(self, slots: Sequence[Slot]) -> None:
        """Gather exactly `slots`, held or not, and park the unit."""
        self.park()
        self._launch(slots, False)
        self._receive()
        for slot in slots:
            slot.held = True
        self._hide()

    def fetch_with_flag(self, slots: Sequence[Slot], flag: bool) -> Tensor:
        """Like `fetch`, and tell for free whether any rank raised `flag`.

        Such a rank sends NaN in place of its first shard. The caller must gather again.
        """
        carrier = next(slot for slot in slots if slot.can_carry_flag).inner
        data = carrier._sharded_param_data
        with setting(carrier, _sharded_param_data=data * torch.nan if flag else data):
            self.fetch(slots)
        return carrier.all_gather_outputs[0].isnan().any()

    def join(self) -> None:
        on_show = self.on_show
        parked = self.parked  # a pending backward may read it
        self.fetch([slot for slot in self.slots if not slot.kept])
        if on_show:
            self.show()
        elif not parked:
            self.release()

    def distrust(self) -> None:
        """Park the unit, and gather it when it is next needed, as ranks that lack it will."""
        self.park()
        self._half_gathered = False
        for slot in self.slots:
            slot.held &= slot.kept

    def park(self) -> None:
        """Show the shards, and leave the copy in memory."""
        if self._incoming:
            self._receive()
        if self.inner.is_unsharded:
            for slot in self.slots:
                slot.held = True
        self._half_gathered |= self.inner.is_sharded_post_forward
        self._hide()

    def unpin(self) -> None:
        self.in_gathered = False
        self.park()

    def reshard(self) -> None:
        """Show the shards, and free whatever is not kept."""
        if self.in_gathered or not self.on_show:
            return
        self._hide()
        self.release()

    def release(self) -> None:
        """Free the parked copies that are not kept."""
        self._half_gathered = False
        for slot in self.slots:
            if not slot.kept:
                slot.free()

    def drop(self) -> None:
        """Free every copy, kept or not."""
        if not self.in_gathered:
            self.park()
            self._half_gathered = False
            for slot in self.slots:
                slot.free()

    def follow(self) -> None:
        """Catch up with what was done to the parked unit since it last ran."""
        gone = [slot for slot in self.slots if not tensors.is_dtensor(slot.shown)]
        if gone:  # a deleted adapter, which torch would put back
            for slot in gone:
                slot.inner._post_load_hook_handle.remove()
            self.slots = [slot for slot in self.slots if slot not in gone]
            self.inner.fsdp_params = [slot.inner for slot in self.slots]
        cast = self._half_gathered = False
        for slot in self.slots:
            cast |= slot.follow()
            slot.held &= slot.kept
        if gone or cast:
            self._init_dtypes()
            getattr(self.inner, "_init_reduce_scatter_param_order", list)()

    def _reshard_partly(self) -> None:
        if not self.reshards_partly or any(slot.kept for slot in self.slots):
            self.reshard()
        else:
            self._torch._to_sharded_post_forward(self.inner)

    def _unshard(self, async_op: bool = False) -> None:
        if not self.in_use() and not self.on_show:
            # The user's own `unshard()`. Nobody has checked the held copies, and the user may
            # edit the new ones.
            self._half_gathered = False
            for slot in self.slots:
                slot.held = False
            self._start_gather(async_op)
            self._finish_gather()
            for slot in self.slots:
                slot.held, slot.edited = False, lambda: True
        self._start_gather(async_op or self.asynchronous)

    def _start_gather(self, async_op: bool = False) -> None:
        if self._incoming or self.inner.is_unsharded:
            return
        if self._half_gathered:
            self._half_gathered = False
            self.inner._sharded_state = type(self.inner._sharded_state).SHARDED_POST_FORWARD
            for slot in self.slots:
                slot.resume_half_gathered()
        if missing := [slot for slot in self.slots if not slot.held]:
            self.before_gather()
            self._launch(missing, async_op)

    def _finish_gather(self) -> None:
        arrived = set(self._incoming)
        if arrived:
            self._receive()
        elif self.inner.is_unsharded or not all(slot.held for slot in self.slots):
            return
        for slot in self.slots:
            if slot not in arrived:
                slot.inner.to_unsharded()
        self.inner._sharded_state = type(self.inner._sharded_state).UNSHARDED
        if arrived:
            self.after_gather()

    @contextmanager
    def _narrowed_to(self, slots: Sequence[Slot]) -> Iterator[None]:
        params = [slot.inner for slot in slots]
        with setting(self.inner, fsdp_params=params), tensors.lasting_tensors():
            yield

    def _launch(self, slots: Sequence[Slot], async_op: bool) -> None:
        with self._narrowed_to(slots), ExitStack() as stack:
            for slot in slots:
                if slot.packed:
                    stack.enter_context(setting(slot.inner, **slot.as_bytes()))
            stack.enter_context(self._off_the_compute_stream())
            self._torch.unshard(self.inner, async_op)
        self._incoming = slots

    def _off_the_compute_stream(self) -> AbstractContextManager[Any]:
        """FSDP2 uses its own streams only for a unit that is about to run."""
        inner, state = self.inner, self.inner._training_state
        stream = getattr(inner.comm_ctx, "all_gather_copy_in_stream", None)  # from the first pass
        if stream is None or inner.device.type == "cpu" or state.name != "IDLE":
            return nullcontext()
        if not self.in_use():  # a pass begins with this wait for the optimizer
            stream.wait_stream(getattr(torch, inner.device.type).current_stream())
        return inner.use_training_state(type(state).FORWARD)

    def _receive(self) -> None:
        slots, self._incoming = self._incoming, ()
        if self.inner._all_gather_result is None:
            return  # when backward ends, torch drops a prefetch that nothing needed
        with self._narrowed_to(slots):
            self._torch.wait_for_unshard(self.inner)
            for slot in slots:
                if slot.kept:
                    slot.held = True
                    slot.watch_shard()

    def _hide(self) -> None:
        if self.on_show:
            for slot in self.slots:
                slot.show_shard()
            self.inner._sharded_state = type(self.inner._sharded_state).SHARDED

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # Someone who moves a model off the GPU wants the kept copies gone too.
        result = type(self.module)._apply(self.module, *args, **kwargs)
        if not self.on_show and not self._incoming:
            self.follow()
        return result

    def _record_forward(self) -> None:
        if self.prefetchable:
            self._torch._record_post_forward(self.inner)

    def _init_dtypes(self) -> None:
        # torch wants one dtype in a unit, and fixes it at the first forward. `reduce` sets it
        # for each batch of gradients instead.
        with suppress(AssertionError):
            self._torch._init_mp_dtypes(self.inner)
        for slot in self.slots:
            if slot.packed or not slot.shard.is_floating_point():
                slot.inner.param_dtype = None

    def reset(self) -> None:
        """Return to idle after a pass, finished or not."""
        self.park()
        self.inner._training_state = type(self.inner._training_state).IDLE

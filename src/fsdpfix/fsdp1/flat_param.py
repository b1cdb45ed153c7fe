"""FSDP1's flat parameters under `apply_fsdp1`: unsharding them, and reducing their gradients.

Note [FSDP1 stays idle]
-----------------------
FSDP1's own hooks give the modules views of a flat parameter, so autograd sees a single tensor. Then
nobody can tell which adapters a step used, a reentrant checkpoint reduces and frees the root after
every block, and PEFT's `disable_adapter()` cannot set `requires_grad` on a view. So `apply_fsdp1`
never runs those hooks, and these things hold instead:

1. As far as FSDP1 knows, it is idle and sharded at all times. So its state dicts,
   `summon_full_params` and optimizer-state functions work unchanged. A flat parameter that FSDP1
   has unsharded for one of those is "summoned", and we neither all-gather nor unshard it.
2. We all-gather each flat parameter into a buffer of our own. Each original parameter has a "leaf",
   an `nn.Parameter` that views its slot in that buffer. The modules hold the leaves during a pass,
   and the shards otherwise. Optimizers hold the shards.
3. Autograd saves views of the buffer for backward. So freeing resizes its storage to zero, and the
   next all-gather resizes it back. The buffer is replaced only if its dtype changes.
4. A gradient moves from `leaf.grad` into a full-size flat gradient (`collect`), is averaged into
   one of a shard's size (`reduce`), and only then is added to `.grad` (`accumulate_grads`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import fsdp1, tensors
from ..engine import copies, forward_writes, zero_grad
from ..errors import FsdpFixError

Place = tuple[nn.Module, str]  # a module, and the name of one of its attributes


@dataclass(eq=False)
class OrigParam:
    """One of the model's parameters, as a member of a flat parameter."""

    name: str
    places: list[Place]  # several if it is shared
    full_span: slice  # where it lies in the unsharded flat parameter
    shard_span: slice  # where it lies in this rank's shard, which may hold none of it
    source: Any  # what the optimizer holds: the original parameter, or else the flat one
    leaf: Any  # what the modules hold during a pass
    used: bool = False  # whether this rank computed a gradient that is not yet in `.grad`
    watch: zero_grad.Watch | None = None  # notices `zero_grad()` while gradients are unreduced

    @property
    def twins(self) -> tuple[Tensor, Tensor]:
        return self.source, self.leaf


class FlatParam:
    """The flat parameter of one wrapper. `casts` is False if mixed precision must skip it."""

    def __init__(self, wrapper: Any, casts: bool) -> None:
        (self._handle,) = fsdp1.handles(wrapper)
        self.param = flat = self._handle.flat_param
        self.use_orig_params = bool(self._handle._use_orig_params)
        self._wrapper, self._casts, self._group = wrapper, casts, wrapper.process_group
        self._shard_count = wrapper.world_size if self._handle.uses_sharded_strategy else 1
        self._shard_index = wrapper.rank if self._shard_count > 1 else 0
        self._dtype = flat.dtype
        self._buffer: Any = None
        self._slots: list[Tensor] = []  # each leaf's view of the buffer
        self._gathering: Any = None  # the work of the all-gather in flight
        self._reducing: tuple[Any, Tensor, Tensor] | None = None  # work, output and input
        self._swapped: list[tuple[dict[str, Any], str, Any]] = []  # what the leaves displaced
        self._writes: forward_writes.Writes | None = None
        self._unreduced: Tensor | None = None  # this rank's full-size flat gradient
        self._reduced: Tensor | None = None  # the averaged shard, not yet in `.grad`
        self.origs = self._lay_out(self._shard_index * flat.numel())
        for orig in self.origs if self.use_orig_params else ():
            copies.link(orig)
        owners = dict.fromkeys(module for orig in self.origs for module, _ in orig.places)
        self._rnns: list[Any] = [module for module in owners if isinstance(module, nn.RNNBase)]
        flat._fqns = tuple(orig.name for orig in self.origs)  # without inner wrappers' names
        # State dicts ask the handle for these names. torch 2.0 spells them `parameter_`.
        handle = self._handle
        handle.param_module_names = handle.parameter_module_names = self._all_names
        handle.shared_param_module_names = handle.shared_parameter_module_names = self._shared_names

    def _lay_out(self, shard_start: int) -> list[OrigParam]:
        """Describe each member. This rank's shard begins at element `shard_start`."""
        flat = self.param
        origs = {}
        for index, span in enumerate(fsdp1.spans(flat)):
            name, module, _ = flat._param_infos[index]
            ends = (min(max(at - shard_start, 0), flat.numel()) for at in (span.start, span.stop))
            source = flat._params[index] if self.use_orig_params else flat
            leaf = nn.Parameter(flat.new_empty(0))
            fqn = fsdp1.clean(flat._fqns[index])
            origs[module, name] = OrigParam(fqn, [(module, name)], span, slice(*ends), source, leaf)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            if (module, name) not in (places := origs[first_module, first_name].places):
                places.append((module, name))
        return list(origs.values())

    def _all_names(self) -> list[tuple[str, str]]:
        """(parameter name, module path) for each entry of a state dict. FSDP1 records the paths
        when it wraps, but adding and deleting adapters moves and removes modules."""
        return self._names([*self.param._param_infos, *self.param._shared_param_infos])

    def _shared_names(self) -> list[tuple[str, str]]:
        return self._names(self.param._shared_param_infos)

    def _names(self, infos: Sequence[Any]) -> list[tuple[str, str]]:
        paths: dict[nn.Module, list[str]] = {}
        for path, module in self._wrapper.named_modules(remove_duplicate=False):
            paths.setdefault(module, []).append(fsdp1.clean(f"{path}.").rstrip("."))
        names = [
            (name, path)
            for name, module, *_ in infos
            if hasattr(module, name)
            for path in paths.get(module, ())
        ]
        return list(dict.fromkeys(names))

    @property
    def summoned(self) -> bool:
        return fsdp1.is_summoned(self._handle)

    @property
    def trainable(self) -> bool:
        return any(orig.source.requires_grad for orig in self.origs)

    @property
    def grad_pending(self) -> bool:
        return self._unreduced is not None

    def reset_storage(self) -> None:
        """Bring FSDP1's record of the local shard up to date after a `.to()`."""
        flat = self.param
        if flat.dtype != self._dtype:
            self._dtype = flat.dtype
            del flat._local_shard
            self._handle.init_flat_param_attributes()
            self.use_pinned_shard()
        elif flat.data_ptr() != flat._local_shard.data_ptr():
            flat._local_shard = flat.data

    def use_pinned_shard(self) -> None:
        """Under CPU offload, FSDP1's lazy init makes a pinned copy of the shard. Point the
        parameters at that copy, so that there is only one."""
        self.param.data = self.param._local_shard
        if self.use_orig_params:
            self._handle._use_sharded_views()

    def reset_sharded_params(self) -> None:
        """Copy into the flat shard whatever the user has assigned to a member or to its `.data`."""
        self.reset_storage()
        if not self.use_orig_params:
            return
        shard = self.param.data
        base, width = shard.data_ptr(), shard.element_size()
        for index, orig in enumerate(self.origs):
            module, name = orig.places[0]
            current, span = module._parameters.get(name), orig.shard_span
            if current is None or current is orig.leaf:
                continue
            if current is orig.source and current.data_ptr() == base + span.start * width:
                continue
            if (current.numel(), current.dtype) != (numel := span.stop - span.start, shard.dtype):
                raise FsdpFixError(
                    f"{orig.name} was replaced or cast after wrapping: it has {current.numel()} "
                    f"elements of {current.dtype} where this rank's shard has {numel} of "
                    f"{shard.dtype}. Cast the wrapper, not the model inside it, and edit full "
                    "weights inside `with fsdpfix.gathered(model):`."
                )
            if numel:
                current.data = shard[span].copy_(current.data.reshape(-1)).view(current.shape)
            if current is not orig.source:
                vars(current).update(fsdp1.FLATTENED)
                self.param._params[index] = orig.source = current
                copies.link(orig)

    def forget_deleted(self) -> None:
        """Keep FSDP1 from putting a deleted parameter back on its module at the next summon, by
        recording a dummy module as its owner."""
        infos = list(self.param._param_infos)
        for index, orig in enumerate(self.origs):
            if len(orig.places) == 1 and not hasattr(*orig.places[0]):
                infos[index] = infos[index]._replace(module=nn.Module())
        self.param._param_infos = tuple(infos)

    def all_gather(self) -> None:
        """Start the all-gather. `unshard` waits for it."""
        self.wait()
        with tensors.outside_inference_mode():
            self.reset_sharded_params()
            dtype = self._wrapper.mixed_precision.param_dtype if self._casts else None
            shard = self.param.data.to(self._wrapper.compute_device, dtype, non_blocking=True)
            if self._buffer is None or self._buffer.dtype != shard.dtype:
                self._buffer = shard.new_empty(shard.numel() * self._shard_count)
                for orig, shape in zip(self.origs, self.param._shapes, strict=True):
                    orig.leaf.data = self._buffer[orig.full_span].view(shape)
                self._slots = [orig.leaf.data for orig in self.origs]
            if not (storage := self._buffer.untyped_storage()).size():  # see point 3 of the note
                storage.resize_(self._shard_count * shard.numel() * shard.element_size())
            if self._shard_count == 1:
                self._buffer.copy_(shard)
            elif shard.device.type == "cpu":
                # Old gloo has no bfloat16, and no all-gather into a single tensor.
                out = list(self._buffer.view(torch.uint8).chunk(self._shard_count))
                self._gathering = dist.all_gather(out, shard.view(torch.uint8), self._group, True)
            else:
                self._gathering = tensors.all_gather(self._buffer, shard, self._group, True)

    def wait(self) -> None:
        if self._gathering is not None:
            work, self._gathering = self._gathering, None
            work.wait()

    def free(self) -> None:
        self.wait()
        if self._buffer is not None:
            self._buffer.untyped_storage().resize_(0)

    def unshard(self, *, watch: bool) -> None:
        """Put the leaves on the modules. With `watch`, whatever is written to them before
        `to_sharded` is copied to the shard."""
        self.wait()
        for orig in self.origs:
            if orig.leaf.requires_grad != orig.source.requires_grad:
                orig.leaf.requires_grad = orig.source.requires_grad
            for module, name in orig.places:
                table = module._parameters if self.use_orig_params else vars(module)
                if name in table:
                    self._swapped.append((table, name, table[name]))
                    table[name] = orig.leaf
        self._refresh_rnns()
        if watch and not tensors.is_packed(self.origs[0].source):
            self._writes = forward_writes.Writes([orig.leaf for orig in self.origs], self._slots)

    def _refresh_rnns(self) -> None:
        """An RNN keeps a list of its weights, which only `setattr` updates."""
        for rnn in self._rnns:
            rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]

    def to_sharded(self) -> list[int]:
        """Put the shards back on the modules. Return numbers for the order check, which describe
        what the forward pass is known to have written to the weights."""
        maybe_written, description = self._writes.finish() if self._writes else ([], [])
        self._writes = None
        if maybe_written:
            local = self._buffer.view(self._shard_count, -1)[self._shard_index]
            forward_writes.merge([(self.param, local)])
        for orig in self.origs if self._swapped and not self.use_orig_params else ():
            for module, name in orig.places:
                module._parameters.pop(name, None)  # bitsandbytes registers the leaf there
        for table, name, value in self._swapped:
            table[name] = value
        if self._swapped:
            self._swapped.clear()
            self._refresh_rnns()
        return description

    def collect(self) -> None:
        """Move the leaves' gradients into the flat gradient."""
        for orig in self.origs:
            if (grad := orig.leaf.grad) is not None:
                self._flat_grad()[orig.full_span].add_(grad.detach().reshape(-1))
                orig.leaf.grad, orig.used = None, True

    def _flat_grad(self) -> Tensor:
        if self._unreduced is None:
            policy = self._wrapper.mixed_precision
            dtype = policy.reduce_dtype or (self._casts and policy.param_dtype) or self.param.dtype
            size = self.param.numel() * self._shard_count
            self._unreduced = torch.zeros(size, dtype=dtype, device=self._wrapper.compute_device)
        return self._unreduced

    def reduce(self, world_size: int) -> None:
        """Start averaging the flat gradient, which is zeros if this rank has none."""
        full, self._unreduced = self._flat_grad().div_(world_size), None
        if self._shard_count == 1:
            self._reducing = None, full, full
            return
        shard = full.new_empty(self.param.numel())
        work = tensors.reduce_scatter(shard, full, dist.ReduceOp.SUM, self._group, True)
        self._reducing = work, shard, full

    def finish_reduce(self, groups: Sequence[Any]) -> None:
        """Wait for `reduce`, and sum over the replicas. `groups` together span all ranks, and
        include the group that this flat parameter is sharded over."""
        if self._reducing is None:
            return
        (work, shard, _), self._reducing = self._reducing, None
        if work is not None:
            work.wait()
        for group in groups:
            if group.size() > 1 and (self._shard_count == 1 or group is not self._group):
                dist.all_reduce(shard, group=group)
        shard = shard.to(self.param.device, self.param.dtype)
        self._reduced = shard if self._reduced is None else self._reduced.add_(shard)

    def accumulate_grads(self, used: Sequence[int]) -> None:
        """Add the reduced gradient to `.grad` of only those members that some rank used."""
        reduced, self._reduced = self._reduced, None
        for orig in self.origs:
            if orig.source.grad is not None and not orig.source.numel():
                orig.source.grad = None  # a watch gave this empty shard a gradient
            orig.used, orig.watch = False, None
        if reduced is None or not any(used):
            return
        if not self.use_orig_params:
            _accumulate(self.param, reduced)
            return
        all_used = all(used)
        for orig, wanted in zip(self.origs, used, strict=True):
            if wanted and orig.source.numel():
                grad = reduced[orig.shard_span].view(orig.source.shape)
                _accumulate(orig.source, grad if all_used else grad.clone())
        # `summon_full_params(with_grads=True)` rebuilds the flat gradient, and its mask of missing
        # gradients, from the original parameters.
        self.param.grad = None
        mask = "_is_grad_none" if hasattr(self.param, "_is_grad_none") else "_is_grad_none_mask"
        setattr(self.param, mask, [False] * len(self.origs))

    def watch_zero_grad(self) -> None:
        """Start to look out for `zero_grad()`, which cannot reach the gradients kept here."""
        watched = []
        for orig in self.origs:
            if orig.used or (self._reduced is not None and orig.source.requires_grad):
                orig.watch = orig.watch or zero_grad.Watch()
                watched.append((orig.watch, orig.source))
        zero_grad.Watch.start(watched)

    def obey_zero_grad(self, *, before_step: bool = False) -> None:
        """Drop the gradient kept here for each member whose `.grad` the user has cleared."""
        for orig in () if self._unreduced is None and self._reduced is None else self.origs:
            if orig.watch and orig.watch.was_cleared(orig.source, before_step):
                if self._unreduced is not None:
                    self._unreduced[orig.full_span].zero_()
                if self._reduced is not None:
                    self._reduced[orig.shard_span].zero_()
                orig.used, orig.watch = False, None

    def discard(self) -> None:
        """Drop what a failed reduction left."""
        if self._reducing is not None and self._reducing[0] is not None:
            self._reducing[0].wait()
        self._reducing = self._unreduced = self._reduced = None
        for orig in self.origs:
            orig.leaf.grad, orig.used, orig.watch = None, False, None


@dataclass(eq=False)
class FlatGroup:
    """A unit of the plan: flat parameters that are unsharded and freed together.

    It has one FSDP1 wrapper for each kind of weight, each directly inside the one before.
    """

    kind: str  # as in the plan
    wrappers: list[Any]
    flats: list[FlatParam]
    stays_cached: bool  # from its forward pass to its backward pass
    may_train: bool  # whether some rank's graph may start here, even if no input requires grad
    cached: bool = False  # its buffers hold the current weights, or are being all-gathered
    is_unsharded: bool = False  # its modules hold the leaves
    subtree: set["FlatGroup"] = field(default_factory=set)  # itself and the units inside it

    @property
    def wrapper(self) -> Any:
        """The outermost wrapper, which takes the module's place in the model."""
        return self.wrappers[0]

    @property
    def syncs(self) -> bool:
        """False inside `no_sync()`."""
        return bool(self.wrapper._sync_gradients)

    def all_gather(self) -> None:
        for flat in self.flats:
            if not flat.summoned:
                flat.all_gather()
        self.cached = True

    def join(self) -> None:
        """Take part in another rank's all-gather of this unit, and leave it as it was."""
        cached = self.cached
        self.all_gather()
        for flat in self.flats:
            flat.wait() if cached else flat.free()
        self.cached = cached

    def unshard(self, *, watch: bool) -> None:
        for flat in self.flats:
            if not flat.summoned:
                flat.unshard(watch=watch)
        self.is_unsharded = True

    def to_sharded(self) -> list[int]:
        description = [value for flat in self.flats for value in flat.to_sharded()]
        self.is_unsharded = False
        return description

    def free(self) -> None:
        for flat in self.flats:
            flat.free()
        self.cached = False


def _accumulate(param: Tensor, grad: Tensor) -> None:
    if param.grad is None:
        param.grad = grad
    else:
        param.grad.add_(grad)

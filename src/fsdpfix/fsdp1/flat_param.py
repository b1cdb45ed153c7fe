"""One flat parameter of FSDP1: unsharding it for a pass, and reducing its gradient.

Why not FSDP1's own hooks. They give the modules views of the flat parameter, so autograd sees one
tensor: nobody can tell which adapters a step used, a reentrant checkpoint reduces and frees the
root after every block, and `disable_adapter()` cannot set `requires_grad` on a view. Here the
modules get one leaf for each weight instead. FSDP1 itself stays idle and sharded, so its state
dicts, `summon_full_params` and optimizer-state functions work at any time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import fsdp1, tensors
from ..engine import copies, forward_writes, zero_grad
from ..errors import FsdpFixError


@dataclass(eq=False)
class OrigParam:
    """One of the original parameters."""

    name: str
    places: list[tuple[nn.Module, str]]
    whole: slice  # of the unsharded flat parameter
    mine: slice  # of this rank's shard; it may be empty
    source: Any  # what the optimizer sees: the original parameter, or else the flat one
    leaf: Any  # what the modules see during a pass
    used: bool = False  # whether this rank computed a gradient that is not yet in `.grad`
    watch: zero_grad.Watch | None = None  # while it accumulates without sync

    @property
    def twins(self) -> tuple[Tensor, Tensor]:
        return self.source, self.leaf


class FlatParam:
    """`casts` is False for weights that mixed precision must leave as they are."""

    def __init__(self, unit: Any, casts: bool) -> None:
        (self._handle,) = fsdp1.handles(unit)
        self.param = flat = self._handle.flat_param
        self.has_originals = bool(self._handle._use_orig_params)
        self._unit, self._casts, self._group = unit, casts, unit.process_group
        self._shards = unit.world_size if self._handle.uses_sharded_strategy else 1
        self._dtype = flat.dtype
        self._buffer: Any = None
        self._homes: list[Tensor] = []  # the leaves' places in the buffer
        self._gathering: Any = None
        self._reducing: tuple[Any, Tensor, Tensor] | None = None
        self._swapped: list[tuple[dict[str, Any], str, Any]] = []
        self._writes: forward_writes.Writes | None = None
        self._unreduced: Tensor | None = None
        self._reduced: Tensor | None = None
        self.origs = self._lay_out(unit.rank * flat.numel() if self._shards > 1 else 0)
        for orig in self.origs if self.has_originals else ():
            copies.link(orig)
        owners = dict.fromkeys(module for orig in self.origs for module, _ in orig.places)
        self._rnns: list[Any] = [module for module in owners if isinstance(module, nn.RNNBase)]
        flat._fqns = tuple(orig.name for orig in self.origs)
        handle = self._handle  # torch 2.0 has the longer names
        handle.param_module_names = handle.parameter_module_names = self._all_names
        handle.shared_param_module_names = handle.shared_parameter_module_names = self._shared_names

    def _lay_out(self, first: int) -> list[OrigParam]:
        flat = self.param
        origs = {}
        for index, whole in enumerate(fsdp1.spans(flat)):
            name, module, _ = flat._param_infos[index]
            ends = (min(max(at - first, 0), flat.numel()) for at in (whole.start, whole.stop))
            source = flat._params[index] if self.has_originals else flat
            leaf = nn.Parameter(flat.new_empty(0))
            fqn = fsdp1.clean(flat._fqns[index])
            origs[module, name] = OrigParam(
                fqn, [(module, name)], whole, slice(*ends), source, leaf
            )
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            if (module, name) not in (places := origs[first_module, first_name].places):
                places.append((module, name))
        return list(origs.values())

    def _all_names(self) -> list[tuple[str, str]]:
        """What state dicts must hold. Adding and deleting adapters moves and removes modules."""
        return self._names([*self.param._param_infos, *self.param._shared_param_infos])

    def _shared_names(self) -> list[tuple[str, str]]:
        return self._names(self.param._shared_param_infos)

    def _names(self, infos: Sequence[Any]) -> list[tuple[str, str]]:
        paths: dict[nn.Module, list[str]] = {}
        for path, module in self._unit.named_modules(remove_duplicate=False):
            paths.setdefault(module, []).append(fsdp1.clean(f"{path}.").rstrip("."))
        names = [
            (name, path)
            for name, module, *_ in infos
            if hasattr(module, name)
            for path in paths.get(module, ())
        ]
        return list(dict.fromkeys(names))

    def on_gradient(self, callback: Callable[[OrigParam, Tensor], None]) -> None:
        for orig in self.origs:
            orig.leaf.register_hook(partial(callback, orig))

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
        """Bring FSDP1's own records up to date, after lazy init or a `.to()`."""
        flat = self.param
        if flat.dtype != self._dtype:
            self._dtype = flat.dtype
            del flat._local_shard
            self._handle.init_flat_param_attributes()
            self.use_pinned_shard()
        elif flat.data_ptr() != flat._local_shard.data_ptr():
            flat._local_shard = flat.data

    def use_pinned_shard(self) -> None:
        """Under CPU offload, lazy init makes a second, pinned shard. There must be only one."""
        self.param.data = self.param._local_shard
        if self.has_originals:
            self._handle._use_sharded_views()

    def reset_sharded_params(self) -> None:
        """Take in what was assigned to the originals since the last all-gather."""
        self.reset_storage()
        if not self.has_originals:
            return
        shard = self.param.data
        base, width = shard.data_ptr(), shard.element_size()
        for index, orig in enumerate(self.origs):
            module, name = orig.places[0]
            now, mine = module._parameters.get(name), orig.mine
            if now is None or now is orig.leaf:
                continue
            if now is orig.source and now.data_ptr() == base + mine.start * width:
                continue
            if (now.numel(), now.dtype) != (mine.stop - mine.start, shard.dtype):
                raise FsdpFixError(
                    f"{orig.name} was replaced or cast after wrapping: it has {now.numel()} "
                    f"elements of {now.dtype} where this rank's shard has {mine.stop - mine.start} "
                    f"of {shard.dtype}. Cast the wrapper, not the model inside it, and edit whole "
                    "weights inside `with fsdpfix.gathered(model):`."
                )
            if now.numel():
                now.data = shard[mine].copy_(now.data.reshape(-1)).view(now.shape)
            if now is not orig.source:
                vars(now).update(fsdp1.FLATTENED)
                self.param._params[index] = orig.source = now
                copies.link(orig)

    def forget_deleted(self) -> None:
        """FSDP1 would put a deleted parameter back at the next summon. Give it another home."""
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
            policy = self._unit.mixed_precision.param_dtype if self._casts else None
            shard = self.param.data.to(self._unit.compute_device, policy, non_blocking=True)
            if self._buffer is None or self._buffer.dtype != shard.dtype:
                self._buffer = shard.new_empty(shard.numel() * self._shards)
                for orig, shape in zip(self.origs, self.param._shapes, strict=True):
                    orig.leaf.data = self._buffer[orig.whole].view(shape)
                self._homes = [orig.leaf.data for orig in self.origs]
            # Autograd has saved views of this storage, so it is resized and never replaced.
            storage, size = self._buffer.untyped_storage(), self._shards * shard.numel()
            if not storage.size():
                storage.resize_(size * shard.element_size())
            if self._shards == 1:
                self._buffer.copy_(shard)
            elif shard.device.type == "cpu":  # old gloo knows neither bf16 nor one output tensor
                parts = list(self._buffer.view(torch.uint8).chunk(self._shards))
                self._gathering = dist.all_gather(parts, shard.view(torch.uint8), self._group, True)
            else:
                call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                self._gathering = call(self._buffer, shard, self._group, True)

    def wait(self) -> None:
        if self._gathering is not None:
            work, self._gathering = self._gathering, None
            work.wait()

    def free(self) -> None:
        self.wait()
        if self._buffer is not None:
            self._buffer.untyped_storage().resize_(0)

    def unshard(self, *, watch: bool) -> None:
        """With `watch`, what is written to the weights until `to_sharded` reaches the shard."""
        self.wait()
        for orig in self.origs:
            if orig.leaf.requires_grad != orig.source.requires_grad:
                orig.leaf.requires_grad = orig.source.requires_grad
            for module, name in orig.places:
                table = module._parameters if self.has_originals else vars(module)
                if name in table:
                    self._swapped.append((table, name, table[name]))
                    table[name] = orig.leaf
        self._refresh_rnns()
        if watch and not tensors.is_packed(self.origs[0].source):
            self._writes = forward_writes.Writes([orig.leaf for orig in self.origs], self._homes)

    def _refresh_rnns(self) -> None:
        """An RNN keeps a list of its weights, which only `setattr` updates."""
        for rnn in self._rnns:
            rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]

    def to_sharded(self) -> list[int]:
        """Return numbers that describe what the forward pass is known to have written."""
        maybe, surely = self._writes.finish() if self._writes else ([], [])
        self._writes = None
        if maybe:
            mine = self._buffer.view(self._shards, -1)[self._unit.rank if self._shards > 1 else 0]
            forward_writes.merge([(self.param, mine)])
        for orig in self.origs if self._swapped and not self.has_originals else ():
            for module, name in orig.places:
                module._parameters.pop(name, None)  # bitsandbytes registers its view
        for table, name, value in self._swapped:
            table[name] = value
        if self._swapped:
            self._swapped.clear()
            self._refresh_rnns()
        return surely

    def collect(self) -> None:
        """Add the leaves' gradients to the flat one."""
        for orig in self.origs:
            if (grad := orig.leaf.grad) is not None:
                self._flat_grad()[orig.whole].add_(grad.detach().reshape(-1))
                orig.leaf.grad, orig.used = None, True

    def _flat_grad(self) -> Tensor:
        if self._unreduced is None:
            policy = self._unit.mixed_precision
            dtype = policy.reduce_dtype or (self._casts and policy.param_dtype) or self.param.dtype
            size = self.param.numel() * self._shards
            self._unreduced = torch.zeros(size, dtype=dtype, device=self._unit.compute_device)
        return self._unreduced

    def reduce(self, ranks: int) -> None:
        """Start averaging the flat gradient, which is zeros if this rank has none."""
        full, self._unreduced = self._flat_grad().div_(ranks), None
        if self._shards == 1:
            self._reducing = None, full, full
            return
        part = full.new_empty(self.param.numel())
        work = tensors.reduce_scatter(part, full, dist.ReduceOp.SUM, self._group, True)
        self._reducing = work, part, full

    def finish_reduce(self, groups: Sequence[Any]) -> None:
        """Finish `reduce`. `groups` span all ranks, this flat parameter's own group included."""
        if self._reducing is None:
            return
        (work, part, _), self._reducing = self._reducing, None
        if work is not None:
            work.wait()
        for group in groups:
            if group.size() > 1 and (self._shards == 1 or group is not self._group):
                dist.all_reduce(part, group=group)
        part = part.to(self.param.device, self.param.dtype)
        self._reduced = part if self._reduced is None else self._reduced.add_(part)

    def accumulate_grads(self, used: Sequence[int]) -> None:
        """Add to `.grad` for the originals that some rank used, and for no others."""
        reduced, self._reduced = self._reduced, None
        for orig in self.origs:
            if orig.watch and not orig.source.numel():
                orig.source.grad = None
            orig.used, orig.watch = False, None
        if reduced is None or not any(used):
            return
        if not self.has_originals:
            _accumulate(self.param, reduced)
            return
        all_used = all(used)
        for orig, wanted in zip(self.origs, used, strict=True):
            if wanted and orig.source.numel():
                part = reduced[orig.mine].view(orig.source.shape)
                _accumulate(orig.source, part if all_used else part.clone())
        # `summon_full_params(with_grads=True)` rebuilds these two from the originals.
        self.param.grad = None
        mask = "_is_grad_none" if hasattr(self.param, "_is_grad_none") else "_is_grad_none_mask"
        setattr(self.param, mask, [False] * len(self.origs))

    def watch_zero_grad(self) -> None:
        for orig in self.origs:
            if orig.used or (self._reduced is not None and orig.source.requires_grad):
                orig.watch = orig.watch or zero_grad.Watch()
                orig.watch.start(orig.source)

    def obey_zero_grad(self, *, before_step: bool = False) -> None:
        for orig in () if self._unreduced is None and self._reduced is None else self.origs:
            if orig.watch and orig.watch.was_cleared(orig.source, before_step):
                for grad, part in (self._unreduced, orig.whole), (self._reduced, orig.mine):
                    if grad is not None:
                        grad[part].zero_()
                orig.used, orig.watch = False, None

    def discard(self) -> None:
        """Drop what a failed reduction left."""
        if self._reducing is not None and self._reducing[0] is not None:
            self._reducing[0].wait()
        self._reducing = self._unreduced = self._reduced = None
        for orig in self.origs:
            orig.leaf.grad, orig.used, orig.watch = None, False, None


def _accumulate(param: Tensor, grad: Tensor) -> None:
    if param.grad is None:
        param.grad = grad
    else:
        param.grad.add_(grad)

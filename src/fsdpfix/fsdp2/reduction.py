"""Reducing one unit's gradients with torch's `post_backward`, in the way that the user has set.

torch reduces a unit's gradients in one collective, with one dtype and one set of options. The root
holds adapters of several blocks, which may differ in both, so it is called once for each batch of
gradients that are alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.fsdp2 import setting
from ..engine import summing
from ..engine.arguments import Arguments
from . import batched
from .group import ParamGroup
from .param import Param
from .param_index import ParamIndex
from .units import Units

# `FSDPModule`'s methods that change a reduction, with the argument that replicated parameters need.
REDUCTION_SETTERS = {
    "set_gradient_divide_factor": "factor",
    "set_reduce_scatter_divide_factor": "factor",
    "set_all_reduce_hook": "hook",
    "set_force_sum_reduction_for_comms": None,
    "set_custom_reduce_scatter": None,
    "set_custom_all_reduce": None,
}


class ReductionSettings:
    """What the user has set on each unit, for parameters that sit in it but are not its own."""

    def __init__(self, units: Units, index: ParamIndex) -> None:
        self._units, self._enclosing_unit = units, index.enclosing_unit
        self._arguments: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # of the setters
        self._attributes: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # that they changed

    @contextmanager
    def recording(self, setter: str, unit: nn.Module, call: Arguments) -> Iterator[None]:
        """Around a call of `setter`, note what it changes on torch's `FSDPParamGroup`."""
        group = self._units.by_module.get(unit) if setter in REDUCTION_SETTERS else None
        before = dict(vars(group.inner)) if group else {}
        yield
        if argument := REDUCTION_SETTERS.get(setter):
            self._arguments[unit][argument] = call.get(0, argument)
        if group and group is not self._units.root:
            now = vars(group.inner)
            self._attributes[unit] |= {k: now[k] for k, old in before.items() if now[k] is not old}

    def factors_and_hooks(self, params: Sequence[Tensor]) -> list[tuple[Any, Any]]:
        """The divide factor and the all-reduce hook for each of `params`, or None."""
        if not (given := self._arguments):
            return [(None, None)] * len(params)
        found = (given[self._units.model] | given[self._enclosing_unit(p)] for p in params)
        return [(each.get("factor"), each.get("hook")) for each in found]

    def differ_within(self, group: ParamGroup) -> bool:
        return bool(self._attributes) and group is self._units.root

    def attributes(self, group: ParamGroup, shard: Tensor) -> tuple[tuple[str, Any], ...]:
        """What to set on torch's side of `group` while it reduces the gradient of `shard`."""
        wanted, now = self._attributes[self._enclosing_unit(shard)], vars(group.inner)
        return tuple((key, wanted[key]) for key in sorted(wanted) if wanted[key] != now[key])

    def trains_only_inside_blocks(self) -> bool:
        """Whether plain FSDP2's root would have no gradient of its own to reduce."""
        units = self._units
        shards = batched.shards(units.root.params) if units.root else []
        trained = (param for param in (*shards, *units.replicated.params) if param.requires_grad)
        return all(self._enclosing_unit(param) in units.block_numbers for param in trained)


class Reduction:
    """Gradients are multiplied by `scale` first. `predivides` is for a backend that cannot
    average."""

    def __init__(
        self, group: ParamGroup, settings: ReductionSettings, scale: float, predivides: bool
    ) -> None:
        self._group, self._inner, self._settings = group, group.inner, settings
        self._scale, self._predivides = scale, predivides
        self._hybrid = self._inner.mesh_info.mesh.ndim > 1

    @property
    def syncs(self) -> bool:
        """False while the user accumulates gradients without communication."""
        return self._inner.reduce_grads and (self._inner.all_reduce_grads or not self._hybrid)

    def sync_set_to(self, syncs: bool) -> AbstractContextManager[None]:
        return setting(self._inner, reduce_grads=syncs, all_reduce_grads=syncs)

    @property
    def communicates(self) -> bool:
        """Whether the next `run` has a collective. Under hybrid sharding, the reduce-scatter
        may run without the all-reduce."""
        if self.syncs or not self._inner.reduce_grads:
            return self.syncs
        # torch keeps one buffer for a half-reduced gradient, which suits one batch only.
        return len(self._batches(batched.trained(self._group.active))) <= 1

    @property
    def zeros_for_unused(self) -> bool:
        """Whether the user wants a gradient even for a parameter that no rank used."""
        return getattr(self._inner, "reduce_scatter_unused_params", False)

    def _batches(self, params: Iterable[Param]) -> dict[Any, list[Param]]:
        batches: dict[Any, list[Param]] = defaultdict(list)
        settings, group = self._settings, self._group
        differ = settings.differ_within(group)
        for param in params:
            attributes = settings.attributes(group, param.shard) if differ else ()
            batches[param.inner.orig_dtype, param.inner.reduce_dtype, attributes].append(param)
        return batches

    def run(self, *, withheld: bool = False) -> None:
        """Finish this unit's backward. If `withheld`, its gradients wait for a later call."""
        inner, active = self._inner, self._group.active
        batches = self._batches(batched.with_grads(active))
        if not (batches or batched.trained(active)):  # nothing to reduce: do the rest of its call
            inner._training_state = type(inner._training_state).POST_BACKWARD
            if self._group.reshards_after_backward:
                self._group.reshard()
            return
        reduces = bool(batches) and self.communicates and not withheld
        for (_, reduce_dtype, _), batch in batches.items():
            _accumulate_adapters(batch, reduce_dtype, begins_sums=not reduces)
        # `Gradients` has made the zeros for unused parameters. torch would for every batch again.
        zeros = {"reduce_scatter_unused_params": False} if self.zeros_for_unused else {}
        with setting(inner, **zeros):
            if not batches:
                self._post_backward(active)
            elif reduces:
                self._reduce_each(batches)
            else:
                with setting(inner, reduce_grads=False):
                    self._post_backward([param for batch in batches.values() for param in batch])

    def _reduce_each(self, batches: dict[Any, list[Param]]) -> None:
        as_they_are = len(batches) == 1 and not self._predivides and self._scale == 1
        as_they_are = as_they_are and batched.have_alike_grads(*batches.values())
        taken = () if as_they_are else batches.values()
        grads: dict[Param, Any] = {param: param.take_grad() for batch in taken for param in batch}
        for (orig_dtype, reduce_dtype, attributes), batch in batches.items():
            with setting(self._inner, **dict(attributes)):
                if not as_they_are:  # torch frees each as soon as it is copied, so none stays here
                    self._put_grads({param: grads.pop(param) for param in batch}, reduce_dtype)
                vars(self._inner).update(_orig_dtype=orig_dtype, _reduce_dtype=reduce_dtype)
                self._post_backward(batch)

    def _put_grads(self, grads: dict[Param, Tensor], reduce_dtype: torch.dtype | None) -> None:
        widest = max({grad.dtype for grad in grads.values()}, key=lambda dtype: dtype.itemsize)
        sums = getattr(self._inner, "force_sum_reduction_for_comms", False)
        dtype, divisor = reduce_dtype or widest, 1.0
        if self._predivides and not sums and dtype != torch.float16:
            divisor = self._group.shard_group.size()  # for float16, FSDP2 divides by itself
        if getattr(self._inner, "gradient_divide_factor", None) is None:
            divisor /= self._scale
        for param in list(grads):
            grad = grads.pop(param).to(widest)
            param.put_grad(grad if divisor == 1 else grad.to(dtype) / divisor)

    def _post_backward(self, params: Sequence[Param]) -> None:
        inner = self._inner
        with ExitStack() as stack:
            # A torch that has this method holds indices into the list, which must then stay whole.
            if not hasattr(inner, "_init_reduce_scatter_param_order"):
                stack.enter_context(setting(inner, fsdp_params=[param.inner for param in params]))
            # torch 2.4 reads gradients only off parameters that it takes to be unsharded.
            unsharded = type(inner._sharded_state).UNSHARDED
            for param in [p for p in params if p.inner.sharded_state is not unsharded]:
                stack.enter_context(setting(param.inner, sharded_state=unsharded))
            type(inner).post_backward(inner)


def _accumulate_adapters(params: list[Param], dtype: torch.dtype | None, begins_sums: bool) -> None:
    """Add the adapters' new gradients to their sums in `dtype`, for which torch would launch a
    kernel each. With `begins_sums`, a gradient of another dtype starts a sum if it has none. Newer
    torch keeps no such sums."""
    if dtype is None or "unsharded_accumulated_grad" not in vars(params[0].inner):
        return
    inners = [
        inner
        for inner in [param.inner for param in params if param.is_adapter]
        if (grad := inner._unsharded_param.grad) is not None
        and (inner.unsharded_accumulated_grad is not None or (begins_sums and grad.dtype != dtype))
    ]
    totals = [inner.unsharded_accumulated_grad for inner in inners]
    grads = [inner._unsharded_param.grad for inner in inners]
    sums = summing.add_up(totals, grads, [dtype] * len(grads))
    for inner, total in zip(inners, sums, strict=True):
        inner.unsharded_accumulated_grad, inner._unsharded_param.grad = total, None

"""Reducing one unit's gradients with torch's `post_backward`, once for each dtype."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..compat.fsdp2 import setting
from . import params as batched
from .param import Param

if TYPE_CHECKING:
    from .param_group import ParamGroup
    from .runtime import Runtime


class Reduction:
    def __init__(self, step: "Runtime", group: "ParamGroup") -> None:
        self._step, self._group, self._inner = step, group, group.inner
        self._hybrid = self._inner.mesh_info.mesh.ndim > 1
        self._scale = step.layout.scale(step.layout.split(group.params[0].shard))

    @property
    def syncs(self) -> bool:
        """False while the user accumulates gradients without communication."""
        return self._inner.reduce_grads and (self._inner.all_reduce_grads or not self._hybrid)

    def syncing(self) -> AbstractContextManager[None]:
        return setting(self._inner, reduce_grads=True, all_reduce_grads=True)

    @property
    def communicates(self) -> bool:
        """Whether the next `run` does. Hybrid sharding may do half of it."""
        if self.syncs or not self._inner.reduce_grads:
            return self.syncs
        # torch keeps one buffer for a half-reduced gradient, and so assumes one layout.
        return len(self._batches(batched.trained(self._group.active))) <= 1

    @property
    def zeros_for_unused(self) -> bool:
        """Whether the user wants a gradient even for a parameter that no rank used."""
        return getattr(self._inner, "reduce_scatter_unused_params", False)

    def take_partial(self) -> Tensor | None:
        """Remove and return the gradient that is reduce-scattered, and not yet all-reduced."""
        grad, self._inner._partial_reduce_output = self._inner._partial_reduce_output, None
        return grad

    def put_partial(self, grad: Tensor | None) -> None:
        self._inner._partial_reduce_output = grad

    def _batches(self, params: Iterable[Param]) -> dict[Any, list[Param]]:
        batches: dict[Any, list[Param]] = defaultdict(list)
        controls, group = self._step.controls, self._group
        for param in params:
            attributes = controls.attributes(group, param.shard) if controls.has_attributes else ()
            batches[param.inner.orig_dtype, param.inner.reduce_dtype, attributes].append(param)
        return batches

    def run(self, *, withheld: bool = False) -> None:
        """Finish this unit's backward."""
        inner, active = self._inner, self._group.active
        batches = self._batches(batched.with_grads(active))
        if not (batches or batched.trained(active)):  # all that torch would do
            inner._training_state = type(inner._training_state).POST_BACKWARD
            if self._group.reshards_after_backward:
                self._group.reshard()
            return
        # `Gradients` has made the zeros. torch's would be for every batch, and of any dtype.
        zeros = {"reduce_scatter_unused_params": False} if self.zeros_for_unused else {}
        with setting(inner, **zeros):
            if not batches:
                self._post_backward(active)
            elif self.communicates and not withheld:
                self._reduce_each(batches)
            else:
                with setting(inner, reduce_grads=False):
                    self._post_backward([param for batch in batches.values() for param in batch])

    def _reduce_each(self, batches: dict[Any, list[Param]]) -> None:
        as_they_are = len(batches) == 1 and not self._step.gradients.predivides and self._scale == 1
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
        if self._step.gradients.predivides and not sums and dtype != torch.float16:
            divisor = self._group.shard_group.size()  # for float16, FSDP2 divides by itself
        if getattr(self._inner, "gradient_divide_factor", None) is None:
            divisor /= self._scale
        for param in list(grads):
            grad = grads.pop(param).to(widest)
            param.put_grad(grad if divisor == 1 else grad.to(dtype) / divisor)

    def _post_backward(self, params: Sequence[Param]) -> None:
        inner = self._inner
        with ExitStack() as stack:
            if not hasattr(inner, "_init_reduce_scatter_param_order"):  # which holds indices
                stack.enter_context(setting(inner, fsdp_params=[param.inner for param in params]))
            # torch 2.4 reads gradients only off parameters that it takes to be unsharded.
            unsharded = type(inner._sharded_state).UNSHARDED
            for param in [p for p in params if p.inner.sharded_state is not unsharded]:
                stack.enter_context(setting(param.inner, sharded_state=unsharded))
            type(inner).post_backward(inner)

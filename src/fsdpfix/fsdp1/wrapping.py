"""Making FSDP1 wrappers that own chosen parameters, and whose passes fsdpfix schedules."""

import functools
import inspect
import warnings
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp1, modules, private_names, tensors
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from ..quantization import bnb
from .flat_param import FlatParam


def keywords() -> list[str]:
    """The keyword arguments of this torch's `FullyShardedDataParallel`."""
    if fsdp1.api() is None:
        raise FsdpFixError(f"torch {torch.__version__} has no FSDP1. Use fsdpfix.apply_fsdp2.")
    return list(inspect.signature(fsdp1.api().FullyShardedDataParallel.__init__).parameters)[2:]


@functools.cache
def _wrapper_class() -> Any:
    class FullyShardedDataParallel(fsdp1.api().FullyShardedDataParallel):  # type: ignore[misc]
        """FSDP1's wrapper. `fsdpfix` is the unit that it belongs to."""

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            call = Arguments(args, kwargs)
            if self._is_root or self.mixed_precision.cast_forward_inputs:
                prepare_inputs(self, call)
            return self.fsdpfix.run(self._fsdp_wrapped_module, call)

        def __getattr__(self, name: str) -> Any:
            value = super().__getattr__(name)
            if name != modules.IN_FSDP1 and isinstance(value, Tensor | nn.Module):
                unit = vars(self).get("fsdpfix")
                if unit is not None and unit.read(value):
                    return super().__getattr__(name)
            return value

        def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_root is None:  # torch 2.0 moves inner wrappers while it builds the outer
                return self
            flats = self.fsdpfix.all_flats()
            if any(flat.summoned for flat in flats):
                return super()._apply(function, *args, **kwargs)
            # FSDP1 resets the originals from the flat parameter and its gradient.
            sources = [p.source for flat in flats if flat.has_originals for p in flat.origs]
            grads = [source.grad for source in sources]
            for flat in flats:
                flat.reset_sharded_params()
            super()._apply(function, *args, **kwargs)
            for flat in flats:
                flat.reset_storage()
            for source, grad in zip(sources, grads, strict=True):
                source.grad = None if grad is None else function(grad)
            return self

        @staticmethod
        def summon_full_params(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            """Code that takes one wrapper off inside the block may find another, and ask again."""
            if (units := fsdp1.units(module)) and all(map(fsdp1.in_summon, units)):
                return nullcontext()
            return fsdp1.api().FullyShardedDataParallel.summon_full_params(module, *args, **kwargs)

        def register_comm_hook(self, state: object, hook: Any) -> None:
            raise FsdpFixError(
                "apply_fsdp1 reduces gradients itself, so a communication hook would never run. "
                "Set MixedPrecision(reduce_dtype=...), or wrap with fsdp_auto_wrap_policy."
            )

    prepare_inputs = tensors.eager(_prepare_inputs)
    return FullyShardedDataParallel


def _prepare_inputs(unit: Any, call: Arguments) -> None:
    """Move and cast the inputs as FSDP1 does."""

    def convert(found: Any) -> Any:
        # The None is for older torch, which cannot move an empty tuple.
        found, _ = fsdp1.runtime()._root_pre_forward(unit, unit, (*found, None), {})
        if unit.mixed_precision.cast_forward_inputs:
            dtype = unit.mixed_precision.param_dtype
            found, _ = fsdp1.runtime()._cast_forward_inputs(dtype, *found)
        return found[:-1]

    moves = unit._is_root and unit.compute_device.type != "cpu"
    if moves:
        call.move(unit.compute_device)
    call.convert(convert, lambda tensor: not moves or tensor.device == unit.compute_device)


def wrap(
    module: nn.Module, params: Sequence[Tensor], kwargs: dict[str, Any], device: torch.device
) -> Any:
    """Wrap `module` so that the flat parameter holds just `params`, which are on one device."""
    owned = set(map(id, params))
    with ExitStack() as stack:
        # A parameter that one wrapper is told to ignore is ignored by every wrapper around it too.
        stack.enter_context(
            modules.exposing_only(module, lambda p: id(p) in owned or fsdp1.is_flattened(p))
        )
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # `probe` has given each of them once
        if device.type != "cpu":
            # With `device_id`, FSDP1 moves whole weights, and inner wrappers' offloaded shards.
            kwargs = {**kwargs, "device_id": None}
            stack.enter_context(getattr(torch, device.type).device(device))
        unit = _wrapper_class()(module, **kwargs)
    for handle in fsdp1.handles(unit):
        if not unit.cpu_offload.offload_params and handle.flat_param.device != device:
            handle.flat_param_to(device)
    for param in params:
        bnb.move_scales(param, device)
    return unit


def lazy_init(root: Any, flats: Collection[FlatParam]) -> None:
    """Run FSDP1's lazy init, or the first wrapper to be touched would take itself for the root."""
    fsdp1.runtime()._lazy_init(root, root)
    for flat in flats:
        flat.use_pinned_shard()


def syncs(unit: Any) -> bool:
    """False inside `no_sync()`."""
    return bool(unit._sync_gradients)


def probe(kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], torch.device]:
    """Wrap a scrap module, so that torch's objections come before the model is touched.

    Returns its process groups and its device.
    """
    scrap = nn.Module()
    scrap.weight = nn.Parameter(torch.zeros(8, device="cpu"))
    try:
        # With a policy, FSDP1 makes the process groups of hybrid sharding itself.
        unit = _wrapper_class()(scrap, auto_wrap_policy=lambda *_, **__: False, **kwargs)
        lazy_init(unit, [FlatParam(unit, True)])
    except FsdpFixError:
        raise
    except Exception as error:
        raise FsdpFixError(f"FSDP1 rejects these fsdp_kwargs: {error!r}. Correct them.") from error
    private_names.require_hybrid(unit, kwargs.get("sharding_strategy"))
    return fsdp1.process_groups(unit), unit.compute_device


def keeps_precision(module: nn.Module, policy: Any) -> bool:
    """Whether FSDP1's automatic wrapping would exempt `module` from mixed precision."""
    classes = getattr(policy, "_module_classes_to_ignore", [nn.modules.batchnorm._BatchNorm])
    return isinstance(module, tuple(classes))

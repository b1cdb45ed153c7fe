"""FSDP1 wrappers that flatten only chosen parameters, and leave their passes to a `Schedule`."""

import functools
import inspect
import warnings
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp1, modules, private_names, tensors
from ..engine.arguments import Arguments
from ..errors import FsdpFixError
from ..quantization import bnb
from .flat_param import FlatGroup, FlatParam
from .schedule import Schedule


@dataclass(frozen=True, eq=False)
class _Link:
    """A wrapper's `fsdpfix` attribute: the unit that it belongs to, and that unit's schedule."""

    schedule: Schedule
    unit: FlatGroup

    def on_getattr(self, value: Any) -> bool:
        """Unshard on attribute access. Return True if the caller must read the attribute again."""
        # A fused loss reads the head's weight, and never calls the head.
        needed = self.unit.kind != "block" or fsdp1.is_flattened(value)
        return needed and self.schedule.keep_unsharded(self.unit)

    def purge(self) -> None:
        """Called by `purge_fsdp`."""
        self.schedule.purge(self.unit)


def attach(schedule: Schedule) -> None:
    """Hand the calls of every wrapper to `schedule`."""
    for unit in schedule.units:
        for wrapper in unit.wrappers:
            vars(wrapper)["fsdpfix"] = _Link(schedule, unit)


def keywords() -> list[str]:
    """The keyword arguments of this torch's `FullyShardedDataParallel`."""
    if fsdp1.api() is None:
        raise FsdpFixError(f"torch {torch.__version__} has no FSDP1. Use fsdpfix.apply_fsdp2.")
    return list(inspect.signature(fsdp1.api().FullyShardedDataParallel.__init__).parameters)[2:]


@functools.cache
def _wrapper_class() -> Any:
    """Define the class on first use, since importing FSDP1 is slow and a torch may lack it."""

    class FullyShardedDataParallel(fsdp1.api().FullyShardedDataParallel):  # type: ignore[misc]
        """FSDP1's wrapper without its forward and backward hooks: Note [FSDP1 stays idle]."""

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            call = Arguments(args, kwargs)
            if self._is_root or self.mixed_precision.cast_forward_inputs:
                prepare_inputs(self, call)
            return self.fsdpfix.schedule.run(self.fsdpfix.unit, self._fsdp_wrapped_module, call)

        def __getattr__(self, name: str) -> Any:
            value = super().__getattr__(name)
            if name != modules.IN_FSDP1 and isinstance(value, Tensor | nn.Module):
                link = vars(self).get("fsdpfix")
                if link is not None and link.on_getattr(value):
                    return super().__getattr__(name)
            return value

        def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_root is None:  # torch 2.0 moves inner wrappers while it builds the outer
                return self
            flats = [flat for unit in self.fsdpfix.unit.subtree for flat in unit.flats]
            if any(flat.summoned for flat in flats):
                return super()._apply(function, *args, **kwargs)
            # FSDP1 rebuilds the original parameters from the flat one. That would lose what was
            # assigned to them, and their gradients, which the flat parameter does not hold.
            sources = [p.source for flat in flats if flat.use_orig_params for p in flat.origs]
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
            """Allow nesting. Code that takes one wrapper off inside the block may find another
            wrapper of the same unit, and summon again."""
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


def _prepare_inputs(wrapper: Any, call: Arguments) -> None:
    """Move and cast the inputs as FSDP1 does."""

    def convert(inputs: Any) -> Any:
        # A None is appended because older torch cannot move an empty tuple.
        inputs, _ = fsdp1.runtime()._root_pre_forward(wrapper, wrapper, (*inputs, None), {})
        if wrapper.mixed_precision.cast_forward_inputs:
            dtype = wrapper.mixed_precision.param_dtype
            inputs, _ = fsdp1.runtime()._cast_forward_inputs(dtype, *inputs)
        return inputs[:-1]

    moves = wrapper._is_root and wrapper.compute_device.type != "cpu"
    if moves:
        call.move(wrapper.compute_device)
    call.convert(convert, lambda tensor: not moves or tensor.device == wrapper.compute_device)


def wrap(
    module: nn.Module, params: Sequence[Tensor], kwargs: dict[str, Any], device: torch.device
) -> Any:
    """Wrap `module` so that the flat parameter holds just `params`, which are on one device."""
    owned = set(map(id, params))
    with ExitStack() as stack:
        # Hide the other parameters. `ignored_states` would not do: what one wrapper is told to
        # ignore, every wrapper around it ignores too.
        stack.enter_context(
            modules.exposing_only(module, lambda p: id(p) in owned or fsdp1.is_flattened(p))
        )
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # `probe` has shown FSDP1's warnings once
        if device.type != "cpu":
            # Given `device_id`, FSDP1 would move the full weights to the device before sharding
            # them, and the offloaded shards of inner wrappers too.
            kwargs = {**kwargs, "device_id": None}
            stack.enter_context(getattr(torch, device.type).device(device))
        wrapper = _wrapper_class()(module, **kwargs)
    for handle in fsdp1.handles(wrapper):
        if not wrapper.cpu_offload.offload_params and handle.flat_param.device != device:
            handle.flat_param_to(device)
    for param in params:
        bnb.move_scales(param, device)
    return wrapper


def lazy_init(root: Any, flats: Collection[FlatParam]) -> None:
    """Run FSDP1's lazy init from the root. Otherwise the first wrapper to be used, perhaps an inner
    one, would take itself for the root."""
    fsdp1.runtime()._lazy_init(root, root)
    for flat in flats:
        flat.use_pinned_shard()


def probe(kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], torch.device]:
    """Wrap a dummy module, so that FSDP1 rejects bad `kwargs` before the model is touched.

    Return the process groups and the device that FSDP1 chose.
    """
    dummy = nn.Module()
    dummy.weight = nn.Parameter(torch.zeros(8, device="cpu"))
    try:
        # With a policy, FSDP1 makes the process groups of hybrid sharding itself.
        wrapper = _wrapper_class()(dummy, auto_wrap_policy=lambda *_, **__: False, **kwargs)
        lazy_init(wrapper, [FlatParam(wrapper, True)])
    except FsdpFixError:
        raise
    except Exception as error:
        raise FsdpFixError(f"FSDP1 rejects these fsdp_kwargs: {error!r}. Correct them.") from error
    private_names.require_hybrid(wrapper, kwargs.get("sharding_strategy"))
    return fsdp1.process_groups(wrapper), wrapper.compute_device


def keeps_precision(module: nn.Module, policy: Any) -> bool:
    """Whether FSDP1's automatic wrapping would exempt `module` from mixed precision."""
    classes = getattr(policy, "_module_classes_to_ignore", [nn.modules.batchnorm._BatchNorm])
    return isinstance(module, tuple(classes))

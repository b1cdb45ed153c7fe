"""Sharding a model that has adapters, and the calls that training needs once it is sharded.

    fsdpfix.apply_fsdp2(model)            # after adding adapters, before building the optimizer
    model(**batch).loss.backward()
    fsdpfix.clip_grad_norm_(model, 1.0)
    with fsdpfix.gathered(model):         # the full weights, for generation or an edit
        model.generate(**prompt)

The result equals that of one unsharded process, or the call stops with an error that names the
cause. `fsdp2/` and `fsdp1/` do the work.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from .distributed.clip import clip_grad_norm_
from .fsdp2 import apply as fsdp2
from .fsdp2 import gathering
from .fsdp2.runtime import runtimes_in
from .planning.config import read_config
from .weights import save_hooks

__all__ = [
    "apply_fsdp1",
    "apply_fsdp2",
    "clip_grad_norm_",
    "fsdp_auto_wrap_policy",
    "gathered",
    "get_fsdp_wrap_policy",
]
_M = TypeVar("_M", bound=nn.Module)


def apply_fsdp2(
    model: _M,
    fsdp_kwargs: Mapping[str, Any] | None = None,
    config: Any = None,
    is_lora: bool | None = None,
    *,
    resident: bool | int | str = False,
    replicate_adapters: bool | None = None,
    compile: bool | str = False,
) -> _M:
    """Shard `model` in place with FSDP2, and return it. Every rank must call this.

    Args:
        model: any module. Add its adapters first, and build the optimizer afterwards. It may
            be sharded by transformers or plain `fully_shard`, or split by `parallelize_module`.
        fsdp_kwargs: `fully_shard`'s `mesh`, `mp_policy`, `offload_policy`,
            `reshard_after_forward`, `shard_placement_fn` and `ignored_params`. None means the
            default, or what the model is sharded with.
        config: verl's FSDP config (`wrap_policy`, `forward_prefetch`), or None.
        is_lora: as for `plan_sharding`.
        resident: keep frozen weights unsharded between steps: True for all of them; a budget
            for each rank, in bytes or as "8GiB"; or "auto" for as many as the device has room for.
        replicate_adapters: shard only the base. The adapters, and whatever is trained beside them,
            stay the plain parameters that they are, whole on every rank. None means False, but
            under `compile` True if they have at most 2**26 elements.
        compile: compile each block, and compute a causal model's loss in chunks. With
            "reduce-overhead", each block is a CUDA graph too.

    Raises:
        FsdpFixError: on every rank, before anything is changed.
    """
    return shard(model, fsdp_kwargs, config, is_lora, (), resident, replicate_adapters, compile)


def shard(
    model: _M,
    fsdp_kwargs: Mapping[str, Any] | None,
    config: Any,
    is_lora: bool | None,
    also_replicated: Collection[str],
    resident: bool | int | str,
    replicate_adapters: bool | None,
    compile: bool | str,
) -> _M:
    """`apply_fsdp2`, which also replicates the parameters that a host wants `also_replicated`."""
    from .mixing import model as mixing  # on first use, since it imports parts of `weights`

    options = fsdp2.Options(
        fsdp_kwargs, config, is_lora, resident, replicate_adapters, compile, also_replicated
    )
    fsdp2.shard(model, options)
    save_hooks.install(model)
    mixing.install(*runtimes_in(model))
    return model


def apply_fsdp1(
    model: nn.Module,
    fsdp_kwargs: Mapping[str, Any] | None = None,
    config: Any = None,
    is_lora: bool | None = None,
) -> nn.Module:
    """Shard `model` with FSDP1, and return the wrapper. Every rank must call this.

    Args:
        model: any module. Add its adapters first, and build the optimizer afterwards.
        fsdp_kwargs: keywords of `FullyShardedDataParallel`. `use_orig_params` defaults to True
            and `device_id` to the current device. Ranks always start from the first one's weights.
        config: verl's FSDP config or its `wrap_policy`, or None.
        is_lora: as for `plan_sharding`.

    Raises:
        FsdpFixError: on every rank, before anything is changed.
    """
    from .fsdp1 import apply as fsdp1  # on first use, since most programs use FSDP2

    root = fsdp1.shard(model, fsdp_kwargs, config, is_lora)
    save_hooks.install(root)
    return root


def fsdp_auto_wrap_policy(model: nn.Module) -> Callable[..., bool]:
    """PEFT's function of this name, for any model: pass the result as `auto_wrap_policy`."""
    from .fsdp1.policy import Policy

    return Policy(model, read_config(None), None)


def get_fsdp_wrap_policy(
    module: nn.Module, config: Any = None, is_lora: bool | None = None
) -> Callable[..., bool] | None:
    """verl's function of this name: an `auto_wrap_policy`, or None if `config` disables wrapping.

    Whatever `is_lora` says, trainable and frozen weights never share a flat parameter.
    """
    from .fsdp1.policy import Policy

    settings = read_config(config)
    return None if settings.disable else Policy(module, settings, is_lora)


@contextmanager
def gathered(model: _M) -> Iterator[_M]:
    """Gather every weight once, and run no collective until the block ends.

    Every rank must enter. Inside, ranks may generate different lengths or nothing, and may call
    submodules directly. Edits to the weights are written back on exit. Backward is refused.
    """
    from .fsdp1 import summoning

    with ExitStack() as stack:
        gathering.require_reachable(model)
        for runtime in runtimes_in(model):
            stack.enter_context(gathering.gathered(runtime))
        stack.enter_context(summoning.summoned(model))
        yield model

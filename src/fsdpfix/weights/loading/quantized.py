"""Loading a quantised model so that no rank ever holds all of it.

transformers quantises one weight at a time, on the device, and sets it on its module. A hook shards
it there, so the module gets only this rank's shard. PEFT is shown one full layer at a time.
"""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...compat import subclasses, tensors, watching
from ...compat.fsdp2 import setting
from ...distributed import consistency
from ...distributed.ranks import Ranks
from ...errors import FsdpFixError, size, warn
from ...planning import planner
from ...quantization import fp8, packing, shards
from .. import malloc
from ..adapters import injection

_WARM_UP = "caching_allocator_warmup"


@contextmanager
def sharding_on_arrival(mesh: Any, device: torch.device) -> Iterator[list[str]]:
    """Inside, each quantised parameter is sharded onto `device` when it is set on its module.

    Yields a list that gets a checksum of each full parameter, for `require_same_weights`.
    """
    lines: list[str] = []
    marks: dict[tuple[nn.Module, str], dict[str, Any]] = {}  # the attributes of each shard

    def on_parameter(module: nn.Module, name: str, param: Any) -> Any:
        if param is None or param.is_meta or tensors.is_dtensor(param):
            return None
        malloc.trim()  # hand back the temporaries from quantising it
        if _is_quantized(module, name, param):
            lines.append(f"{name} {tuple(param.shape)} {watching.checksum(param)}")
            if not planner.is_shardable(param):
                return None
            marks[module, name] = dict(vars(shard := shards.shard_early(param, mesh, device)))
            return shard
        if type(param) is nn.Parameter and name not in ("bias", *fp8.parameter_names(module)):
            param.data = param.data.cpu()  # to be mapped from a file, as in any other load
        return None

    # transformers would reserve the entire model's memory on the device, to load faster.
    loader = importlib.import_module("transformers.modeling_utils")
    skipped = {key: lambda *_, **__: None for key in vars(loader).keys() & {_WARM_UP}}
    with (
        setting(loader, **skipped),
        nn.modules.module.register_module_parameter_registration_hook(on_parameter),
    ):
        yield lines
    for (
        module,
        name,
    ), attributes in marks.items():  # transformers 4 calls `to()`, which drops these
        if tensors.is_dtensor(shard := getattr(module, name, None)):
            vars(shard).update(attributes | vars(shard))


def _is_quantized(module: nn.Module, name: str, param: nn.Parameter) -> bool:
    is_fp8 = param.element_size() == 1 and name in fp8.scales_of_weights(module)
    return is_fp8 or tensors.is_packed(param)


def describe(method: str | None, adapter: Any, is_sharded: bool) -> list[str]:
    """The settings that decide which collectives adding the adapter runs, for ranks to compare."""
    fields = vars(adapter).items() if (method or is_sharded) and adapter is not None else ()
    return [f"the quantisation {method}"] + [
        f"{key}={sorted(value) if isinstance(value, set) else value}"
        for key, value in fields
        if re.search("peft_type|modules|target|layer|^use_|init_lora", key)
    ]


def require_same_weights(lines: list[str], ranks: Ranks) -> None:
    if not (ranks.simulated or consistency.same_everywhere(lines, ranks)):
        raise FsdpFixError(
            "The ranks' quantised weights differ, so their shards would not fit together. Give "
            "every rank the same files and quantization_config, and devices of one kind."
        )


def warn_if_unsharded(model: nn.Module) -> None:
    """Warn of quantised weights that the hook missed, so that each rank loaded them in full."""
    missed = [
        param
        for param in model.parameters()
        if packing.of(param) and not shards.is_early(param) and planner.is_shardable(param)
    ]
    if missed:
        warn(
            f"Each rank held {size(sum(map(subclasses.nbytes, missed)))} of quantised weights "
            "in full while it loaded them. From transformers 5 they are loaded in shards."
        )


def add_adapter(model: Any, config: Any, ranks: Ranks) -> Any:
    """`get_peft_model`. Every rank must call this, if the model has shards already."""
    import peft

    loaded = {param for param in model.parameters() if shards.is_early(param)}
    if not loaded:
        return peft.get_peft_model(model, config)
    with injection.full_layers(model, config, ranks, shards.is_early):
        model = peft.get_peft_model(model, config)
    # `modules_to_save` makes deep copies.
    shards.make_full(model, lambda p: tensors.is_dtensor(p) and p not in loaded, ranks.device)
    return model

"""Refusing a shared adapter that is computed from weights in `ignored_params` that differ by rank.

Every rank starts from the first one's adapter, which would then fit only the first one's weights.
"""

import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

from torch import Tensor, nn

from ..compat import modules, tensors, watching
from ..distributed import consistency
from ..distributed.ranks import Ranks
from ..engine import rank_local
from ..errors import FsdpFixError
from ..planning import tree
from ..quantization import fp8

_START_FROM_BASE = (
    *("ADAMSS", "DEFT", "DELORA", "FROD", "LN_TUNING", "OSF", "PSOFT", "SUPERTUNING"),
    *("TINYLORA", "TRAINABLE_TOKENS"),
)
IsRankLocal = Callable[[Tensor], bool]


def reads_base(config: Any) -> bool:
    kind = getattr(config, "peft_type", None)
    return kind in _START_FROM_BASE or (kind == "LORA" and not fp8.is_plain_lora(config))


def check_config(model: Any, config: Any, ranks: Ranks) -> None:
    """Call it before the adapter is added. What `config` does not tell is left to `check`."""
    kept = tuple(getattr(config, "modules_to_save", None) or ())
    targets = getattr(config, "target_modules", None) if reads_base(config) else None
    if not (kept or targets):
        return
    rank_local.refresh()
    matches = sys.modules["peft.tuners.tuners_utils"].check_target_module_exists
    if tree.holds_adapters(model):  # the config's names are those of the model inside
        model = model.get_base_model() if hasattr(type(model), "get_base_model") else model.model

    def is_chosen(name: str, layer: nn.Module) -> bool:
        if targets == "all-linear" and isinstance(tree.base_layer(layer), nn.Linear):
            return True
        return name.endswith(kept) or bool(targets and matches(config, name))

    named = ((modules.plain_name(name), layer) for name, layer in model.named_modules())
    _require_alike([each for each in named if is_chosen(*each)], rank_local.is_rank_local, ranks)


def check(
    model: nn.Module, is_rank_local: IsRankLocal, ranks: Ranks, new: Container[int] | None = None
) -> None:
    """Call it before the model's adapters, or the parameters with the ids `new`, are broadcast."""
    configs = (vars(module).get("peft_config") or {} for module in modules.walk(model))
    readers = {name for each in configs for name in each if reads_base(each[name])}

    def is_shared(layer: nn.Module) -> bool:
        keys = {*readers, "modules_to_save", "trainable_tokens_delta"}
        found = [p for name, p in layer.named_parameters() if keys.intersection(name.split("."))]
        found = [param for param in found if new is None or id(param) in new]
        return bool(found) and not any(map(is_rank_local, found))

    layers = [each for each in model.named_modules() if tree.is_adapter_layer(each[1])]
    own = [
        each for each in layers if any(map(is_rank_local, tree.base_layer(each[1]).parameters()))
    ]
    _require_alike([each for each in own if is_shared(each[1])], is_rank_local, ranks)


def _require_alike(
    layers: Iterable[tuple[str, nn.Module]], is_rank_local: IsRankLocal, ranks: Ranks
) -> None:
    own = {
        f"{name}.{key}": param
        for name, layer in layers
        for key, param in tree.base_layer(layer).named_parameters()
        if is_rank_local(param) and not tensors.is_dtensor(param)
    }
    if ranks.maximum([bool(own), any(param.is_meta for param in own.values())]) != [1, 0]:
        return
    lines = [f"{name} with checksum {watching.checksum(param)}" for name, param in own.items()]
    if not consistency.same_everywhere(lines, ranks):
        raise FsdpFixError(
            "This adapter is computed from a weight in ignored_params that differs between the "
            "ranks, so one adapter cannot fit them all. Rank 0 has "
            f"{consistency.first_difference(lines, ranks)}. Use plain LoRA there, or add the "
            "adapter before sharding and put its parameters in ignored_params too."
        )

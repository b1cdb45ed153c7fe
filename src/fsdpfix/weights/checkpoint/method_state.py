"""What PEFT's methods need in order to resume, and keep in neither parameters nor buffers.

Examples are a random mask, AdaLoRA's importance scores, and which parameters AdaMSS has pruned.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...planning import tree
from ..adapters import adalora
from ..shards.view import View

_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")  # attributes of AdaLoRA's `rankallocator`


def _tables(view: View) -> dict[str, dict[str, Any]]:
    """The dicts of tensors that PEFT keeps, by name. Writing to one changes the model."""
    tables: dict[str, dict[str, Any]] = {}
    for prefix, module in view.modules.items():
        tables |= {prefix + key: table for key, table in tree.tensor_tables(module).items()}
        if allocator := vars(module).get("rankallocator"):
            tables |= {f"{prefix}rankallocator.{key}": getattr(allocator, key) for key in _SCORES}
    return tables


def _prunable(view: View) -> dict[str, Tensor]:
    """AdaMSS's parameters. It prunes one by freezing it, so their `requires_grad` is state."""
    return {name: shard.owner for name, shard in view.shards.items() if ".adamss_" in name}


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device) if isinstance(value, Tensor) else value


def collect(view: View, has_key: Callable[[Any], bool]) -> dict[str, Any]:
    """`has_key` says whether a key, which has an adapter's name in it, is to be saved."""
    configs = {k: c for k, c in view.peft_configs().items() if adalora.is_adalora(c)}
    return {
        "tables": {
            name: {key: _moved(value, "cpu") for key, value in table.items() if has_key(key)}
            for name, table in _tables(view).items()
        },
        "rank_patterns": {key: config.rank_pattern for key, config in configs.items()},
        "requires_grad": {name: param.requires_grad for name, param in _prunable(view).items()},
    }


def restore(
    view: View, saved: dict[str, Any], device: torch.device, has_key: Callable[[Any], bool]
) -> None:
    """Put back what `collect` gave. A tensor that the model does not have yet goes to `device`."""
    for name, table in _tables(view).items():
        for key in list(filter(has_key, table)) if "rankallocator" in name else ():
            del table[key]  # it may be a score from after the save
        for key, value in saved["tables"].get(name, {}).items():
            if has_key(key):
                table[key] = _moved(value, getattr(table.get(key), "device", device))
    for key, config in view.peft_configs().items():
        if key in saved["rank_patterns"] and has_key(key):
            config.rank_pattern = saved["rank_patterns"][key]
    for name, param in {} if view.is_fsdp1 else _prunable(view).items():
        if name in saved["requires_grad"] and has_key(name):
            param.requires_grad_(saved["requires_grad"][name])

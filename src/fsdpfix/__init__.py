"""LoRA and other PEFT adapters under PyTorch FSDP, equal to one unsharded process."""

import importlib
from typing import TYPE_CHECKING, Any

from .compat import fsdp_handles, fsdp_version, purge_fsdp
from .errors import FsdpFixError
from .planning import Plan, plan_sharding
from .unwrap import call_method, get_attr, has_attr, unwrap
from .wrap import (
    apply_fsdp1,
    apply_fsdp2,
    clip_grad_norm_,
    fsdp_auto_wrap_policy,
    gathered,
    get_fsdp_wrap_policy,
)

if TYPE_CHECKING:
    from .compat.unpickling import add_safe_globals
    from .hosts import patch, unpatch
    from .mixing.jobs import adapter_losses, adapter_parameters
    from .tools.verify import verify
    from .weights.adapters.adapter_loading import load_adapter
    from .weights.adapters.adapter_saving import adapter_state_dict, save_adapter
    from .weights.checkpoint.checkpoints import load_checkpoint, save_checkpoint
    from .weights.loading.pretrained import from_pretrained
    from .weights.merging.merged_weights import iter_merged_weights, save_merged

# The names that are imported on first use, and the module that has each.
_LAZY = {
    "adapter_losses": "mixing.jobs",
    "adapter_parameters": "mixing.jobs",
    "adapter_state_dict": "weights.adapters.adapter_saving",
    "add_safe_globals": "compat.unpickling",
    "from_pretrained": "weights.loading.pretrained",
    "iter_merged_weights": "weights.merging.merged_weights",
    "load_adapter": "weights.adapters.adapter_loading",
    "load_checkpoint": "weights.checkpoint.checkpoints",
    "patch": "hosts",
    "save_adapter": "weights.adapters.adapter_saving",
    "save_checkpoint": "weights.checkpoint.checkpoints",
    "save_merged": "weights.merging.merged_weights",
    "unpatch": "hosts",
    "verify": "tools.verify",
}

__version__ = "0.1.0"

__all__ = [
    "FsdpFixError",
    "Plan",
    "adapter_losses",
    "adapter_parameters",
    "adapter_state_dict",
    "add_safe_globals",
    "apply_fsdp1",
    "apply_fsdp2",
    "call_method",
    "clip_grad_norm_",
    "from_pretrained",
    "fsdp_auto_wrap_policy",
    "fsdp_handles",
    "fsdp_version",
    "gathered",
    "get_attr",
    "get_fsdp_wrap_policy",
    "has_attr",
    "iter_merged_weights",
    "load_adapter",
    "load_checkpoint",
    "patch",
    "plan_sharding",
    "purge_fsdp",
    "save_adapter",
    "save_checkpoint",
    "save_merged",
    "unpatch",
    "unwrap",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "hosts":  # for `fsdpfix.hosts.verl` after a plain `import fsdpfix`
        return importlib.import_module(".hosts", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})

"""LoRA and other PEFT adapters under PyTorch FSDP, equal to one unsharded process."""

import importlib
from typing import Any

from .errors import FsdpFixError

__version__ = "0.1.0"

_HOMES = {
    "planning": "Plan plan_sharding",
    "wrap": "apply_fsdp2 apply_fsdp1 get_fsdp_wrap_policy fsdp_auto_wrap_policy",
    "compat": "purge_fsdp fsdp_handles fsdp_version",
    "unwrap": "get_attr has_attr call_method",
    "runtime": "gathered clip_grad_norm_",
    "weights": "from_pretrained adapter_state_dict save_adapter load_adapter "
    "iter_merged_weights save_merged save_checkpoint load_checkpoint",
    "hosts": "patch unpatch",
    "checking": "verify",
}
try:
    from .unwrap import unwrap
except ImportError:
    pass


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(name)

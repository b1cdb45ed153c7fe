"""LoRA and other PEFT adapters under PyTorch FSDP, equal to one unsharded process."""

from .checking import verify
from .compat import fsdp_handles, fsdp_version, purge_fsdp
from .compat.unpickling import add_safe_globals
from .errors import FsdpFixError
from .hosts import patch, unpatch
from .planning import Plan, plan_sharding
from .runtime import clip_grad_norm_, gathered
from .unwrap import call_method, get_attr, has_attr, unwrap
from .weights import (
    adapter_state_dict,
    from_pretrained,
    iter_merged_weights,
    load_adapter,
    load_checkpoint,
    save_adapter,
    save_checkpoint,
    save_merged,
)
from .wrap import apply_fsdp1, apply_fsdp2, fsdp_auto_wrap_policy, get_fsdp_wrap_policy

__version__ = "0.1.0"

__all__ = [
    "FsdpFixError",
    "Plan",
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

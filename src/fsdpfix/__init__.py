"""LoRA and other PEFT adapters under PyTorch FSDP, equal to one unsharded process."""

from .compat import fsdp_version, purge_fsdp
from .errors import FsdpFixError
from .planning import Plan, plan_sharding
from .runtime import clip_grad_norm_, gathered
from .wrap import apply_fsdp2

__version__ = "0.1.0"

__all__ = [
    "FsdpFixError",
    "Plan",
    "apply_fsdp2",
    "clip_grad_norm_",
    "fsdp_version",
    "gathered",
    "plan_sharding",
    "purge_fsdp",
]

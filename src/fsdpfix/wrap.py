"""The public calls that shard a model."""

from .fsdp1.apply import apply_fsdp1
from .fsdp1.policy import fsdp_auto_wrap_policy, get_fsdp_wrap_policy
from .fsdp2.apply import apply_fsdp2

__all__ = ["apply_fsdp1", "apply_fsdp2", "fsdp_auto_wrap_policy", "get_fsdp_wrap_policy"]

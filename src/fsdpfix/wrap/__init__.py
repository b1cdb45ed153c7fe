"""Carrying out a `Plan` with FSDP1 or FSDP2."""

from .fsdp1 import apply_fsdp1
from .fsdp2 import apply_fsdp2
from .policy import fsdp_auto_wrap_policy, get_fsdp_wrap_policy

__all__ = ["apply_fsdp1", "apply_fsdp2", "fsdp_auto_wrap_policy", "get_fsdp_wrap_policy"]

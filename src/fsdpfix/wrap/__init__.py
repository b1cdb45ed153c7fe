"""Carrying out a `Plan` with FSDP1 or FSDP2."""

from .fsdp2 import apply_fsdp2

__all__ = ["apply_fsdp2"]

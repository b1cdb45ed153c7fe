"""The only layer that touches torch's private names or depends on its version."""

from .detect import fsdp_handles, fsdp_version, purge_fsdp

__all__ = ["fsdp_handles", "fsdp_version", "purge_fsdp"]

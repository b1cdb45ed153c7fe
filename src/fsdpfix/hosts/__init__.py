"""Putting fsdpfix's helpers in the place of a framework's own."""

from .patching import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]

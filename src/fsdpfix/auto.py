"""Importing this module calls `fsdpfix.patch()`, for hosts that take only a module's name."""

from .hosts import patch

patch()

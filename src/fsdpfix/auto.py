"""Importing this module calls `fsdpfix.patch()`, for settings that take only a module's name."""

from .hosts import patch

patch()

"""Patching training frameworks, called hosts, so that they shard and save through fsdpfix."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .patching import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, because `fsdpfix run` imports this package and needs none of the patches.
    if name == "verl":
        return importlib.import_module(".verl", __name__)
    if name in __all__:
        return getattr(importlib.import_module(".patching", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

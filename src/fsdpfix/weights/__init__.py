"""Weights in and out of a sharded model: load, save, merge and resume."""

from . import host_saving as _host_saving  # noqa: F401 (it registers itself)
from .adapter_loading import load_adapter
from .adapters import adapter_state_dict, save_adapter
from .checkpoints import load_checkpoint, save_checkpoint
from .merging import iter_merged_weights, save_merged
from .pretrained import from_pretrained

__all__ = [
    "adapter_state_dict",
    "from_pretrained",
    "iter_merged_weights",
    "load_adapter",
    "load_checkpoint",
    "save_adapter",
    "save_checkpoint",
    "save_merged",
]

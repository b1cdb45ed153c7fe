"""Weights in and out of a sharded model: load, save, merge and resume."""

from .adapters import adapter_state_dict
from .merging import iter_merged_weights

__all__ = ["adapter_state_dict", "iter_merged_weights"]

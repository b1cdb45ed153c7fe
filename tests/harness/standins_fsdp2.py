"""What torch 2.4 to 2.6 need to run FSDP2 on CPU. FSDP itself is never replaced."""

import contextlib
import importlib

import torch

from .ranks import BACKEND
from .standins import idle_streams


def install():
    if BACKEND == "gloo" and (2, 4) <= torch.__version__ < (2, 7):
        idle_streams(torch.cpu)
        idle_streams(torch.cuda)
        _keep_version_counters()


def _keep_version_counters():
    """On CUDA, the copy out of an all-gather leaves autograd's version counters alone."""
    split = torch.split_with_sizes_copy

    def quietly(*args, out, **kwargs):
        return split(*args, out=[tensor.data for tensor in out], **kwargs)

    torch.split_with_sizes_copy = quietly
    for home in ("fsdp._fully_shard", "_composable.fsdp"):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"torch.distributed.{home}._fsdp_collectives")
            if hasattr(torch.ops.fsdp, "split_with_sizes_copy"):
                module.torch.ops.fsdp.split_with_sizes_copy = quietly

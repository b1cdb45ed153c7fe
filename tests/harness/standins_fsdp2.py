"""What torch 2.4 to 2.6 need to run FSDP2 on CPU. FSDP itself is never replaced."""

import contextlib
import importlib
from unittest import mock

import torch

from .ranks import BACKEND
from .standins import idle_streams


def install():
    if BACKEND == "gloo" and (2, 4) <= torch.__version__ < (2, 7):
        idle_streams(torch.cpu)
        idle_streams(torch.cuda)
        _keep_version_counters()
        _waive_cuda_check()


def _keep_version_counters():
    """On CUDA, the copy out of an all-gather leaves autograd's version counters alone."""
    importlib.import_module("torch._inductor.decomposition")  # it needs the real operator
    split = torch.split_with_sizes_copy

    def quietly(*args, out, **kwargs):
        return split(*args, out=[tensor.data for tensor in out], **kwargs)

    torch.split_with_sizes_copy = quietly
    for home in ("fsdp._fully_shard", "_composable.fsdp"):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"torch.distributed.{home}._fsdp_collectives")
            if hasattr(torch.ops.fsdp, "split_with_sizes_copy"):
                module.torch.ops.fsdp.split_with_sizes_copy = quietly


def _waive_cuda_check():
    """torch 2.5 alone asks whether CUDA is there before it makes its streams."""
    if (2, 5) <= torch.__version__ < (2, 6):
        from torch.distributed._composable.fsdp._fsdp_param_group import FSDPCommContext

        pretend = mock.patch("torch.cuda.is_available", lambda: True)
        FSDPCommContext.lazy_init = pretend(FSDPCommContext.lazy_init)

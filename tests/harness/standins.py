"""What old torch needs to run FSDP on CPU. FSDP itself is never replaced."""

import contextlib
import importlib

import torch

from .ranks import BACKEND


class _Idle:
    """A stream or an event on a device that has neither."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return _Idle()

    def query(self):
        return True

    wait_stream = wait_event = record = wait = synchronize = __init__


def install():
    if BACKEND == "gloo" and (2, 4) <= torch.__version__ < (2, 7):
        _idle_streams(torch.cpu)
        _idle_streams(torch.cuda)
        _keep_version_counters()


def _idle_streams(module):
    importlib.import_module("torch._dynamo")  # it inspects the real classes when imported
    module.Stream = module.Event = module.current_stream = _Idle
    module.stream = lambda stream: contextlib.nullcontext()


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

"""What old torch needs to run FSDP on CPU. FSDP itself is never replaced."""

import contextlib
import functools
import importlib
import sys

import torch
import torch.distributed as dist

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


def idle_streams(module):
    importlib.import_module("torch._dynamo")  # it inspects the real classes when imported
    module.Stream = module.Event = module.current_stream = _Idle
    module.stream = lambda stream: contextlib.nullcontext()


def install():
    """Stand-ins for FSDP1. Those for FSDP2 are in `standins_fsdp2`."""
    if BACKEND != "gloo" or torch.__version__ >= (2, 2):
        return
    dist.all_gather_into_tensor, dist.reduce_scatter_tensor = _all_gather, _reduce_scatter
    dist.all_gather = functools.partial(_as_bytes, dist.all_gather)
    idle_streams(torch.cpu)
    if torch.__version__ < (2, 1):
        _compute_on_cpu()


def _as_bytes(all_gather, parts, shard, group=None, async_op=False):
    """gloo has no bf16."""
    shard, *parts = (each.view(-1).view(torch.uint8) for each in (shard, *parts))
    return all_gather(parts, shard, group, async_op)


def _all_gather(output, shard, group=None, async_op=False):
    parts = output.view(-1).chunk(dist.get_world_size(group))
    return dist.all_gather(list(parts), shard, group, async_op)


def _reduce_scatter(output, full, op=dist.ReduceOp.SUM, group=None, async_op=False):
    total = full.to(torch.promote_types(full.dtype, torch.float32), copy=True)
    dist.all_reduce(total, op, group)
    output.copy_(total.chunk(dist.get_world_size(group))[dist.get_rank(group)])


class _SeenByFsdp:
    """`torch` or `torch.cuda` as FSDP's own modules see it. Other libraries see no GPU."""

    def __init__(self, real, **changes):
        self._real = real
        vars(self).update(changes)

    def __getattr__(self, name):
        return getattr(self._real, name)


def _compute_on_cpu():
    """FSDP in torch 2.0 knows only CUDA."""
    from torch.distributed.fsdp import _init_utils, _runtime_utils

    cuda = _SeenByFsdp(torch.cuda, is_available=lambda: True, synchronize=lambda: None)
    idle_streams(cuda)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.fsdp."):
            module.torch = _SeenByFsdp(torch, cuda=cuda)
            module._no_dispatch_record_stream = lambda tensor, stream: None
    _init_utils._get_compute_device = lambda *args: torch.device("cpu")
    _runtime_utils._to_kwargs = lambda args, kwargs, *device: ((args,), (kwargs,))

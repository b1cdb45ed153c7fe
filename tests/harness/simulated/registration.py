"""Make the device and its backend known to torch, in this process."""

import ctypes

import torch
import torch.distributed as dist

from . import events, module, standins
from .building import build

BACKEND = "simccl"
_native = None


def start():
    """Register the device. From here on it is torch's accelerator, and there is no way back.

    As with CUDA, a process that has started it cannot fork ranks that use it.
    """
    global _native
    if is_started():
        return
    _native = ctypes.CDLL(str(build()))
    for count in _native.sim_used, _native.sim_peak, _native.sim_read_peak:
        count.restype = ctypes.c_int64
    module.native = _native
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _native.sim_start(events.report)
    # gloo sends, but the group takes only this device's tensors, as NCCL's takes only CUDA's.
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["sim"])
    standins.install()


def is_started():
    return _native is not None


def device():
    return torch.device("sim", 0)


def used():
    """The bytes of device memory in use."""
    return _native.sim_used()


def limit(size):
    """Give the device this many bytes in all. Without a limit, it reports none as free."""
    module.capacity = int(size)
    _native.sim_set_limit(ctypes.c_int64(int(size)))


def peak():
    """The most bytes that were in use at once since the last call."""
    return _native.sim_peak()

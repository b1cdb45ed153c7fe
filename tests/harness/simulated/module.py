"""`torch.sim`: what torch and FSDP look for in a device's module, named as in `torch.cuda`."""

import contextlib

import torch


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _nothing_to_do(*args):
    pass


_lazy_init = empty_cache = _nothing_to_do


# Each process sees one device.


def device_count():
    return 1


def current_device():
    return 0


def device(index):
    return contextlib.nullcontext()


set_device = _nothing_to_do


# Memory. Nothing is cached, so what is reserved is what is allocated.

native, capacity = None, 0  # `registration` sets both


def mem_get_info(device=None):
    return max(capacity - native.sim_used(), 0), capacity


def memory_stats(device=None):
    counts = {"current": native.sim_used(), "peak": native.sim_read_peak()}
    kinds = "allocated", "reserved"
    return {f"{kind}_bytes.all.{key}": n for kind in kinds for key, n in counts.items()}


def reset_peak_memory_stats(device=None):
    native.sim_peak()


# Kernels run on the CPU, and draw from its generator.


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


manual_seed = manual_seed_all = _nothing_to_do


# Streams and events are torch's generic ones, which reach `csrc/streams.cpp`.


def Stream(device=None, priority=0):
    return torch.Stream("sim:0")


def Event(**options):
    return torch.Event("sim:0")


def current_stream(device=None):
    return torch.accelerator.current_stream()


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    torch.accelerator.set_stream(chosen or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def synchronize(device=None):
    torch.accelerator.synchronize()

"""All that differs between a GPU and the simulated device. The checks are the same on both."""

import os

import torch
import torch.distributed as dist
from harness import simulated
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from .results import CannotRun
from .table import FAKE_WORLD, Group


class Device:
    type: str
    native_backend: str
    shared_backend: str  # one that lets two ranks use the same device

    @property
    def where(self):
        return torch.device(self.type, 0)

    @property
    def api(self):
        return getattr(torch, self.type)

    def join(self, group, rank=0, folder=None):
        if group is Group.FAKE:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=FAKE_WORLD)
        elif group is not Group.NONE:
            backend = self.native_backend if group is Group.NATIVE else self.shared_backend
            store = f"file://{folder}/store"
            dist.init_process_group(backend, store, rank=rank, world_size=group.processes)

    def mesh(self):
        # `init_device_mesh` would swap a gloo group for one with NCCL, on torch 2.6.
        return DeviceMesh.from_group(dist.group.WORLD, self.type)


class Cuda(Device):
    type, native_backend, shared_backend = "cuda", "nccl", "gloo"
    is_real = True

    def __init__(self):
        if not torch.cuda.is_available():
            built = torch.backends.cuda.is_built()
            why = "finds no GPU that it can use" if built else "was built without CUDA"
            raise CannotRun(f"no GPU: torch {torch.__version__} {why}")
        if torch.__version__ < (2, 6):
            raise CannotRun(f"the checks need torch 2.6, and this is {torch.__version__}")
        torch.cuda.set_device(0)

    def describe(self):
        card = torch.cuda.get_device_properties(0)
        return f"{card.name}, {card.total_memory / 2**30:.0f} GiB"

    def has_bf16(self):
        return torch.cuda.is_bf16_supported()

    def peak_during(self, action):
        """The most bytes that `action` had allocated at once."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before

    def races_in(self, action):
        """Whether the sanitizer objects to `action`. It prints its report, and stops the action."""
        if "TORCH_CUDA_SANITIZER" not in os.environ:
            raise CannotRun("TORCH_CUDA_SANITIZER was not set when torch was imported")
        from torch.cuda._sanitizer import CUDASanitizerErrors

        try:
            action()
        except CUDASanitizerErrors:
            return True
        return False

    def finish(self):
        torch.cuda.synchronize()  # a kernel's error is raised only now


class Simulated(Device):
    type = "sim"
    native_backend = shared_backend = simulated.BACKEND
    is_real = False

    def __init__(self):
        if reason := simulated.why_unavailable():
            raise CannotRun(reason)
        simulated.start()
        dist.Backend.backend_capability["fake"].append(self.type)
        # bitsandbytes would spend minutes compiling its kernels for a device that it does not know.
        torch.compiler.set_stance("force_eager")

    def describe(self):
        return "the simulated device"

    def has_bf16(self):
        return True

    def peak_during(self, action):
        simulated.peak()
        before = simulated.used()
        action()
        return simulated.peak() - before

    def races_in(self, action):
        simulated.require_no_hazard()  # from before
        action()
        hazards = simulated.take("race", "reuse")
        for hazard in hazards:
            print(*hazard)
        return bool(hazards)

    def finish(self):
        simulated.require_no_hazard()


DEVICES = {"cuda": Cuda, "sim": Simulated}

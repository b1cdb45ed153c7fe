"""What torch and other libraries do for CUDA by name, done for this device."""

import importlib
import sys
from importlib.util import find_spec

import torch

_operators = None  # its kernels last as long as it does


def install():
    global _operators
    _operators = torch.library.Library("aten", "IMPL")
    for key in "PrivateUse1", "AutogradPrivateUse1":
        _operators.impl("_has_compatible_shallow_copy_type", _can_assign_data, key)
    _operators.impl("histc", _histc, "PrivateUse1")
    if find_spec("kernels"):
        _pass_kernels_check()
    if find_spec("safetensors"):
        _load_safetensors_through_cpu()


def _can_assign_data(tensor, value):
    """Let `cpu_tensor.data = device_tensor` work."""
    return tensor.is_meta == value.is_meta


def _histc(values, *args):
    """transformers counts each expert's tokens in integers, which the CPU's kernel refuses."""
    counts = values.new_empty(0, dtype=torch.float64)
    return torch.histc(values.double(), *args, out=counts).to(values.dtype)


def _pass_kernels_check():
    """transformers' loader asks the package `kernels`, which knows only real devices."""
    importlib.import_module("kernels")
    for name, module in list(sys.modules.items()):
        if name.startswith("kernels") and hasattr(module, "_validate_device_type"):
            module._validate_device_type = lambda device_type: None


def _load_safetensors_through_cpu():
    """PEFT reads an adapter straight onto the accelerator, and safetensors refuses this one."""
    module = importlib.import_module("safetensors.torch")
    safe_open = module.safe_open

    def open_for_any_device(filename, framework, device="cpu", **options):
        if str(device).startswith("sim"):
            return _FileForDevice(safe_open(filename, framework, "cpu", **options), device)
        return safe_open(filename, framework, device, **options)

    module.safe_open = open_for_any_device


class _FileForDevice:
    """As much of an open file as `load_file` uses."""

    def __init__(self, file, device):
        self.file, self.device = file, device
        self.keys = self.offset_keys = file.keys

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self.file.__exit__(*exception)

    def get_tensor(self, key):
        return self.file.get_tensor(key).to(self.device)

    def get_tensors(self):
        return {key: self.get_tensor(key) for key in self.keys()}

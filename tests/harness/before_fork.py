"""Keep the test process from starting CUDA, which the ranks that it forks could then not use."""

import functools
import os
import sys
from importlib.machinery import PathFinder

import pytest
import torch

# Importing either starts CUDA, and transformers and PEFT import them if they are there.
_START_CUDA = ("bitsandbytes", "torchao")
_REMEMBER_WHAT_IS_INSTALLED = ("peft.import_utils", "transformers.utils.import_utils")


def install():
    """Call it before anything imports PEFT or transformers."""
    if not torch.cuda.device_count():
        return
    sys.modules.update(dict.fromkeys(_START_CUDA))
    os.register_at_fork(after_in_child=_reveal)
    _only_after_a_fork(torch.cuda, "_lazy_init", "This starts CUDA")
    _only_after_a_fork(torch.autograd, "backward", "A backward pass starts CUDA's threads")


def is_installed(package):
    """Without importing it, and even while it is hidden."""
    return PathFinder.find_spec(package) is not None


def _reveal():
    if not (hidden := [name for name in _START_CUDA if sys.modules.get(name, True) is None]):
        return
    for name in hidden:
        del sys.modules[name]
    for module in filter(None, map(sys.modules.get, _REMEMBER_WHAT_IS_INSTALLED)):
        for function in list(vars(module).values()):
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def _only_after_a_fork(module, name, harm):
    """Fail the test that does the harm, rather than every later one."""
    function, test_process = getattr(module, name), os.getpid()

    @functools.wraps(function)
    def guarded(*args, **kwargs):
        if os.getpid() == test_process:
            pytest.fail(f"{harm} in the test process. Do it inside run_ranks or run_alone.")
        return function(*args, **kwargs)

    setattr(module, name, guarded)

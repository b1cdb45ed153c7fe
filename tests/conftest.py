import contextlib
import gc
import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
os.environ["USE_HUB_KERNELS"] = "0"  # on a GPU, transformers would download them
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for CUDA must not start it before a fork

import pytest
import torch
from harness import BACKEND, before_fork, simulated, standins, standins_fsdp2
from harness.ranks import DEVICE_REQUIRED
from hypothesis import settings

# Ranks are forked, and a thread pool does not survive that.
torch.set_num_threads(1)
before_fork.install()
standins.install()
standins_fsdp2.install()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"torch {torch.__version__}, ranks over {BACKEND}"


def pytest_itemcollected(item):
    if item.get_closest_marker("extra"):
        item.add_marker("slow")
    if item.get_closest_marker("simulated"):
        item.add_marker("device")
        # Where the device is required, the test runs, and `run_ranks` fails with the reason.
        if (reason := simulated.why_unavailable()) and not DEVICE_REQUIRED:
            item.add_marker(pytest.mark.skip(reason))
    if BACKEND == "sim" and (mark := item.get_closest_marker("device")):
        is_slow = item.get_closest_marker("slow") is not None
        if {False: False, True: True, "if slow": is_slow}[mark.kwargs.get("extra", False)]:
            item.add_marker("extra")


def pytest_collection_finish():
    with contextlib.suppress(ImportError):  # transformers 5
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        # PEFT asks for this table. Building it would be nearly half of each forked rank's work.
        get_checkpoint_conversion_mapping("llama")
    gc.freeze()  # or each forked rank walks, and so copies, all that was imported

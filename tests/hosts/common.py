"""What the tests of several hosts share."""

import contextlib
import importlib.metadata
import io
import logging
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import RankError, device, run_ranks
from packaging.version import Version

import fsdpfix
from fsdpfix.compat import tensors

EXAMPLES = Path(__file__).parents[2] / "examples" / "hosts"
SILENT = "a wrong result, with no error"


def version(package):
    return Version(importlib.metadata.version(package)).release


@contextlib.contextmanager
def said():
    """Yield a list that gets fsdpfix's lines on stderr, with logging as a fresh process has it."""
    logging.root.handlers.clear()
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        yield lines
    lines += [line for line in stream.getvalue().splitlines() if "fsdpfix: " in line]


def trainables(model):
    """Whole copies of the adapter's weights, under their names in the unwrapped model."""
    if fsdpfix.fsdp_version(model) == 1:
        with model.summon_full_params(model, writeback=False):
            return trainables(model.module)
    return {
        _clean(name): tensors.full_tensor(param)
        if tensors.is_dtensor(param)
        else param.detach().clone()
        for name, param in model.named_parameters()
        if any(part in name for part in ("lora_", "modules_to_save", "prompt_encoder"))
    }


def _clean(name):
    for wrapper in ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."):
        name = name.replace(wrapper, "")
    return name


def distance(got, want, start):
    """How far `got` is from `want`, as a share of the way from `start` to `want`."""
    assert got.keys() == want.keys() and want

    def gap(a, b):
        return torch.cat([(a[key].double() - b[key].double()).flatten() for key in want]).norm()

    assert gap(want, start) > 0, "the oracle did not train"
    return (gap(got, want) / gap(want, start)).nan_to_num(torch.inf).item()


def assert_stock_fault(fault, is_right):
    """An unpatched run must fail as expected, so that we learn when a host mends it.

    `fault` is `SILENT`, for a wrong result with no error, or a pattern of the error.
    """
    if fault == SILENT:
        assert not is_right(), "the unpatched run is right"
        return
    with pytest.raises(RankError, match=fault):
        is_right()


def units(model):
    return [module for module in model.modules() if fsdpfix.fsdp_version(module)]


def let_accelerate_shard():
    """accelerate uses FSDP only on accelerators that it knows. On CPU it silently takes DDP."""
    from accelerate import DistributedType, PartialState
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    if device().type == "cpu":
        # A full state dict moves each unit to CPU and frees the original: here, the same one.
        FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()
    PartialState(cpu=device().type != "cuda")
    PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU, device=device())


def make_accelerator(mixed_precision="no", **options):
    import accelerate

    os.environ.update(ACCELERATE_USE_FSDP="true", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    let_accelerate_shard()
    options = {
        "auto_wrap_policy": "transformer_based_wrap",
        "cpu_ram_efficient_loading": False,
        **options,
    }
    if options.get("fsdp_version") == 1:
        options = {"use_orig_params": True, "sync_module_states": False, **options}
    else:
        options = {"fsdp_version": 2, "reshard_after_forward": True, **options}
    plugin = accelerate.FullyShardedDataParallelPlugin(**options)
    return accelerate.Accelerator(fsdp_plugin=plugin, mixed_precision=mixed_precision)


def make_gloo_average():
    """For unpatched runs: before torch 2.9, gloo's reduce-scatter sums when asked to average."""
    if version("torch") >= (2, 9):
        return
    scatter = dist.reduce_scatter_tensor

    def average(output, input, op=dist.ReduceOp.SUM, group=None, *more, **options):
        if op != dist.ReduceOp.AVG:
            return scatter(output, input, op, group, *more, **options)
        return scatter(output, input / dist.get_world_size(group), group=group, **options)

    dist.reduce_scatter_tensor = average


def run_example(name, folder, before=lambda: None):
    """Run a script of examples/hosts on two ranks. Return what the first printed."""

    def run(rank):
        os.chdir(folder)
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        sys.path.insert(0, str(EXAMPLES))
        if device().type == "sim":  # the examples know only CPU and CUDA
            let_accelerate_shard()
            importlib.import_module("tiny").ON_CPU = False
        before()
        # As the main module, so that `patch` rebinds what the script has imported.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names = runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
        assert units(names["trainer"].model if "trainer" in names else names["model"])
        return printed.getvalue()

    return run_ranks(run)[0]

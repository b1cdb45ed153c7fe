"""The ways of running LoRA on several ranks that the benchmarks compare."""

import importlib
import os

import torch
import torch.distributed as dist
from harness import device, stock
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy

import fsdpfix


def _mesh():
    return {"mesh": init_device_mesh(device().type, (dist.get_world_size(),))}


def _verl(model):
    from verl.utils.fsdp_utils import apply_fsdp2

    apply_fsdp2(model, {**_mesh(), "mp_policy": MixedPrecisionPolicy()}, {})
    return model


def _accelerate(model):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils.fsdp_utils import fsdp2_prepare_model

    # The ranks have met already; accelerate only wants to see that they are on one machine.
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(ACCELERATE_USE_CPU=str(device().type == "cpu"), OMP_NUM_THREADS="1")
    # On CPU accelerate would fall back to DDP, so hand its FSDP2 code the plugin directly.
    accelerator = Accelerator()
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    return fsdp2_prepare_model(accelerator, model)


def _peft_policy(model):
    from peft.utils.other import fsdp_auto_wrap_policy

    policy = fsdp_auto_wrap_policy(model)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device())


def _half_resident(model):
    frozen = sum(p.numel() * p.element_size() for p in model.parameters() if not p.requires_grad)
    return fsdpfix.apply_fsdp2(model, _mesh(), resident=frozen // 2)


LAYOUTS = {
    "a unit per adapter matrix": lambda model: stock.per_matrix(model, _mesh()),
    "verl": _verl,
    "accelerate": _accelerate,
    "per block, not resharded": lambda model: stock.per_block(
        model, {**_mesh(), "reshard_after_forward": False}
    ),
    "FSDP1, PEFT's policy": _peft_policy,
    "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(model.to(device())),
    "fsdpfix": lambda model: fsdpfix.apply_fsdp2(model, _mesh()),
    "fsdpfix, half resident": _half_resident,
    "fsdpfix, resident": lambda model: fsdpfix.apply_fsdp2(model, _mesh(), resident=True),
    "fsdpfix, FSDP1": lambda model: fsdpfix.apply_fsdp1(model, {"device_id": device()}),
}


def available():
    """The layouts that can run here. verl's needs verl."""
    try:
        importlib.import_module("verl.utils.fsdp_utils")
    except ImportError as error:
        print(f"verl is skipped: {error}")
        return {name: shard for name, shard in LAYOUTS.items() if name != "verl"}
    return LAYOUTS

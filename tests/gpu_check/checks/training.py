"""Sharded training equals one unsharded process."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy

from .. import models, oracle
from ..results import CannotRun, require


def _report(gaps):
    return f"within {max(gaps):.1g} of one process's update, resident or not"


def plain_and_resident(device):
    shards = (oracle.shard(device, models.lora(), resident) for resident in (False, True))
    return _report([oracle.require_equal(device, model, models.lora()) for model in shards])


def one_rank(device):
    # FSDP2 skips its collectives when there is one rank. This one makes sure that NCCL starts.
    sent = torch.arange(4.0, device=device.where)
    dist.all_gather([received := torch.zeros_like(sent)], sent)
    require(torch.equal(received, sent), f"{dist.get_backend()} delivered {received.tolist()}")
    return f"over {dist.get_backend()}, {plain_and_resident(device)}"


def pinned_offload(device):
    gaps = []
    for resident in False, True:
        policy = CPUOffloadPolicy(pin_memory=True)
        model = oracle.shard(device, models.lora(), resident, offload_policy=policy)
        gaps.append(oracle.require_equal(device, model, models.lora()))
        for name, param in model.named_parameters():
            require(param.to_local().is_pinned(), f"{name} is not in pinned memory")
    return f"the shards stay pinned; {_report(gaps)}"


def bf16(device):
    """A bf16 base with fp32 adapters, as PEFT makes it, with and without a bf16 policy."""
    if not device.has_bf16():
        raise CannotRun("this device has no bf16")

    def build():
        return models.lora(models.llama().bfloat16())

    gaps = []
    for resident, param_dtype in (False, torch.bfloat16), (True, torch.bfloat16), (False, None):
        model = oracle.shard(device, build(), resident, param_dtype)
        gaps.append(oracle.require_equal(device, model, build(), torch.bfloat16, param_dtype))
    return _report(gaps)

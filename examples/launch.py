"""What the examples share: joining the ranks that torchrun started."""

import os

import torch
import torch.distributed as dist


def join_ranks():
    """Return this rank's device: a GPU if the machine has one for each rank, else the CPU."""
    if not dist.is_initialized():
        enough = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if enough else "gloo")
    if dist.get_backend() == "gloo":
        return torch.device("cpu")
    # torch.accelerator came in torch 2.6.
    kind = torch.accelerator.current_accelerator().type if hasattr(torch, "accelerator") else "cuda"
    api = getattr(torch, kind)
    api.set_device(int(os.environ["LOCAL_RANK"]) % api.device_count())
    return torch.device(kind, api.current_device())

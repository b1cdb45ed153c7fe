"""Swap new weights into an FSDP1 model after an evaluation.

torchrun --standalone --nproc-per-node 2 examples/purge.py
"""

import torch
import torch.distributed as dist
from launch import join_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdpfix

device = join_ranks()
layer = nn.Linear(4, 1, bias=False)
nn.init.ones_(layer.weight)
model, ones = FSDP(layer, device_id=device), torch.ones(4, device=device)

with torch.no_grad():
    before = model(ones).item()  # FSDP1 keeps the root gathered, for a backward that never comes
    for shard in model.parameters():
        shard.mul_(2)  # as an EMA swap, or loading a local state dict, would
    stale = model(ones).item()
    fsdpfix.purge_fsdp(model)
    fresh = model(ones).item()

if dist.get_rank() == 0:
    print(f"before: {before}, with doubled weights: {stale}, after purge_fsdp: {fresh}")
dist.destroy_process_group()

"""Read attributes and call a second forward method through DDP.

torchrun --standalone --nproc-per-node 2 examples/unwrap.py
"""

import torch
import torch.distributed as dist
from launch import join_ranks
from torch import nn

import fsdpfix


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.peft_type = None
        self.head = nn.Linear(1, 1, bias=False)

    def forward_hydra(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x)


device = join_ranks()
model = nn.parallel.DistributedDataParallel(Policy().to(device))
policy, x = fsdpfix.unwrap(model), torch.tensor([1.0 + dist.get_rank()], device=device)

policy.forward_hydra(x).backward()  # DDP does not hear of this call
alone = policy.head.weight.grad.item()
model.zero_grad()
fsdpfix.call_method(model, "forward_hydra", x).backward()
averaged = policy.head.weight.grad.item()

if dist.get_rank() == 0:
    print(f"hasattr: {hasattr(model, 'head')}, has_attr: {fsdpfix.has_attr(model, 'head')}")
    print(f"peft_type: {fsdpfix.get_attr(model, 'peft_type', 'missing')}")
    print(f"gradient of the inner call: {alone}, through call_method: {averaged}")
dist.destroy_process_group()

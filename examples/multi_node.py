"""LoRA on several machines, each of which holds one sharded copy of the model.

Start one torchrun on each machine, as docs/parallel.md shows, with the arguments MODEL and OUTPUT.
Random tokens stand in for your data.
"""

import os
import sys

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fsdpfix

source, output = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")

# Each machine holds one copy of the model, so only gradients cross the network.
per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
shape = (dist.get_world_size() // per_machine, per_machine)
mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))

lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
model = fsdpfix.from_pretrained(source, adapter=lora, fsdp_kwargs={"mesh": mesh}).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

data = torch.Generator().manual_seed(dist.get_rank())
for step in range(10):
    tokens = torch.randint(model.config.vocab_size, (2, 32), generator=data).to(device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    fsdpfix.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

fsdpfix.save_adapter(model, output)
dist.destroy_process_group()

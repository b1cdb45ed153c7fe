"""accelerate under FSDP2, with the frozen weights kept gathered between steps.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_accelerate.py
"""

import tiny
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin

import fsdpfix

fsdpfix.patch("accelerate", resident=True)  # the one line

tiny.let_accelerate_shard()
accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
model = tiny.lora_llama()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
model, optimizer = accelerator.prepare(model, optimizer)

ids = tiny.tokens(4, seed=accelerator.process_index).to(accelerator.device)
for step in range(4):
    loss = model(input_ids=ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.3f}")

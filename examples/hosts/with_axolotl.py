"""axolotl's sharding under FSDP2. A real job needs no script: `fsdpfix run -- axolotl train ...`.

fsdpfix run -- torchrun --standalone --nproc-per-node 2 examples/hosts/with_axolotl.py
"""

import tiny
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from axolotl.monkeypatch.accelerate.fsdp2 import patch_accelerate_fsdp2

patch_accelerate_fsdp2()  # as `axolotl train` does before it loads the model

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

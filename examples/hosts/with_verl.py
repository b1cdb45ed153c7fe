"""verl's sharding and weight sync, called in the order in which its workers call them.

A real run needs no code: add `actor_rollout_ref.model.external_lib=fsdpfix.auto` to its command.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_verl.py
"""

import tiny
import torch
from verl.utils.fsdp_utils import apply_fsdp2, collect_lora_params
from verl.utils.import_utils import import_external_libs

import_external_libs("fsdpfix.auto")  # what verl does with `model.external_lib`

device, model = tiny.join_ranks(), tiny.lora_llama()
apply_fsdp2(model, {"reshard_after_forward": True}, {"wrap_policy": {}})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
ids = tiny.tokens(4, seed=torch.distributed.get_rank()).to(device)
model(input_ids=ids, labels=ids).loss.backward()
optimizer.step()

adapter = collect_lora_params(model, layered_summon=True, base_sync_done=True)
print(f"{len(adapter)} adapter tensors for the rollout engine")

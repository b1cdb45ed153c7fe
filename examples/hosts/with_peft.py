"""PEFT's FSDP1 policy on a model that hints at a class which it lacks, as Donut does.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_peft.py
"""

import tiny
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel

import fsdpfix

fsdpfix.patch("peft")  # the one line; it also rebinds the name imported above

device, model = tiny.join_ranks(), tiny.lora_llama()
vars(model.get_base_model())["_no_split_modules"] = ["LlamaDecoderLayer", "AbsentLayer"]
policy = fsdp_auto_wrap_policy(model)
model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
ids = tiny.tokens(4).to(device)
print(f"loss {model(input_ids=ids, labels=ids).loss.item():.3f}")

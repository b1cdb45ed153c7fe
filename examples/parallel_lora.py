"""LoRA on a mixture of experts, with FSDP, expert parallelism and tensor parallelism.

torchrun --standalone --nproc-per-node 4 examples/parallel_lora.py --ep 2 --tp 2

It takes a GPU for each rank, or the CPU on a machine with none. If there are too few GPUs, hide
them with CUDA_VISIBLE_DEVICES="". Without --model, it makes up a tiny model that needs no download.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from launch import join_ranks
from peft import LoraConfig
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

import fsdpfix

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", help="a hub name or a folder, such as Qwen/Qwen3-30B-A3B")
parser.add_argument("--ep", type=int, default=2, help="ranks that share out the experts")
parser.add_argument("--tp", type=int, default=1, help="ranks that split each attention layer")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", type=Path, default=Path("out/parallel"))
args = parser.parse_args()

device = join_ranks()
rank, ranks = dist.get_rank(), dist.get_world_size()
if min(args.ep, args.tp) < 1 or ranks % args.ep or ranks % args.tp:
    parser.error(f"--ep and --tp must divide the {ranks} ranks")
torch.manual_seed(0)

if args.model is None:
    args.model = args.out / "base"
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_experts": 8, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=256, initializer_range=0.1, **sizes)
    Qwen3MoeForCausalLM(config).save_pretrained(args.model)  # only the first rank writes
    dist.barrier()

adapter = LoraConfig(
    r=8,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
)
# The ranks are fsdp_size x tp_size. The experts are shared out among those same ranks.
layout = DistributedConfig(fsdp_size=ranks // args.tp, tp_size=args.tp, ep_size=args.ep)
model = fsdpfix.from_pretrained(args.model, adapter=adapter, distributed_config=layout)
trainable = [param for param in model.parameters() if param.requires_grad]
optimizer = torch.optim.AdamW(trainable, lr=3e-3)

# Random tokens stand in for your data. The ranks of a tensor-parallel group need the same batch,
# so a DistributedSampler would get num_replicas=ranks // tp and rank=rank // tp.
data = torch.randint(256, (2 * ranks, 32), generator=torch.Generator().manual_seed(0))
ids = data[rank // args.tp :: ranks // args.tp].to(device)

for step in range(args.steps):
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    norm = fsdpfix.clip_grad_norm_(trainable, 1.0)
    optimizer.step()
    optimizer.zero_grad()

    dist.all_reduce(loss := loss.detach())
    if rank == 0:
        print(f"Step {step + 1}: loss {loss.item() / ranks:.4f}, gradient norm {norm.item():.4f}")

fsdpfix.save_adapter(model, args.out / "adapter")  # PEFT's ordinary file, with every expert
if rank == 0:
    print(f"Saved the adapter to {args.out / 'adapter'}")
dist.destroy_process_group()

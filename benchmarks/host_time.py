"""The host's time in a LoRA step, which bounds a step of short sequences on a fast device.

python benchmarks/host_time.py [--workloads dense deep experts adapters] [--device cuda]

The models are so narrow that their arithmetic is negligible. They run as the first of 8 ranks of
torch's fake process group, which sends nothing. It fails if `dense` misses a limit on CPU.
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import peft
import torch
import torch.distributed as dist
import transformers as hf
from harness import stock
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import fsdpfix

WORLD, WIDTH, VOCAB, WARM_UP = 8, 32, 64, 3
GROUP = 448  # the adapter tensors of 32 blocks
LAYOUTS = {
    "default": {},
    "replicated": {"replicate_adapters": True},
    "resident": {"resident": True},
    "both": {"replicate_adapters": True, "resident": True},
    "compile": {"compile": True},
}
# A layout, what its time is a share of, and the most that the share may be.
SHARES = [
    ("default", "per block", 0.8),
    ("replicated", "per block", 0.75),
    ("resident", "unsharded", 1.45),
    ("both", "unsharded", 1.2),
    ("compile", "per block, compiled", 0.55),
    ("compile", "unsharded, compiled", 1.4),
]


class Experts(nn.Module):
    """Each token goes to the two that the router likes best."""

    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(WIDTH, len(experts), bias=False)
        self.experts = experts

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return sum(
            self.experts[at](x) * (weights * (chosen == at)).sum(-1, keepdim=True)
            for at in chosen.unique().tolist()
        )


def llama(blocks, experts=0, adapters=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=blocks, use_cache=False, **sizes)
    base = hf.LlamaForCausalLM(config)
    for block in base.model.layers if experts else ():
        block.mlp = Experts(nn.ModuleList(type(block.mlp)(config) for _ in range(experts)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=r".*_proj"))
    for number in range(1, adapters):
        model.add_adapter(f"idle{number}", peft.LoraConfig(r=8, target_modules=r".*_proj"))
    return model


WORKLOADS = {
    "dense": lambda: llama(32),
    "deep": lambda: llama(320),
    "experts": lambda: llama(8, experts=64),
    "adapters": lambda: llama(32, adapters=30),
}


def compiled(model):
    for block in stock._blocks(model):
        block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
    return model


def stepper(model, clip, device):
    """Return a function that takes a step, and returns its seconds."""
    params = [param for param in model.parameters() if param.requires_grad]
    # Under plain FSDP2 the first `foreach` call is quadratic in its tensors: minutes for thousands.
    groups = [params[at : at + GROUP] for at in range(0, len(params), GROUP)]
    optimizer = torch.optim.AdamW([{"params": each} for each in groups], lr=0.0, foreach=True)
    ids = torch.randint(VOCAB, (2, 4), generator=torch.Generator().manual_seed(0)).to(device)
    # A device's time passes while the process waits.
    clock = time.process_time if device == "cpu" else time.perf_counter

    def step():
        start = clock()
        model(input_ids=ids, labels=ids).loss.backward()
        for group in groups:
            clip(group, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device != "cpu":
            torch.accelerator.synchronize()
        return clock() - start

    return step


def measure(build, device, rounds, compiles):
    """Each layout's seconds in each round. They take their steps in turn."""
    kwargs, clip = {"mesh": init_device_mesh(device, (WORLD,))}, nn.utils.clip_grad_norm_
    steps = {
        "unsharded": stepper(build().to(device), clip, device),
        "per block": stepper(stock.per_block(build(), kwargs), clip, device),
    }
    if compiles:
        steps["unsharded, compiled"] = stepper(compiled(build().to(device)), clip, device)
        per_block = stock.per_block(compiled(build()), kwargs)
        steps["per block, compiled"] = stepper(per_block, clip, device)
    for name, options in LAYOUTS.items():
        if compiles or "compile" not in options:
            model = fsdpfix.apply_fsdp2(build(), kwargs, **options)
            steps[name] = stepper(model, fsdpfix.clip_grad_norm_, device)
    gc.collect()
    times = [[step() for step in steps.values()] for _ in range(WARM_UP + rounds)][WARM_UP:]
    return dict(zip(steps, zip(*times, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=WORLD, store=FakeStore())
    print(f"torch {torch.__version__}, transformers {hf.__version__}, on {args.device}\n")
    missed = []
    for workload in args.workloads:
        # The experts are chosen by the data, which no graph can hold.
        times = measure(WORKLOADS[workload], args.device, args.rounds, workload != "experts")
        medians = (f"{name}: {1000 * statistics.median(each):.0f}" for name, each in times.items())
        print(f"{workload}, in ms:", "; ".join(medians))
        for name, peer, most in (row for row in SHARES if row[0] in times):
            share = statistics.median(a / b for a, b in zip(times[name], times[peer], strict=True))
            print(f"  {name} ÷ {peer}: {share:.2f}", flush=True)
            if (workload, args.device) == ("dense", "cpu") and share > most:
                missed.append(f"{name} takes {share:.2f} of {peer}, and may take {most}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()

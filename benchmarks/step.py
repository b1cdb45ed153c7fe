"""Time a LoRA training step under each layout, interleaved in one run, on CPU or GPUs.

python benchmarks/step.py [--workloads 16x32 16x512 smollm2] [--chart step.png]
"""

import argparse
import functools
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
from harness import BACKEND, count_collectives, device, run_ranks
from harness.memory import track_memory
from layouts import available

import fsdpfix

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sixteen_blocks():
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = hf.LlamaConfig(vocab_size=2048, tie_word_embeddings=True, **sizes, **heads)
    return hf.LlamaForCausalLM(config)


def smollm2():
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2).float()
    return model.train()


# The model, and the tokens a rank.
WORKLOADS = {
    "16x32": (sixteen_blocks, 32),
    "16x512": (sixteen_blocks, 512),
    "smollm2": (smollm2, 64),
}
ROUNDS = 15  # each has one timed step of every layout


def with_lora(base):
    torch.manual_seed(0)
    return peft.get_peft_model(base(), peft.LoraConfig(r=16, target_modules="all-linear"))


def timed(action):
    """Seconds until the slowest rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    action()
    if device().type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter() - start


class Trainee:
    def __init__(self, base, shard, ids):
        model = with_lora(base)
        self.ids, self.losses, self.times = ids, [], []
        with track_memory(model.parameters()) as memory:
            self.model = shard(model)
            trained = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = torch.optim.AdamW(trained, lr=1e-3, foreach=True)  # as on a GPU
            self.step()
            gc.collect()
            memory.peak = memory.now
            with count_collectives() as self.counts:
                self.step()
        self.peak = memory.peak

    def step(self):
        loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())


def train(layouts, workload, rank):
    base, tokens = WORKLOADS[workload]
    ids = torch.randint(2048, (1, tokens), generator=torch.Generator().manual_seed(rank))
    trainees = {name: Trainee(base, shard, ids.to(device())) for name, shard in layouts.items()}
    gc.collect()
    gc.freeze()  # ten live models would make each collection ten times its usual cost
    for _ in range(ROUNDS):
        for trainee in trainees.values():
            trainee.times.append(timed(trainee.step))
    expected = torch.stack(trainees["DDP"].losses)
    for name, trainee in trainees.items():
        torch.testing.assert_close(
            torch.stack(trainee.losses), expected, atol=2e-3, rtol=1e-3, msg=name
        )
    return {
        name: {
            "ms": 1e3 * statistics.median(trainee.times),
            "shares": [
                a / b for a, b in zip(trainee.times, trainees["fsdpfix"].times, strict=True)
            ],
            "collectives": trainee.counts.total,
            "sent_mb": sum(trainee.counts.bytes.values()) / 1e6,
            "peak_mb": trainee.peak / 1e6,
        }
        for name, trainee in trainees.items()
    }


def generate(rank, repeats=9):
    """Milliseconds to generate 32 tokens. Under `gathered`, the gather is included."""
    whole = with_lora(sixteen_blocks).to(device()).eval()
    sharded = fsdpfix.apply_fsdp2(with_lora(sixteen_blocks)).eval()
    ids = torch.arange(8, device=device())[None]
    options = {"input_ids": ids, "max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0}

    def inside_gathered():
        with fsdpfix.gathered(sharded):
            sharded.generate(**options)

    ways = {"unsharded": lambda: whole.generate(**options), "gathered": inside_gathered}
    times = [{name: timed(way) for name, way in ways.items()} for _ in range(repeats + 1)][1:]
    result = {name: 1e3 * statistics.median(each[name] for each in times) for name in ways}
    return {**result, "sharded": 1e3 * timed(lambda: sharded.generate(**options))}


def report(workload, rows):
    print(f"\n{workload}\n\n| Layout | ms | Share of fsdpfix | Collectives | MB sent | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        low, middle, high = statistics.quantiles(row["shares"])
        share = f"{middle:.2f}" + (f" ({low:.2f} to {high:.2f})" if name != "fsdpfix" else "")
        counts = f"{row['collectives']} | {row['sent_mb']:.0f} | {row['peak_mb']:.0f}"
        print(f"| {name} | {row['ms']:.0f} | {share} | {counts} |", flush=True)


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 4.6), layout="constrained")
    for axes, (workload, rows) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for (name, row), marker in zip(rows.items(), "v^<>PXosD*", strict=False):
            color = "tab:blue" if name.startswith("fsdpfix") else "tab:gray"
            axes.scatter(row["peak_mb"], row["ms"], s=60, c=color, marker=marker, label=name)
        axes.set(title=workload, xlabel="peak MB a rank", ylabel="ms a step", ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="draw time against memory (needs matplotlib)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    layouts, results = available(), {}
    print(f"torch {torch.__version__}, transformers {hf.__version__}, {args.ranks} {BACKEND} ranks")
    for workload in args.workloads:
        work = functools.partial(train, layouts, workload)
        results[workload] = run_ranks(work, args.ranks, timeout=3600)[0]
        report(workload, results[workload])
    times = run_ranks(generate, args.ranks, timeout=600)[0]
    print("\nGenerating 32 tokens")
    for name, ms in times.items():
        print(f"{name}: {ms:.0f} ms, {ms / times['unsharded']:.2f} of unsharded")
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()

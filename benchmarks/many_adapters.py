"""Tokens a second of eight adapters in one batch, against the same adapters in turns.

python benchmarks/many_adapters.py [--models narrow smollm2] [--tokens 32] [--ways NAME ...]

Each adapter has one row of `--tokens` on each rank, and its own clipping and AdamW. The two forms
take their steps alternately, on a model each. It fails if their losses differ.
"""

import argparse
import functools
import gc
import itertools
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torch.distributed as dist
import transformers as hf
from harness import BACKEND, count_collectives, device, run_ranks
from jobs import Jobs, with_adapters
from step import sixteen_blocks, smollm2, timed

import fsdpfix


def llama(width, hidden, blocks, heads):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": blocks}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=2048, **sizes))


MODELS = {
    "narrow": functools.partial(llama, 32, 64, 32, 4),  # its arithmetic is negligible, as on a GPU
    "16-blocks": sixteen_blocks,
    "wide": functools.partial(llama, 2048, 8192, 4, 32),  # four blocks of Llama 3.2 1B
    "smollm2": smollm2,
}
WAYS = {
    "default": {},
    "replicated": {"replicate_adapters": True},
    "resident": {"resident": True},
    "compile": {"compile": True},
}


def measure(args, model, way, tokens, rank):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(2048, (args.adapters, tokens), generator=generator).to(device())

    def start():
        torch.manual_seed(0)
        adapted = with_adapters(MODELS[model](), args.adapters).to(device())
        return Jobs(fsdpfix.apply_fsdp2(adapted, **WAYS[way]), ids)

    steps, sent, losses = (start().in_turns, start().mixed), [], []
    for step in steps:
        step(), step()
        with count_collectives() as counts:
            losses.append(step())
        sent.append(counts.bytes["allgather"] / 1e6)
    dist.all_reduce(losses[0])
    torch.testing.assert_close(losses[1], losses[0] / args.ranks, rtol=1e-3, atol=1e-3)
    gc.collect()
    gc.freeze()
    times = [[timed(step) for step in steps] for _ in range(args.rounds)]
    medians = map(statistics.median, zip(*times, strict=True))
    rates = [ids.numel() * args.ranks / seconds for seconds in medians]
    return rates, statistics.median(a / b for a, b in times), sent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["default"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[32], help="of a row")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {args.ranks} {BACKEND} ranks, {args.adapters} adapters\n")
    print("| Model | Way | Tokens a row | Tokens/s: turns | mixed | Gain | MB all-gathered |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in itertools.product(args.models, args.ways, args.tokens):
        work = functools.partial(measure, args, *row)
        (turns, mixed), gain, sent = run_ranks(work, args.ranks, timeout=3600)[0]
        cells = *row, f"{turns:.0f}", f"{mixed:.0f}", f"{gain:.2f}", "{:.0f}, {:.0f}".format(*sent)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

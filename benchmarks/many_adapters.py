"""Tokens a second of eight adapters in one batch, against the same adapters in turns.

python benchmarks/many_adapters.py [--models 16-blocks smollm2] [--tokens 32] [--ways NAME ...]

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

import peft
import torch
import torch.distributed as dist
import transformers as hf
from harness import BACKEND, count_collectives, device, run_ranks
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


class Jobs:
    def __init__(self, base, options, names, ids):
        torch.manual_seed(0)
        configs = {name: peft.LoraConfig(r=16, target_modules="all-linear") for name in names}
        model = peft.get_peft_model(base(), configs[names[0]], adapter_name=names[0])
        for name in names[1:]:
            model.add_adapter(name, configs[name])
        model.base_model.set_adapter(names)
        self.model, self.names, self.ids = fsdpfix.apply_fsdp2(model, **options), names, ids
        self.params = {name: fsdpfix.adapter_parameters(model, name) for name in names}
        self.optimizers = {
            n: torch.optim.AdamW(p, 1e-4, fused=True) for n, p in self.params.items()
        }

    def update(self, name):
        fsdpfix.clip_grad_norm_(self.params[name], 1.0)
        self.optimizers[name].step()
        self.optimizers[name].zero_grad()

    def mixed(self):
        batch = {"input_ids": self.ids, "labels": self.ids, "adapter_names": self.names}
        losses = fsdpfix.adapter_losses(self.model, batch | {"use_cache": False})
        sum(losses.values()).backward()
        for name in self.names:
            self.update(name)
        self.losses = torch.stack([losses[name].detach() for name in self.names])

    def in_turns(self):
        losses = []
        for name, row in zip(self.names, self.ids.split(1), strict=True):
            self.model.set_adapter(name)
            losses.append(self.model(input_ids=row, labels=row, use_cache=False).loss)
            losses[-1].backward()
            self.update(name)
        self.losses = torch.stack(losses).detach() / dist.get_world_size()


def measure(args, model, way, tokens, rank):
    names = [f"job{number}" for number in range(args.adapters)]
    ids = torch.randint(2048, (len(names), tokens), generator=torch.Generator().manual_seed(rank))
    turns, mixed = (Jobs(MODELS[model], WAYS[way], names, ids.to(device())) for _ in range(2))
    steps, sent = (turns.in_turns, mixed.mixed), []
    for step in steps:
        step(), step()
        with count_collectives() as counts:
            step()
        sent.append(counts.bytes["allgather"] / 1e6)
    gc.collect()
    gc.freeze()
    times = [[timed(step) for step in steps] for _ in range(args.rounds)]
    dist.all_reduce(turns.losses)
    torch.testing.assert_close(mixed.losses, turns.losses, rtol=1e-3, atol=1e-3)
    rates = [
        ids.numel() * args.ranks / statistics.median(each) for each in zip(*times, strict=True)
    ]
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

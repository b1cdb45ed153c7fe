"""Count what a rank sends in a LoRA step of a mixture of experts, under FSDP, EP and TP.

python benchmarks/parallel.py [--tokens 512 16384]

Bytes are those that leave a rank, averaged over the ranks. For a whole buffer of B bytes among n
ranks they are calculated as for a ring: B(n-1)/n in an all-gather or a reduce-scatter, and twice
that in an all-reduce. In an all-to-all they are the rows addressed to other ranks.
"""

import argparse
import functools
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import peft
import torch
import torch.distributed as dist
import transformers as hf
from harness import BACKEND, count_collectives, device, parallel, run_ranks

import fsdpfix

RANKS, LENGTH, VOCABULARY = 4, 128, 512
LAYOUTS = {
    "FSDP 4": None,
    "EP 2 x FSDP": {"fsdp_size": 4, "ep_size": 2},
    "EP 4": {"fsdp_size": 4, "ep_size": 4},
    "TP 2 x FSDP": {"fsdp_size": 2, "tp_size": 2},
}
KINDS = {
    "allgather": "All-gather",
    "reducescatter": "Reduce-scatter",
    "allreduce": "All-reduce",
    "alltoall": "All-to-all",
}


def mixture():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": 32, "num_experts_per_tok": 4}
    config = hf.Qwen3MoeConfig(vocab_size=VOCABULARY, **sizes, **heads, **experts)
    return hf.Qwen3MoeForCausalLM(config)


class count_sent(count_collectives):
    """Whole buffers would not compare, since the layouts' groups differ in size."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.bytes.copy()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for kind, whole in (self.bytes - before).items():
            group = group_in(args)
            if kind == "alltoall":
                self.sent[kind] += sent_in_all_to_all(args, group)
            else:
                self.sent[kind] += whole * (1 - 1 / group.size()) * (1 + (kind == "allreduce"))
        return result


def group_in(args):
    """c10d's operators take the group, and the functional ones end with it or its name."""
    if isinstance(args[-1], str):
        return dist.distributed_c10d._resolve_process_group(args[-1])
    if isinstance(args[-1], dist.ProcessGroup):
        return args[-1]
    return dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))


def sent_in_all_to_all(args, group):
    source = [each for each in args if torch.is_tensor(each)][-1]
    rows = [each for each in args if isinstance(each, list)][-1] or [1] * group.size()
    return source.nbytes * (1 - rows[group.rank()] / max(sum(rows), 1))


def started():
    """How many collectives the backend itself has counted, over all groups."""
    return sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_names)


def measure(folder, sizes, token_counts, rank):
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    adapter = peft.LoraConfig(
        r=8, target_modules=list(parallel.LINEARS[:4]), target_parameters=list(parallel.EXPERTS)
    )
    model = fsdpfix.from_pretrained(folder, adapter=adapter, distributed_config=sizes)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    tp = (sizes or {}).get("tp_size", 1)

    def step(tokens):
        generator = torch.Generator().manual_seed(tokens)
        everything = torch.randint(VOCABULARY, (tokens // LENGTH, LENGTH), generator=generator)
        ids = everything.chunk(RANKS // tp)[rank // tp].to(device())
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(RANKS * LENGTH)  # the first step sets things up
    found = {}
    for tokens in token_counts:
        before = started()
        with count_sent() as counted:
            step(tokens)
        assert started() - before == counted.total, (started() - before, counted.calls)
        assert counted.calls.keys() <= KINDS.keys(), counted.calls
        found[tokens] = counted.calls, counted.sent
    return found, sum(param.to_local().nbytes for param in model.parameters())


def report(tokens, results):
    print(f"\n{tokens:,} tokens a step over all ranks. MiB that a rank sends (collectives)\n")
    print(f"| Layout | {' | '.join(KINDS.values())} | Total | Weights held, MiB |")
    print("|---|" + "--:|" * (len(KINDS) + 2))
    for name, ranks in results.items():
        calls = ranks[0][0][tokens][0]
        sent = sum((found[tokens][1] for found, _ in ranks), Counter())
        pairs = [(sent[kind], calls[kind]) for kind in KINDS] + [(sent.total(), calls.total())]
        cells = [f"{size / RANKS / 2**20:.2f} ({count})" if count else "" for size, count in pairs]
        print(f"| {name} | {' | '.join(cells)} | {max(held for _, held in ranks) / 2**20:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 16384], help="in a step")
    args = parser.parse_args()
    if any(tokens < 1 or tokens % (RANKS * LENGTH) for tokens in args.tokens):
        parser.error(f"--tokens takes multiples of {RANKS * LENGTH}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {hf.__version__}, {RANKS} {BACKEND} ranks")
    counts = {name: param.numel() for name, param in mixture().named_parameters()}
    share = sum(n for name, n in counts.items() if ".experts." in name) / sum(counts.values())
    print(f"{sum(counts.values()):,} float32 parameters, {share:.0%} of them in the experts")
    with tempfile.TemporaryDirectory() as folder:
        parallel.saved(mixture, folder)
        results = {}
        for name, sizes in LAYOUTS.items():
            work = functools.partial(measure, folder, sizes, args.tokens)
            results[name] = run_ranks(work, RANKS, timeout=600)
    for tokens in args.tokens:
        report(tokens, results)


if __name__ == "__main__":
    main()

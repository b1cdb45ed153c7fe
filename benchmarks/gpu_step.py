"""The time and peak memory of a LoRA step on one GPU, beside three forms of plain FSDP2.

python benchmarks/gpu_step.py [--layouts NAME ...] [--workloads NAME ...] [--small]
python benchmarks/gpu_step.py --many-adapters

Each cell is a job of its own: a Llama with random weights, all-linear LoRA of rank 16, a bf16
policy and fused AdamW, as the first of 8 ranks of torch's fake process group. That group's
all-gather is a copy on the device, so no figure has real traffic in it. The jobs compile side by
side, and then take turns on the card. `--small` runs tiny models, on the CPU if there is no GPU.

`--many-adapters` times eight adapters with 512 tokens each, in turns and in one mixed batch.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from itertools import product
from unittest import mock

WORLD, STEPS = 8, 5
SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
SHARED = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 256}
# The model, the tokens, and whether each block is recomputed.
WORKLOADS = {
    "8B-512": ("8B", 512, False),
    "8B-4096": ("8B", 4096, False),
    "1B-2048": ("1B", 2048, False),
    "8B-4096-recomputed": ("8B", 4096, True),
    "8B-32768-recomputed": ("8B", 32768, True),
}
IN_THE_MEAN, LONG = list(WORKLOADS)[:4], "8B-32768-recomputed"
PEERS = "per-block", "per-block-liger", "per-block-compiled"
OURS = {"fsdpfix": False, "fsdpfix-compile": True, "fsdpfix-reduce-overhead": "reduce-overhead"}
MANY = {"8B-8x512-turns": ("8B", 512, False), "8B-8x512-mixed": ("8B", 512, False)}
ADAPTERS = 8  # in each of those
WITHOUT_LOGITS = "per-block-liger", "fsdpfix-compile"  # only these take the long workload


def build(layout, sizes, recomputes, device, adapters):
    import torch
    import transformers as hf
    from jobs import with_adapters
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    import fsdpfix

    torch.manual_seed(0)
    config = hf.LlamaConfig(**sizes, use_cache=False, max_position_embeddings=2**17)
    with torch.device(device):
        base = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = with_adapters(base, adapters)
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.01)
    if recomputes:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    kwargs = {"mesh": DeviceMesh.from_group(torch.distributed.group.WORLD, device)}
    kwargs["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if layout in OURS:
        # As the manual advises for many adapters. One is small enough for that to be the default.
        options = {"compile": OURS[layout], "replicate_adapters": bool(OURS[layout])}
        return fsdpfix.apply_fsdp2(model, kwargs, **options).train()
    for unit in *base.model.layers, base.model.embed_tokens, model:
        fully_shard(unit, **kwargs)
    if layout == "per-block-compiled":  # after sharding, or transformers would not recompute
        # Without this, a block that is recomputed is not compiled.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        for block in base.model.layers:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
    return model.train()


def launch_once():
    """Make the fake group copy for a coalesced all-gather with one kernel, as NCCL sends with one.

    By itself it launches a copy for each rank and tensor: 72 for a block, against 8 for the peers.
    """
    import torch

    from fsdpfix.compat import tensors

    all_gather, chunks = tensors.all_gather_each, {}

    def all_gather_each(outputs, parts, group, async_op):
        if len(outputs) == 1:
            return all_gather(outputs, parts, group, async_op)
        if (key := id(outputs[0])) not in chunks:
            chunks[key] = outputs, [chunk for each in outputs for chunk in each.data.chunk(WORLD)]
        torch._foreach_copy_(chunks[key][1], [part for part in parts for _ in range(WORLD)])

    return mock.patch.object(tensors, "all_gather_each", all_gather_each)


def stepper(model, ids, workload):
    """A function that takes a step, waits for the device, and returns the loss."""
    import torch
    from jobs import Jobs

    if workload in MANY:
        work = Jobs(model, ids).mixed if "mixed" in workload else Jobs(model, ids).in_turns
    else:
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

        def work():
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

    def step():
        loss = work()
        if ids.is_cuda:
            torch.cuda.synchronize()
        return loss.mean()

    return step


def measure(step, is_long, on_gpu):
    import torch

    loss = float(step())
    for _ in range(0 if is_long else 3):  # a CUDA graph is recorded in the second step
        step()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(1 if is_long else STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    # A CUDA graph's memory counts as reserved, and not as allocated.
    peak = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None
    return {"ms": 1000 * statistics.median(times), "gib": peak, "loss": loss}


def start_fake_group():
    """Return the type of the device."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from fsdpfix.distributed import cpu_group

    # A real group agrees over gloo. The fake one would do it on the device, and make the host wait.
    cpu_group._maximum_on_device = lambda values, *unused: values
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD)
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_cell(layout, workload, small):
    """In a process of its own, which waits for a line on its input before it takes the card."""
    import torch

    device = start_fake_group()
    shape, tokens, recomputes = (WORKLOADS | MANY)[workload]
    adapters = ADAPTERS if workload in MANY else 1
    sizes, tokens = (SMALL, tokens // 64) if small else (SHAPES[shape] | SHARED, tokens)
    ids = torch.randint(
        sizes["vocab_size"], (adapters, tokens), generator=torch.Generator().manual_seed(1)
    )
    if layout == "per-block-liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    if layout not in ("per-block", "fsdpfix") and not small:  # this fills the compilers' caches
        few = sizes | {"num_hidden_layers": 2}
        few |= {"vocab_size": 256} if layout == "per-block-compiled" else {}
        short = build(layout, few, recomputes, device, adapters)
        stepper(short, ids.to(device) % few["vocab_size"], workload)()
        del short
        if layout in OURS:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    print("ready", flush=True)
    input()
    step = stepper(build(layout, sizes, recomputes, device, adapters), ids.to(device), workload)
    figures = measure(step, workload == LONG, device == "cuda")
    if layout in OURS and workload != LONG:
        with launch_once():
            figures["ms with one launch"] = measure(step, False, device == "cuda")["ms"]
    print(json.dumps(figures), flush=True)
    os._exit(0)


def run_cells(script, cells, small):
    """Yield each cell with its figures, or with None if its process failed."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}
    env |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the jobs fill the cores
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    command = [sys.executable, script, *["--small"] * small, "--cell"]
    jobs = {cell: subprocess.Popen([*command, *cell], **pipes) for cell in cells}
    try:
        ready = {cell for cell, job in jobs.items() if "ready\n" in job.stdout}
        for cell, job in jobs.items():
            output = job.communicate("\n")[0] if cell in ready else ""
            yield cell, json.loads(output.splitlines()[-1]) if job.wait() == 0 else None
    finally:
        for job in jobs.values():
            job.kill()


def report(found, layouts, workloads):
    def text(figures, key):
        peak = "" if figures["gib"] is None else f" ({figures['gib']:.1f})"
        return f"{figures[key]:.0f}{peak}"

    def gain(workload, ms):
        peers = [found[peer, workload]["ms"] for peer in PEERS if (peer, workload) in found]
        return min(peers) / ms if peers else None

    print("\n| ms (peak GiB) |", " | ".join(workloads), "| Speed ÷ the best peer's |")
    print("|---|" + "--:|" * (len(workloads) + 1))
    for key, layout in product(["ms", "ms with one launch"], layouts):
        if row := {w: found[layout, w] for w in workloads if key in found.get((layout, w), ())}:
            cells = [text(row[w], key) if w in row else "" for w in workloads]
            gains = [gain(w, row[w][key]) for w in IN_THE_MEAN if w in row]
            mean = f"{statistics.geometric_mean(gains):.2f}" if gains and all(gains) else ""
            print(f"| {layout}{key.removeprefix('ms')} |", " | ".join(cells), f"| {mean} |")


def report_many(found, layouts):
    print("\n| ms | In turns | Mixed | Tokens a second, mixed ÷ in turns |\n|---|--:|--:|--:|")
    for layout in layouts:
        if all((layout, workload) in found for workload in MANY):
            turns, mixed = (found[layout, workload]["ms"] for workload in MANY)
            print(f"| {layout} | {turns:.0f} | {mixed:.0f} | {turns / mixed:.2f} |")


def disagreements(found):
    """Every layout computes the same first loss, but for rounding."""
    first = {}
    for (layout, workload), figures in found.items():
        expected = first.setdefault("many" if workload in MANY else workload, figures["loss"])
        if not abs(figures["loss"] - expected) <= 0.01 * expected:
            yield f"{layout} has a loss of {figures['loss']} on {workload}, and not {expected}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layouts", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark")
    parser.add_argument("--many-adapters", action="store_true", help="in place of the workloads")
    parser.add_argument("--cell", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cell:
        run_cell(*args.cell, args.small)
    if args.many_adapters:
        args.workloads, args.layouts = list(MANY), [each for each in args.layouts if each in OURS]
    if "per-block-liger" in args.layouts and not find_spec("liger_kernel"):
        print("per-block-liger is left out. It needs `pip install liger-kernel`, and a GPU.")
        args.layouts.remove("per-block-liger")
    cells = [(layout, workload) for workload in args.workloads for layout in args.layouts]
    cells = [cell for cell in cells if cell[1] != LONG or cell[0] in WITHOUT_LOGITS]
    found, failures = {}, []
    for cell, figures in run_cells(__file__, cells, args.small):
        print(*cell, figures or "FAILED", flush=True)
        found |= {cell: figures} if figures else {}
        failures += [] if figures else [f"{cell[0]} failed on {cell[1]}"]
    if args.many_adapters:
        report_many(found, args.layouts)
    else:
        report(found, args.layouts, args.workloads)
    sys.exit("\n".join([*failures, *disagreements(found)]) or None)


if __name__ == "__main__":
    main()

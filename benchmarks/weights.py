"""Memory and speed of loading and exporting weights, on CPU ranks. Linux only.

python benchmarks/weights.py [load] [device] [merge] [export] [drift]
"""

import argparse
import ctypes
import gc
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.update(FSDPFIX_TEST_BACKEND="gloo", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import peft
import torch
import torch.distributed as dist
import transformers as hf
from harness import count_collectives, run_alone, run_ranks, simulated, stock
from transformers import LlamaForCausalLM, MixtralForCausalLM

import fsdpfix
import fsdpfix.weights
from fsdpfix.compat import tensors

MB = 10**6


def llama(blocks, width, vocab=4000):
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": vocab}
    torch.manual_seed(0)
    return LlamaForCausalLM(
        hf.LlamaConfig(num_hidden_layers=blocks, num_attention_heads=8, **sizes)
    )


def mixtral():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4000}
    return MixtralForCausalLM(
        hf.MixtralConfig(num_hidden_layers=19, num_attention_heads=8, **sizes)
    )


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": 4, "joint_attention_dim": 512}
    return FluxTransformer2DModel(num_layers=14, num_single_layers=28, **sizes)


def lora(targets="all-linear"):
    return peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False)


def private_bytes():
    """Anonymous resident memory: what is this process's alone, and no file can take back."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


def peak_of(call):
    """How far private memory rises during `call`, sampled every millisecond."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would hide the rise
    done, samples = threading.Event(), [private_bytes()]

    def watch():
        while not done.wait(0.001):
            samples.append(private_bytes())

    (thread := threading.Thread(target=watch)).start()
    try:
        result = call()
        samples.append(private_bytes())
    finally:
        done.set()
        thread.join()
    del result
    return max(samples) - samples[0]


def load():
    """Peak private memory a rank, as a share of the loaded model. At most 1/4 + 0.2."""
    cases = [
        ("Llama, fp32 as stored", lambda: llama(19, 1024), torch.float32),
        ("Llama, fp32 cast to bf16", lambda: llama(19, 1024), torch.bfloat16),
        ("Llama, bf16 cast to fp32", lambda: llama(19, 1024).bfloat16(), torch.float32),
        ("Mixtral, experts fused on loading", mixtral, torch.float32),
        ("Flux, fp32 as stored", flux, torch.float32),
        ("Flux, fp32 cast to bf16", flux, torch.bfloat16),
    ]
    return all([_load(*case) <= 0.45 for case in cases])  # noqa: C419  (run every case)


def _load(label, build, dtype):
    def save():
        (model := build()).save_pretrained(folder, max_shard_size="300MB")
        return type(model), model.num_parameters() * dtype.itemsize

    def usual():
        model = cls.from_pretrained(folder, dtype=dtype)
        return fsdpfix.apply_fsdp2(peft.get_peft_model(model, lora(targets)))

    def ours():
        return fsdpfix.from_pretrained(folder, adapter=lora(targets), dtype=dtype)

    def share(call):
        return max(run_ranks(lambda rank: peak_of(call), 4, timeout=300)) / size

    targets = ["q_proj", "v_proj", "to_q", "to_v"]
    with tempfile.TemporaryDirectory() as folder:
        cls, size = run_alone(save, timeout=600)
        before, after = share(usual), share(ours)
    print(f"load: {label}, {size // MB} MB, 4 ranks: {after:.2f} (its own loader {before:.2f})")
    return after


def device():
    """The simulated device's peak while a model is sharded. At most that of plain FSDP2."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    def share(shard, options):
        def on_rank(rank):
            model = peft.get_peft_model(llama(16, 256, 256), lora())
            size = sum(param.nbytes for param in model.parameters())
            shard(model, options)
            return simulated.peak() / size

        return max(run_ranks(on_rank, 4, backend="sim", timeout=300))

    met = True
    for label, options in ("default", {}), ("CPU offload", {"offload_policy": CPUOffloadPolicy()}):
        plain, ours = share(stock.per_block, options), share(fsdpfix.apply_fsdp2, options)
        print(f"device: {label}, 4 ranks: {ours:.2f} (plain per-block FSDP2 {plain:.2f})")
        met &= ours <= plain
    return met


def merge():
    """Peak private memory of `save_merged`. At most one 100 MB file and one block."""

    def on_rank(blocks):
        model = peft.get_peft_model(llama(blocks, 512), lora())
        block = sum(4 * p.numel() for p in model.base_model.model.model.layers[0].parameters())
        fsdpfix.apply_fsdp2(model)
        return block, peak_of(lambda: fsdpfix.save_merged(model, folder, max_shard_size="100MB"))

    met = True
    for blocks in (6, 60):
        with tempfile.TemporaryDirectory() as folder:
            block, peak = max(run_ranks(lambda rank, n=blocks: on_rank(n), timeout=300))
        print(f"merge: {blocks} blocks of {block / MB:.0f} MB, 2 ranks: {peak / MB:.0f} MB")
        met &= peak <= 100 * MB + block
    return met


def export():
    """`adapter_state_dict` against `full_tensor()` on each parameter. At least 3 times as fast."""

    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(peft.get_peft_model(llama(16, 512), lora()))
        ways = {
            "ours": lambda: fsdpfix.adapter_state_dict(model),
            "each": lambda: {
                name: param.detach().full_tensor().cpu()
                for name, param in model.named_parameters()
                if param.requires_grad
            },
        }
        times, counts = {name: [] for name in ways}, {}
        for _ in range(16):
            for name, way in ways.items():
                dist.barrier()
                start = time.perf_counter()
                way()
                times[name].append(1000 * (time.perf_counter() - start))
        for name, way in ways.items():
            with count_collectives() as counted:
                way()
            counts[name] = counted.total
        return times, counts

    for world in (2, 4)[: 1 + (len(os.sched_getaffinity(0)) >= 4)]:
        times, counts = run_ranks(on_rank, world, timeout=300)[0]
        ours, each = (statistics.median(times[name][1:]) for name in ("ours", "each"))
        print(
            f"export: {world} ranks: {ours:.0f} ms and {counts['ours']} collectives "
            f"({times['ours'][0]:.0f} ms the first time); tensor by tensor {each:.0f} ms and "
            f"{counts['each']}: {each / ours:.1f} times as fast"
        )
    return each >= 3 * ours


def drift():
    """Base elements that differ after 1,000 merged exports of a bf16 model. None."""

    def on_rank(rank):
        model = peft.get_peft_model(llama(1, 64, 128).bfloat16(), lora(["q_proj", "v_proj"]))
        fsdpfix.apply_fsdp2(model)
        frozen = [tensors.local(param) for param in model.parameters() if not param.requires_grad]
        before = [shard.clone().view(torch.int16) for shard in frozen]

        def changed():
            pairs = zip(frozen, before, strict=True)
            return sum((now.view(torch.int16) != then).sum().item() for now, then in pairs)

        for _ in range(1000):
            dict(fsdpfix.iter_merged_weights(model))
        ours = changed()
        model.merge_adapter()
        model.unmerge_adapter()
        return ours, changed()

    ours, usual = map(sum, zip(*run_ranks(on_rank, timeout=300), strict=True))
    print(f"drift: {ours} elements after 1,000 exports; {usual} after one merge and unmerge")
    return ours == 0


if __name__ == "__main__":
    parts = {part.__name__: part for part in (load, device, merge, export, drift)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part is called {unknown.pop()}")
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    gc.freeze()
    missed = [name for name in chosen if not parts[name]()]
    sys.exit(f"Missed the target: {', '.join(missed)}" if missed else 0)

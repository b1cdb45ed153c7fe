"""A quantised base: a rank's peak while it loads, and the bytes of a step. Linux only.

python benchmarks/quantized.py [load] [device] [traffic] [--schemes nf4,int8]
"""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers as hf
from weights import MB, llama, peak_of  # which sets up the harness

# isort: split
from harness import count_collectives, run_alone, run_ranks, simulated
from quantization.schemes import NAMES, Source

import fsdpfix
from fsdpfix.compat import subclasses
from fsdpfix.quantization import bnb

RANKS, WIDTH = 4, 1024
BLOCKS = 4, 40
LOADED = ["nf4", "int8", "torchao-int8", "fp8"]
USUAL = {"load": LOADED, "device": LOADED, "traffic": [*LOADED, "torchao-nf4", "torchao-float8"]}
BOUND = 1 / RANKS + 0.3


def lora():
    return peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])


def source_of(name, folder, blocks):
    return Source(name, Path(folder), lambda: llama(blocks, WIDTH, 1000).bfloat16())


def packed_bytes(model):
    """Of the base as one process would hold it, scales included."""
    with fsdpfix.gathered(model):
        frozen = [param for param in model.parameters() if not param.requires_grad]
        return sum(subclasses.nbytes(part) for p in frozen for part in (p, *bnb.scales(p)))


def _peak(name, blocks, measure, backend, in_shards):
    """The fullest rank's peak, and the packed size."""

    def on_rank(rank):
        def load(source):
            return (
                source.in_shards(lora()) if in_shards else fsdpfix.apply_fsdp2(source.whole(lora()))
            )

        load(small)  # imports and compiles; neither grows with the model
        loaded = []
        return measure(lambda: loaded.append(load(large))), packed_bytes(loaded[0])

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        small, large = source_of(name, first, 1), source_of(name, second, blocks)
        return max(run_ranks(on_rank, RANKS, timeout=1800, backend=backend))


def _peaks(names, measure, backend, where):
    met = True
    for name in names:
        peak, size = _peak(name, 1, measure, backend, True)
        one_weight = max(peak - size / RANKS, 0)  # what a one-block load needs beyond its shards
        for blocks in BLOCKS:
            peak, size = _peak(name, blocks, measure, backend, True)
            before, _ = _peak(name, blocks, measure, backend, False)
            print(
                f"{where}: {name}, {size / MB:.0f} MB packed, {RANKS} ranks: {peak / MB:.0f} MB, "
                f"{peak / size:.2f}; less {one_weight / MB:.0f} MB for one weight, "
                f"{(peak - one_weight) / size:.2f}; transformers' loader {before / size:.2f}",
                flush=True,
            )
            met &= peak - one_weight <= BOUND * size
    return met


def load(names):
    """Peak private memory a rank, as a share of the packed model. At most 1/4 + 0.3,
    apart from what one weight needs."""
    return _peaks(names, peak_of, "gloo", "load")


def device(names):
    """The same for the simulated device's memory."""

    def measure(call):
        gc.collect()
        start = simulated.used()
        simulated.peak()
        call()
        return simulated.peak() - start

    simulated.build()
    return _peaks(names, measure, "sim", "device")


def traffic(names):
    """A step's bytes, as a share of a bf16 base's. At most 0.3 for 4 bits, and 0.55 for 8."""

    def step(model):
        ids = torch.randint(1000, (1, 8))
        for _ in range(2):
            with count_collectives() as counted:
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return sum(counted.bytes.values())

    met = True
    with tempfile.TemporaryDirectory() as folder:
        run_alone(lambda: llama(8, WIDTH, 1000).bfloat16().save_pretrained(folder))
        plain = run_ranks(lambda rank: step(fsdpfix.from_pretrained(folder, adapter=lora())))[0]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            source = source_of(name, folder, 8)
            sent = run_ranks(lambda rank, s=source: step(s.in_shards(lora())), timeout=300)[0]
        print(f"traffic: {name}, 2 ranks: {sent / MB:.1f} MB, {sent / plain:.3f} of bf16's")
        met &= sent / plain <= (0.3 if "4" in name else 0.55)
    return met


if __name__ == "__main__":
    parts = {part.__name__: part for part in (load, device, traffic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    parser.add_argument("--schemes", help=f"some of {','.join(NAMES)}")
    args = parser.parse_args()
    chosen, schemes = args.parts or list(parts), args.schemes.split(",") if args.schemes else []
    if unknown := {*chosen, *schemes} - {*parts, *NAMES}:
        parser.error(f"no part or scheme is called {unknown.pop()}")
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    gc.freeze()
    missed = [name for name in chosen if not parts[name](schemes or USUAL[name])]
    sys.exit(f"Missed the target: {', '.join(missed)}" if missed else 0)

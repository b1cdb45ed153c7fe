"""The ranks' agreement at the end of a step, against gloo's own all-reduce.

python benchmarks/agreement.py [RANKS ...]

The ranks are processes on this machine's loopback interface. With fewer cores than ranks, a time
follows the number of messages in all. With a core for each, it follows the rounds.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torch.distributed as dist
from harness import run_ranks

from fsdpfix.distributed import cpu_group

VALUES = 456  # the mask of 448 adapter tensors, and the order check


def median_ms(call):
    times = []
    for _ in range(20):
        dist.barrier()
        start = time.perf_counter()
        call(torch.zeros(VALUES, dtype=torch.int64))
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(rank):
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    ring = median_ms(lambda values: dist.all_reduce(values, dist.ReduceOp.MAX))
    return ring, median_ms(lambda values: cpu_group._reduce(gloo, values))


if __name__ == "__main__":
    print("ranks | rounds: ring, ours | ms: ring, ours | ours ÷ ring")
    for world in map(int, sys.argv[1:] or (2, 8, 32, 64)):
        ring, ours = map(max, zip(*run_ranks(measure, world, backend="gloo"), strict=True))
        rounds = f"{2 * (world - 1)}, {(world - 1).bit_length()}"
        print(f"{world} | {rounds} | {ring:.2f}, {ours:.2f} | {ours / ring:.2f}")

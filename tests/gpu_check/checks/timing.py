"""The time of a step beside plain per-block FSDP2, as one rank of a fake group sees it.

That is the computation, the copies around each gather, and the host's work. Nothing is sent.
"""

import statistics
import time

import torch
from harness import stock
from torch.distributed.fsdp import MixedPrecisionPolicy

import fsdpfix

from .. import models

WARM_UP, ROUNDS = 2, 7


def step_time(device):
    width, blocks, shape = (1024, 8, (2, 512)) if device.is_real else (64, 2, (2, 16))
    dtype = torch.bfloat16 if device.has_bf16() else torch.float32
    kwargs = {"mesh": device.mesh(), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    batch = models.batch(device, 0, 0, shape)

    def timer(shard, **options):
        model = models.lora(models.llama(width, blocks, attention="sdpa"))
        model = shard(model, kwargs, **options)
        optimizer = torch.optim.AdamW(models.trainable(model))

        def step():
            device.api.synchronize()
            start = time.perf_counter()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            device.api.synchronize()
            return time.perf_counter() - start

        return step

    ours = fsdpfix.apply_fsdp2
    steps = timer(stock.per_block), timer(ours), timer(ours, resident=True)
    # In turns, so that a card that warms up or is shared slows all three alike.
    rounds = [[step() for step in steps] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    plain, sharded, resident = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"a step takes {sharded / plain:.2f} of plain FSDP2's {1000 * plain:.0f} ms, "
        f"and {resident / plain:.2f} with resident=True"
    )

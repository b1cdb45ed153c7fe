"""`resident=True` stops gathering frozen weights, and still notices when one is edited.

Both rest on copy-on-write marks, which depend on the device's allocator.
"""

import torch
import torch.distributed as dist
from harness import count_collectives

from .. import models, oracle
from ..results import require

EDITED = "base_model.model.model.layers.1.input_layernorm.weight"


def gather_counts(device):
    batch = models.batch(device, 0, dist.get_rank())

    def step(model):
        with count_collectives() as counts:
            loss = model(**batch).loss
            loss.backward()
        model.zero_grad()
        return counts.calls["allgather"], loss.item()

    sharded, resident = (oracle.shard(device, models.lora(), keep) for keep in (False, True))
    (every, loss), (few, _) = ([step(model) for _ in range(3)][-1] for model in (sharded, resident))
    require(every > models.BLOCKS, f"only {every} gathers were counted without resident=")
    require(few == 1, f"{few} gathers a step with resident=True, where the adapters need 1")

    if dist.get_rank() == 1:  # on one rank and through `.data`, which no version counter sees
        with torch.no_grad():
            for model in sharded, resident:
                model.get_parameter(EDITED).to_local().data.mul_(3)
    (_, expected), (again, got), (after, _) = step(sharded), step(resident), step(resident)
    require(abs(expected - loss) > 1e-3, "the edit did not change the loss")
    require(abs(got - expected) < 1e-5, f"after an edit the loss is {got:.5f}, not {expected:.5f}")
    require(after == 1, f"still {after} gathers a step, two steps after an edit")

    for model in sharded, resident:  # as an EMA does; CUDA's kernel leaves the mark on
        torch._foreach_mul_([model.state_dict()[EDITED]], 0.5)
    (_, expected), (_, got) = step(sharded), step(resident)
    require(
        abs(got - expected) < 1e-5, f"after a foreach the loss is {got:.5f}, not {expected:.5f}"
    )
    return f"{few} gather a step, against {every} without resident=; {again} after an edit"

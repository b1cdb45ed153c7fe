"""No stream uses a tensor before the stream that wrote it has been waited for."""

import torch
from harness import stock

from .. import models
from ..results import CannotRun, require
from .training import plain_and_resident


def two_ranks(device):
    # Two controls: a detector that sees nothing proves nothing, and nor does one that sees ghosts.
    if not _sees_a_planted_race(device):
        raise CannotRun("the race detector missed a planted race")
    if device.races_in(lambda: _plain_fsdp2(device)):
        raise CannotRun("the race detector objects to plain FSDP2 too; the log has its report")
    said = []
    raced = device.races_in(lambda: said.append(plain_and_resident(device)))
    require(not raced, "streams race under fsdpfix and not under plain FSDP2; the log has where")
    return f"only the planted race was found; {said[0]}"


def _sees_a_planted_race(device):
    print("The next race is planted.")
    side, tensor = device.api.Stream(), torch.zeros(8, device=device.where)
    with device.api.stream(side):
        seen = device.races_in(lambda: tensor.add_(1))
    device.api.synchronize()
    return seen


def _plain_fsdp2(device):
    model = stock.per_block(models.lora(), {"mesh": device.mesh()})
    optimizer = torch.optim.AdamW(models.trainable(model))
    for step in range(2):
        model(**models.batch(device, step, 0)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

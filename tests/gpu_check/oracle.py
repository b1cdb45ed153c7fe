"""Train sharded, then unsharded on every rank's batches, and compare."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import fsdpfix

from . import models
from .results import require

STEPS = 3
MAX_NORM = 0.5
# As shares of the oracle's update. In bf16, a weight that rounds the other way changes all after.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def shard(device, model, resident=False, param_dtype=None, **fsdp_kwargs):
    if param_dtype:
        fsdp_kwargs["mp_policy"] = MixedPrecisionPolicy(param_dtype, torch.float32)
    return fsdpfix.apply_fsdp2(model, {"mesh": device.mesh(), **fsdp_kwargs}, resident=resident)


def require_equal(device, model, reference, dtype=torch.float32, param_dtype=None):
    """Train the sharded `model` and its unsharded `twin`. Return the distance between them.

    `dtype` is what they compute in, and `param_dtype` that of `model`'s mixed-precision policy.
    """
    reference.to(device.where)
    start = [param.detach().clone() for param in models.trainable(reference)]

    def unsharded(**batch):
        cast = {name: p.to(param_dtype) for name, p in reference.named_parameters() if param_dtype}
        return torch.func.functional_call(reference, cast, (), batch)

    everyone = range(dist.get_world_size())
    norms = _train(device, model, model, [dist.get_rank()], fsdpfix.clip_grad_norm_)
    expected = _train(device, reference, unsharded, everyone, torch.nn.utils.clip_grad_norm_)

    # Clipping and AdamW both hide gradients that are all too large. Their norms show it.
    gap = _length(norms - expected) / _length(expected)
    require(
        gap <= TOLERANCE[dtype], f"gradient norms are {norms.tolist()}, not {expected.tolist()}"
    )
    pairs = list(zip(models.trainable(model), models.trainable(reference), start, strict=True))
    moved = _length(*(_own_part(want - before, got) for got, want, before in pairs))
    require(moved > 0, "the unsharded model did not train")
    gap = _length(*(got.to_local().cpu() - _own_part(want, got) for got, want, _ in pairs)) / moved
    require(gap <= TOLERANCE[dtype], f"the adapters are off by {gap:.1e} of one process's update")
    return gap


def _train(device, model, forward, ranks, clip):
    params, norms = models.trainable(model), []
    # A large eps keeps rounding noise in small gradients from being amplified.
    optimizer = torch.optim.AdamW(params, lr=1e-2, eps=1e-3)
    for step in range(STEPS):
        for rank in ranks:
            (forward(**models.batch(device, step, rank)).loss / len(ranks)).backward()
        norms.append(clip(params, MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(norms).cpu()


def _own_part(whole, like):
    """No `full_tensor()`, which is reported to crash with CUDA tensors on gloo."""
    return (
        whole.detach().cpu().chunk(dist.get_world_size(), like.placements[0].dim)[dist.get_rank()]
    )


def _length(*tensors):
    return torch.cat([each.detach().flatten() for each in tensors]).double().norm().item()

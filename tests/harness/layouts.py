"""Ways to shard or wrap a model, with fsdpfix and without, and adapted models to try them on."""

import functools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from scenarios import models
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import fsdpfix
from fsdpfix.compat import fsdp2
from fsdpfix.distributed import cpu_group

from . import device, stock


def _is_block(module):
    return type(module).__name__.endswith(("DecoderLayer", "Block", "BertLayer"))


def _stock_fsdp1(model, **options):
    def policy(module, recurse, nonwrapped_numel):
        own = list(module.parameters(recurse=False))
        trained = not list(module.children()) and own and all(p.requires_grad for p in own)
        return recurse or _is_block(module) or bool(trained and not options.get("use_orig_params"))

    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device(), **options)


def _mesh(replicas):
    from torch.distributed.device_mesh import init_device_mesh

    shape = (replicas, dist.get_world_size() // replicas)
    return init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))


def _wrapped(model):
    apply_activation_checkpointing(model, check_fn=_is_block)
    return torch.compile(fsdpfix.apply_fsdp2(model), backend="eager")


def _offloaded(model):
    return fsdpfix.apply_fsdp2(model, {"offload_policy": fsdp2.api().CPUOffloadPolicy(False)})


def _by_column(model):
    from torch.distributed.tensor import Shard

    return fsdpfix.apply_fsdp2(model, {"shard_placement_fn": lambda param: Shard(1)})


LAYOUTS = {
    "fsdp2": fsdpfix.apply_fsdp2,
    "fsdp2-resident": functools.partial(fsdpfix.apply_fsdp2, resident=True),
    "fsdp2-replicated": functools.partial(fsdpfix.apply_fsdp2, replicate_adapters=True),
    "fsdp2-hybrid": lambda model: fsdpfix.apply_fsdp2(model, {"mesh": _mesh(2)}),
    "fsdp2-offloaded": _offloaded,
    "fsdp2-by-column": _by_column,
    "fsdp2-compiled-checkpointed": _wrapped,
    "fsdp2-stock": stock.per_block,
    "fsdp1": lambda model: fsdpfix.apply_fsdp1(model, {"device_id": device()}),
    "fsdp1-stock-flat": _stock_fsdp1,
    "fsdp1-stock-original": functools.partial(_stock_fsdp1, use_orig_params=True),
    "fsdp1-stock-unsharded": functools.partial(
        _stock_fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD
    ),
    "ddp": lambda model: torch.nn.parallel.DistributedDataParallel(model.to(device())),
    "unwrapped": lambda model: model.to(device()),
}
_LEAST_TORCH = {
    "fsdp2-by-column": (2, 6),
    "fsdp2-offloaded": (2, 6),
    "fsdp1-stock-original": (2, 1),
}


def layouts(quick=(), stack=(), names=LAYOUTS):
    """Test parameters. Those not in `quick` are slow."""

    def marks(name):
        least = _LEAST_TORCH.get(name, (2, 4) if name.startswith("fsdp2") else (2, 0))
        yield pytest.mark.skipif(torch.__version__ < least, reason=f"needs torch {least}")
        yield from [pytest.mark.slow] * (name not in quick) + [pytest.mark.stack] * (name in stack)

    return [pytest.param(name, marks=list(marks(name))) for name in names]


def world_of(layout):
    return 4 if "hybrid" in layout else 2


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def lora_llama():
    return models.lora(models.llama())


def batch(step, rank=0):
    found = models.text(torch.Generator().manual_seed(100 * step + rank), step, rank)
    return {key: value.to(device()) for key, value in found.items()}


@torch.no_grad()
def logits(model):
    where = next(model.parameters()).device if not dist.is_initialized() else device()
    return model(**{key: value.to(where) for key, value in batch(99).items()}).logits.cpu()


def peft_state(model, name="default"):
    return {k: v.clone() for k, v in peft.get_peft_model_state_dict(model, None, name).items()}


def assert_same(got, want, **tolerance):
    """The same keys, dtypes and, unless a tolerance is given, bits."""
    assert set(got) == set(want), set(got) ^ set(want)
    got, want = ({k: v.cpu() for k, v in each.items()} for each in (got, want))
    torch.testing.assert_close(got, want, **{"rtol": 0, "atol": 0, **tolerance})


def giving_up_after(seconds):
    """A rank that waits for the others in a save acts as if the process group had this timeout."""
    return mock.patch.object(cpu_group, "seconds_to_wait", lambda *args: seconds)


def refusal(call, *args, **kwargs):
    """The message of the `FsdpFixError` that the call must raise."""
    with pytest.raises(fsdpfix.FsdpFixError) as caught:
        call(*args, **kwargs)
    return str(caught.value)

"""FSDP1 as an engine for the scenario table."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdpfix
from fsdpfix.compat import fsdp1, tensors

from .oracle import Engine
from .ranks import device


def wrap(model, policy=None, **kwargs):
    """FSDP1 by hand."""
    return FSDP(model, auto_wrap_policy=policy, device_id=device(), **kwargs)


def flat_parameters(model):
    return [h.flat_param for module in fsdp1.units(model) for h in fsdp1.handles(module)]


class Fsdp1(Engine):
    """`apply_fsdp1` with FSDP1's `kwargs`. `reshaped`: the loop adds or deletes parameters."""

    def __init__(self, reshaped=False, **kwargs):
        self.reshaped, self.kwargs = reshaped, kwargs

    def apply(self, model, kwargs, options):
        return fsdpfix.apply_fsdp1(model, kwargs, **options)

    def shard(self, model, scenario):
        kwargs = {}
        if scenario.param_dtype:
            kwargs["mixed_precision"] = MixedPrecision(scenario.param_dtype, torch.float32)
        if scenario.replicas > 1:
            grid = torch.arange(scenario.world).view(scenario.replicas, -1)
            kwargs["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
            kwargs["process_group"] = _my_group(grid.tolist()), _my_group(grid.t().tolist())
        given = scenario.fsdp_kwargs()
        if given.get("reshard_after_forward") is False:
            kwargs["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
        if "offload_policy" in given:
            kwargs["cpu_offload"] = CPUOffload(True)
        if device().type == "cpu":  # offloading pins memory, which takes an accelerator
            torch.Tensor.pin_memory = lambda self, *args, **kwargs: self.clone()
        self.names = [name for name, _ in model.named_parameters()]
        self.packed = {name for name, p in model.named_parameters() if tensors.is_packed(p)}
        return self.apply(model, {**kwargs, **self.kwargs}, scenario.options)

    def weights(self, model):
        """Through FSDP1's own state dict, as a user would save them."""
        state = model.state_dict()
        names = self.names
        if self.reshaped:
            names = [fsdp1.clean(name) for name, _ in model.named_parameters()]
        whole = {name: self.whole(state[fsdp1.clean(name)]) for name in names}
        return {n: w.view(torch.uint8) if n in self.packed else w for n, w in whole.items()}

    def clip(self, model, max_norm):
        return fsdpfix.clip_grad_norm_(model.parameters(), max_norm)

    def no_sync(self, model):
        return model.no_sync()


class ByPolicy(Fsdp1):
    """Stock FSDP1, with `make(model)` as its policy."""

    def __init__(self, make=fsdpfix.fsdp_auto_wrap_policy, **kwargs):
        super().__init__(**kwargs)
        self.make = make

    def apply(self, model, kwargs, options):
        return wrap(model, self.make(model), **kwargs)

    def clip(self, model, max_norm):
        return fsdpfix.clip_grad_norm_(model, max_norm)

    def call(self, model, name, *args, **kwargs):
        return fsdpfix.call_method(model, name, *args, **kwargs)


def _my_group(rows):
    groups = [dist.new_group(row) for row in rows]
    return next(group for group, row in zip(groups, rows, strict=True) if dist.get_rank() in row)

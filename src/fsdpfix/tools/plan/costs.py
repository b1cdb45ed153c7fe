"""What a plan costs each rank: memory, and the collectives of one training step.

A step is one forward and one backward pass, in which each block runs once. The first step differs,
and is not the one counted. A collective's bytes are those of its full buffer, with FSDP's padding.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import nn

from ...compat import fsdp2, modules, tensors
from ...planning.backward import units_that_start_graph
from ...planning.plan import Plan
from ...planning.sizes import RESIDENT_ORDER, buckets, within_budget
from ..models.stand_ins import StandIn

Params = Sequence[nn.Parameter]


@dataclass(frozen=True)
class Job:
    """How the model is sharded, and the sizes of shards that follow from that."""

    world_size: int
    shards: int  # ranks that share one replica of the model
    budget: float = 0  # bytes a rank for resident weights
    reshard: bool = True
    param_dtype: torch.dtype | None = None  # of a mixed-precision policy that reduces in float32
    replicates_adapters: bool = False
    on_dim_1: frozenset[int] = frozenset()  # `id`s of parameters sharded on dim 1, unpadded

    def shard_numel(self, param: nn.Parameter) -> int:
        if id(param) in self.on_dim_1:
            return param.numel() // self.shards
        return -(-param.shape[0] // self.shards) * math.prod(param.shape[1:])

    def shard_bytes(self, params: Iterable[nn.Parameter], width: int | None = None) -> int:
        """One rank's bytes of `params`. `width` overrides the bytes an element of unquantised
        ones."""

        def element_size(param: nn.Parameter) -> int:  # no policy casts what is quantised
            return width if width and tensors.holds_values(param) else param.element_size()

        return sum(self.shard_numel(param) * element_size(param) for param in params)

    def padded_bytes(self, params: Iterable[nn.Parameter], dtype: torch.dtype | None) -> int:
        """The bytes of all the shards of `params` together, in `dtype` if one is given."""
        width = torch.finfo(dtype).bits // 8 if dtype else None
        return self.shards * self.shard_bytes(params, width)

    def unsharded_bytes(self, params: Iterable[nn.Parameter]) -> int:
        return self.padded_bytes(params, self.param_dtype)


@dataclass
class Traffic:
    """A tally of collectives by kind. Those over a single rank, or of no bytes, are not counted."""

    job: Job
    calls: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)

    def add(self, kind: str, size: int, times: int = 1) -> None:
        if (self.job.world_size if kind == "all_reduce" else self.job.shards) > 1 and size:
            self.calls[kind] += times
            self.bytes[kind] += times * size

    def gather(self, params: Params, times: int = 1) -> None:
        self.add("all_gather", self.job.unsharded_bytes(params), times)

    def reduce(self, params: Params) -> None:
        job, trained = self.job, [param for param in params if param.requires_grad]
        for dtype in dict.fromkeys(param.dtype for param in trained):
            batch = (param for param in trained if param.dtype == dtype)
            size = job.padded_bytes(batch, job.param_dtype and torch.float32)
            self.add("reduce_scatter", size)
            if job.world_size > job.shards:
                self.add("all_reduce", size // job.shards)


class Costs:
    def __init__(self, model: nn.Module, plan: Plan, job: Job) -> None:
        self._model, self._plan = model, plan
        named = dict(modules.named_parameters(model))
        self._params = list(named.values())
        self._unit_params = {unit.name: [named[n] for n in unit.parameters] for unit in plan.units}
        self._replicated = [named[name] for name in plan.replicated]
        self._adapters = {id(named[name]) for name in plan.adapters}
        self._blocks = [unit.name for unit in plan.units if unit.kind == "block"]
        self._block_index = {model.get_submodule(name): at for at, name in enumerate(self._blocks)}
        starts = units_that_start_graph(model, plan)
        reached = (at for at, name in enumerate(self._blocks) if name in starts)
        # Backward stops at this block, since nothing before it needs a gradient.
        self._first_reached = next(reached, len(self._blocks))
        self._frozen = {
            unit.name: [p for p in self._unit_params[unit.name] if not self._may_train(p)]
            for unit in sorted(plan.units, key=lambda unit: RESIDENT_ORDER.index(unit.kind))
        }
        self._set_job(job)

    def _set_job(self, job: Job) -> None:
        can_choose = fsdp2.api() is None or fsdp2.places_shards()
        thin = (id(p) for p in self._unit_params[""] if fsdp2.shard_dim(p.shape, job.shards))
        self.job, self._job = job, replace(job, on_dim_1=frozenset(thin if can_choose else ()))
        taken = within_budget([*self.frozen_bytes().values()], job.budget)
        self._resident = dict(compress(self._frozen.items(), taken))

    def under(self, **changes: Any) -> "Costs":
        """The same plan's costs, with some fields of the job changed."""
        other = copy.copy(self)
        Costs._set_job(other, replace(self.job, **changes))
        return other

    def frozen_bytes(self) -> dict[str, int]:
        """What each unit would take of the resident budget, in the order in which that is spent."""
        return {name: self._job.unsharded_bytes(each) for name, each in self._frozen.items()}

    def received(self) -> dict[str, int]:
        """The bytes that each unit's all-gather brings to a rank: all but its own shard."""
        job = self._job
        full = {
            name: job.unsharded_bytes(self._gathered_params(name)) for name in self._unit_params
        }
        return {name: size - size // job.shards for name, size in full.items()}

    def _may_train(self, param: nn.Parameter) -> bool:
        return param.requires_grad or id(param) in self._adapters

    def is_resident(self, unit: str) -> bool:
        return unit in self._resident

    def _gathered_params(self, unit: str) -> Params:
        """The parameters that the unit all-gathers in each pass: all but the resident ones."""
        return [
            p for p in self._unit_params[unit] if unit not in self._resident or self._may_train(p)
        ]

    def memory(self) -> dict[str, int]:
        """Bytes on the fullest rank, with AdamW. Activations are left out."""
        job = self._job
        sharded = [param for owned in self._unit_params.values() for param in owned]

        def stored(trained_only: bool) -> int:
            replicated = [p for p in self._replicated if p.requires_grad or not trained_only]
            mine = job.shard_bytes(p for p in sharded if p.requires_grad or not trained_only)
            return mine + sum(param.numel() * param.element_size() for param in replicated)

        def in_use(unit: str) -> int:
            params = self._gathered_params(unit)
            return job.unsharded_bytes(params) + job.unsharded_bytes(
                p for p in params if p.requires_grad
            )

        casts = [p for p in self._replicated if job.replicates_adapters and tensors.holds_values(p)]
        casts = [param for param in casts if job.param_dtype not in (None, param.dtype)]
        width = torch.finfo(job.param_dtype or torch.float32).bits // 8
        cast_bytes = sum(width * param.numel() * (1 + param.requires_grad) for param in casts)

        # The root stays gathered. So do the unit that is running and the one being fetched.
        others = sorted((in_use(unit.name) for unit in self._plan.units[1:]), reverse=True)
        return {
            "weights": stored(False),
            "scales": sum(StandIn.of(param).scale_bytes for param in self._params),
            "gradients": stored(True),
            "optimizer": 2 * stored(True),
            "resident": sum(map(job.unsharded_bytes, self._resident.values())),
            "gathered": cast_bytes + in_use("") + sum(others[:2] if job.reshard else others),
        }

    def ours(self) -> Traffic:
        """The collectives of one step under `apply_fsdp2`."""
        job, traffic = self._job, Traffic(self._job)
        units = self._plan.units
        # The blocks that backward all-gathers a second time.
        again = set(self._blocks[self._first_reached :] if job.reshard else ())
        paths = [name.split(".") for name in again]  # add the blocks that contain them
        again |= {".".join(path[:end]) for path in paths for end in range(len(path))} & {
            *self._blocks
        }
        if all(unit.kind != "head" for unit in units):
            again.discard(units[-1].name)  # the last unit stays gathered for backward
        for unit in units:
            traffic.gather(self._gathered_params(unit.name), 2 if unit.name in again else 1)
            traffic.reduce(self._unit_params[unit.name])
        # One all-reduce of int64 flags tells which parameters any rank used, and checks that the
        # ranks agree on the order of units, on hooks and on the replicated adapters.
        trained = sum(param.requires_grad for param in (*self._unit_params[""], *self._replicated))
        flags = 3 + 4 * job.replicates_adapters + trained
        if any(unit.trainable_numel for unit in units[1:]):
            flags += sum(len(unit.parameters) for unit in units[1:])
        traffic.add("all_reduce", 8 * (flags + 2 * job.world_size // job.shards))
        if job.budget and job.shards > 1:
            traffic.add("all_reduce", 8)  # has any rank edited a resident weight?
        replicated = [param for param in self._replicated if param.requires_grad]
        for dtype in {param.dtype for param in replicated}:
            size = torch.finfo(torch.promote_types(dtype, torch.float32)).bits // 8
            sizes = [size * param.numel() for param in replicated if param.dtype == dtype]
            for bucket in buckets(sizes):
                traffic.add("all_reduce", sum(sizes[bucket]))
        return traffic

    def stock(self, per_matrix: bool) -> Traffic:
        """The collectives of one step under plain `fully_shard` of the same blocks and the root,
        and with `per_matrix` of each trained layer too."""
        owners: dict[nn.Module, nn.Module] = {block: block for block in self._block_index}
        for layer in self._model.modules() if per_matrix else ():
            weight = modules.own_parameters(layer).get("weight")
            if weight is not None and weight.requires_grad and not any(modules.children(layer)):
                owners[layer] = layer
        owner_of: dict[int, nn.Module | None] = {}
        for param, owner in modules.parameters_by_owner(self._model, owners):
            owner_of[id(param)] = owner if owner_of.get(id(param), owner) is owner else None
        members: dict[nn.Module | None, list[nn.Parameter]] = {}
        for param in self._params:
            if param.ndim:
                members.setdefault(owner_of[id(param)], []).append(param)
        first, traffic = self._first_reached, Traffic(self.job)
        for owner, params in members.items():
            # Backward fetches one block ahead, even one that it never reaches.
            again = owner is not None and self._block_index.get(owner, first) >= first - 1
            traffic.gather(params, 2 if again and self._job.reshard else 1)
            traffic.reduce(params)
        return traffic

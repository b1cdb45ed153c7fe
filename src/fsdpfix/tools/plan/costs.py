"""What a plan costs each rank: memory, and the collectives of one training step.

A step is one forward and one backward pass, after the first, in which each block runs once.
A collective's bytes are those of its whole buffer, with FSDP's padding.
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
from ...quantization.packing import Packing

Params = Sequence[nn.Parameter]
_STAND_IN = "_fsdpfix_stand_in"


@dataclass(frozen=True)
class StandIn:
    """What a parameter on meta stands for, if it has the shape and dtype of a quantised one."""

    numel: int  # of the weight before it was quantised; 0 for scales
    scale_bytes: int = 0  # that are whole on every rank, and never sent

    def mark(self, data: torch.Tensor) -> nn.Parameter:
        param = nn.Parameter(data, requires_grad=False)
        vars(param).update({_STAND_IN: self, tensors.PACKING: Packing()})
        return param

    @staticmethod
    def of(param: torch.Tensor) -> "StandIn":
        """Any other parameter stands for itself."""
        return vars(param).get(_STAND_IN) or StandIn(param.numel())


@dataclass(frozen=True)
class Job:
    world_size: int
    shards: int  # ranks that share one replica of the model
    budget: float = 0  # bytes a rank for resident weights
    reshard: bool = True
    param_dtype: torch.dtype | None = None  # of a mixed-precision policy that reduces in float32
    replicates_adapters: bool = False
    by_columns: frozenset[int] = frozenset()  # the `id` of each parameter cut with no padding

    def shard_numel(self, param: nn.Parameter) -> int:
        if id(param) in self.by_columns:
            return param.numel() // self.shards
        return -(-param.shape[0] // self.shards) * math.prod(param.shape[1:])

    def shard_bytes(self, params: Iterable[nn.Parameter], width: int | None = None) -> int:
        def element_size(param: nn.Parameter) -> int:  # no policy casts what is quantised
            return width if width and tensors.holds_values(param) else param.element_size()

        return sum(self.shard_numel(param) * element_size(param) for param in params)

    def whole_bytes(self, params: Iterable[nn.Parameter], dtype: torch.dtype | None) -> int:
        width = torch.finfo(dtype).bits // 8 if dtype else None
        return self.shards * self.shard_bytes(params, width)

    def unsharded_bytes(self, params: Iterable[nn.Parameter]) -> int:
        return self.whole_bytes(params, self.param_dtype)


@dataclass
class Traffic:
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
            size = job.whole_bytes(batch, job.param_dtype and torch.float32)
            self.add("reduce_scatter", size)
            if job.world_size > job.shards:
                self.add("all_reduce", size // job.shards)


class Costs:
    def __init__(self, model: nn.Module, plan: Plan, job: Job) -> None:
        self._model, self._plan = model, plan
        named = dict(modules.named_parameters(model))
        self._params = list(named.values())
        self._owned = {unit.name: [named[n] for n in unit.parameters] for unit in plan.units}
        self._replicated = [named[name] for name in plan.replicated]
        self._adapters = {id(named[name]) for name in plan.adapters}
        self._blocks = [unit.name for unit in plan.units if unit.kind == "block"]
        self._numbers = {model.get_submodule(name): at for at, name in enumerate(self._blocks)}
        starts = units_that_start_graph(model, plan)
        reached = (at for at, name in enumerate(self._blocks) if name in starts)
        self._first_reached = next(reached, len(self._blocks))  # by backward
        self._frozen = {
            unit.name: [p for p in self._owned[unit.name] if not self._may_train(p)]
            for unit in sorted(plan.units, key=lambda unit: RESIDENT_ORDER.index(unit.kind))
        }
        self._set_job(job)

    def _set_job(self, job: Job) -> None:
        can_choose = fsdp2.api() is None or fsdp2.places_shards()
        flat = (id(p) for p in self._owned[""] if fsdp2.shard_dim(p.shape, job.shards))
        self.job, self._job = job, replace(job, by_columns=frozenset(flat if can_choose else ()))
        taken = within_budget([*self.frozen_bytes().values()], job.budget)
        self._resident = dict(compress(self._frozen.items(), taken))

    def under(self, **changes: Any) -> "Costs":
        """The same plan's costs, with some fields of the job changed."""
        other = copy.copy(self)
        Costs._set_job(other, replace(self.job, **changes))
        return other

    def frozen_bytes(self) -> dict[str, int]:
        """What each unit would take of the budget, in the order in which it is spent."""
        return {name: self._job.unsharded_bytes(each) for name, each in self._frozen.items()}

    def received(self) -> dict[str, int]:
        """The bytes that each unit's all-gather brings to a rank: all but its own shard."""
        job = self._job
        whole = {name: job.unsharded_bytes(self._live(name)) for name in self._owned}
        return {name: size - size // job.shards for name, size in whole.items()}

    def _may_train(self, param: nn.Parameter) -> bool:
        return param.requires_grad or id(param) in self._adapters

    def is_resident(self, unit: str) -> bool:
        return unit in self._resident

    def _live(self, unit: str) -> Params:
        """What the unit gathers in each pass."""
        return [p for p in self._owned[unit] if unit not in self._resident or self._may_train(p)]

    def memory(self) -> dict[str, int]:
        """Bytes on the fullest rank, with AdamW. Activations are left out."""
        job = self._job
        sharded = [param for owned in self._owned.values() for param in owned]

        def stored(wanted: bool) -> int:
            replicated = [p for p in self._replicated if p.requires_grad or not wanted]
            mine = job.shard_bytes(p for p in sharded if p.requires_grad or not wanted)
            return mine + sum(param.numel() * param.element_size() for param in replicated)

        def in_use(unit: str) -> int:
            live = self._live(unit)
            return job.unsharded_bytes(live) + job.unsharded_bytes(
                p for p in live if p.requires_grad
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
        job, traffic = self._job, Traffic(self._job)
        units = self._plan.units
        again = set(self._blocks[self._first_reached :] if job.reshard else ())
        paths = [name.split(".") for name in again]  # a block around one of those is reached too
        again |= {".".join(path[:end]) for path in paths for end in range(len(path))} & {
            *self._blocks
        }
        if all(unit.kind != "head" for unit in units):
            again.discard(units[-1].name)  # the last unit stays gathered for backward
        for unit in units:
            traffic.gather(self._live(unit.name), 2 if unit.name in again else 1)
            traffic.reduce(self._owned[unit.name])
        # One all-reduce of int64 tells which parameters some rank used, and compares the ranks'
        # order, hooks and replicated adapters.
        trained = sum(param.requires_grad for param in (*self._owned[""], *self._replicated))
        flags = 3 + 4 * job.replicates_adapters + trained
        if any(unit.trainable_numel for unit in units[1:]):
            flags += sum(len(unit.parameters) for unit in units[1:])
        traffic.add("all_reduce", 8 * (flags + 2 * job.world_size // job.shards))
        if job.budget and job.shards > 1 and not self._live(""):
            traffic.add("all_reduce", 8)  # has any rank edited a resident weight?
        replicated = [param for param in self._replicated if param.requires_grad]
        for dtype in {param.dtype for param in replicated}:
            size = torch.finfo(torch.promote_types(dtype, torch.float32)).bits // 8
            sizes = [size * param.numel() for param in replicated if param.dtype == dtype]
            for bucket in buckets(sizes):
                traffic.add("all_reduce", sum(sizes[bucket]))
        return traffic

    def stock(self, per_matrix: bool) -> Traffic:
        """Plain `fully_shard` on the same blocks, the root and perhaps each trained layer."""
        owners: dict[nn.Module, nn.Module] = {block: block for block in self._numbers}
        for layer in self._model.modules() if per_matrix else ():
            weight = modules.own_parameters(layer).get("weight")
            if weight is not None and weight.requires_grad and not any(modules.children(layer)):
                owners[layer] = layer
        homes: dict[int, nn.Module | None] = {}
        for param, owner in modules.parameters_by_owner(self._model, owners):
            homes[id(param)] = owner if homes.get(id(param), owner) is owner else None
        members: dict[nn.Module | None, list[nn.Parameter]] = {}
        for param in self._params:
            if param.ndim:
                members.setdefault(homes[id(param)], []).append(param)
        first, traffic = self._first_reached, Traffic(self.job)
        for owner, params in members.items():
            # Backward fetches one block ahead, even one that it never reaches.
            again = owner is not None and self._numbers.get(owner, first) >= first - 1
            traffic.gather(params, 2 if again and self._job.reshard else 1)
            traffic.reduce(params)
        return traffic

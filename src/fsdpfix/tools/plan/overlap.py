"""An estimate of whether each block's all-gather is hidden behind computation.

FSDP prefetches only one block ahead, so time to spare in one block is of no use to a later one, and
each block is judged alone. Only the forward pass is estimated, since it is the tighter one:
backward gathers no more, and computes as much for a frozen weight and twice as much for a trained
one.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...compat import modules, tensors
from ...planning.plan import Plan
from ...planning.sizes import budget_text, least_budget, parse_budget
from ..models.stand_ins import StandIn
from .costs import Costs

_EXPERTS = re.compile(r"(moe_)?n(um)?_(local_|routed_)?experts")
_CHOSEN = re.compile(r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts")


@dataclass(frozen=True)
class Rates:
    tokens: int  # on one rank, in one micro-batch
    flops_per_second: float
    bytes_per_second: float  # that a rank receives during an all-gather
    node_size: int | None = None
    node_bytes_per_second: float | None = None


@dataclass(frozen=True)
class Overlap:
    """The estimate for one forward pass. The times are sums over the blocks."""

    hidden: bool
    hidden_from_tokens: int | None  # None if there is no computation to hide behind
    compute_seconds: float
    gather_seconds: float
    wait_seconds: float
    other_gather_seconds: float  # the root, embedding and head, which the verdict leaves out
    memory_per_rank: int


def _setting(config: Any, key: re.Pattern[str]) -> int | None:
    """The first positive integer in `config` or its sub-configs whose name matches `key`."""
    values = getattr(config, "__dict__", {})
    found = [value for name, value in values.items() if key.fullmatch(name)]
    found = [min(each) if isinstance(each, list) and each else each for each in found]  # by layer
    found += [_setting(inner, key) for name, inner in values.items() if name.endswith("_config")]
    return next((each for each in found if type(each) is int and each > 0), None)


def block_flops(
    model: nn.Module, plan: Plan, shares: Mapping[nn.Module, float] | None = None
) -> dict[str, float]:
    """The FLOPs of one token in each block: two for each element of a matrix that it passes
    through.

    `shares` gives the share of the tokens for layers that do not see them all. Routed experts are
    counted by the share of them that a token uses.
    """
    seen = {each: share for layer, share in (shares or {}).items() for each in layer.modules()}
    units = {model.get_submodule(unit.name): unit.name for unit in plan.units}
    flops = dict.fromkeys(units.values(), 0.0)

    def visit(module: nn.Module, unit: str, count: int, chosen: int, routed: bool) -> None:
        unit, config = units.get(module, unit), vars(module).get("config")
        if experts := _setting(config, _EXPERTS):
            count, chosen = experts, min(_setting(config, _CHOSEN) or 1, experts)
        routed |= isinstance(module, nn.ModuleList | nn.ModuleDict) and is_experts(module, count)
        for param in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            fused = param.ndim == 3 and len(param) == count
            share = seen.get(module, chosen / count if routed or fused else 1)
            is_matrix = param.ndim > 1 or tensors.is_packed(param)
            flops[unit] += 2 * StandIn.of(param).numel * share * is_matrix
        for key, child in modules.children(module):  # some fuse their experts in two dimensions
            visit(child, unit, count, chosen, routed or key == "experts")

    def is_experts(members: Any, count: int) -> bool:  # and not a stack of as many blocks
        return len(members) == count and units.keys().isdisjoint(members.modules())

    visit(model, "", 1, 1, False)
    return {unit.name: flops[unit.name] for unit in plan.units if unit.kind == "block"}


def _in_node(costs: Costs, rates: Rates) -> int:
    """The most ranks that a group can have and stay inside a node. Its divisors stay inside too."""
    node, world = rates.node_size or 1, costs.job.world_size
    return world if world <= node else math.gcd(node, world)


def _seconds(costs: Costs, flops: dict[str, float], rates: Rates) -> dict[str, tuple[float, float]]:
    """For each unit, the time of its all-gather and that of one token's computation."""
    in_node = _in_node(costs, rates) % costs.job.shards == 0
    speed = (in_node and rates.node_bytes_per_second) or rates.bytes_per_second
    return {
        unit: (size / speed, flops.get(unit, 0) / rates.flops_per_second)
        for unit, size in costs.received().items()
    }


def _tokens_to_hide(gather: float, token: float) -> float:
    """How many tokens, at `token` seconds each, take at least `gather` seconds to compute."""
    # Round first, or a floating-point error in an exact ratio would add a token.
    return math.ceil(round(gather / token, 6)) if token else math.inf if gather else 0


def estimate(costs: Costs, flops: dict[str, float], rates: Rates) -> Overlap:
    seconds = _seconds(costs, flops, rates)
    blocks = [seconds[name] for name in flops]
    others = sum(gather for name, (gather, _) in seconds.items() if name not in flops)
    if not blocks:  # nothing computes until the root is gathered
        blocks, others = [(others, 0.0)], 0.0
    least = max(_tokens_to_hide(*each) for each in blocks)
    return Overlap(
        hidden=rates.tokens >= least,
        hidden_from_tokens=int(least) if least < math.inf else None,
        compute_seconds=sum(rates.tokens * token for _, token in blocks),
        gather_seconds=sum(gather for gather, _ in blocks),
        wait_seconds=sum(max(0.0, gather - rates.tokens * token) for gather, token in blocks),
        other_gather_seconds=others,
        memory_per_rank=sum(costs.memory().values()),
    )


def with_resident(costs: Costs, flops: dict[str, float], rates: Rates) -> dict[str, Any] | None:
    """The smallest budget that hides every block's all-gather, if one does."""
    seconds, sizes = _seconds(costs.under(budget=0), flops, rates), costs.frozen_bytes()
    late = [_tokens_to_hide(*seconds[name]) > rates.tokens for name in flops]
    exact = least_budget([sizes[name] for name in flops], late)
    for text in budget_text(exact), str(exact):  # rounding up may let another block take the room
        if (found := estimate(costs.under(budget=parse_budget(text)), flops, rates)).hidden:
            return {"budget": text, **vars(found)}
    return None


def with_hybrid(costs: Costs, flops: dict[str, float], rates: Rates) -> dict[str, Any] | None:
    """The largest shard group inside a node that hides the all-gathers. Failing that, the largest
    one, if it shortens the wait."""
    job, now = costs.job, estimate(costs, flops, rates)
    node, meshes = _in_node(costs, rates), []
    for size in range(min(node, job.shards - 1), 1, -1):
        if node % size == 0:
            found = estimate(costs.under(shards=size), flops, rates)
            meshes.append({"mesh": (job.world_size // size, size), **vars(found)})
    better = [each for each in meshes[:1] if each["wait_seconds"] < now.wait_seconds]
    return next(iter([each for each in meshes if each["hidden"]] or better), None)

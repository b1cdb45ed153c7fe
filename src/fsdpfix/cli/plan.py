"""`fsdpfix plan`."""

import argparse
import dataclasses
from typing import Any

from ..errors import FsdpFixError, size
from ..planning import Plan
from ..planning.costs import Costs, Job, Traffic
from . import estimate, models, output
from .request import read_request

_KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_MEMORY = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state (AdamW)",
    "resident": "resident weights",
    "gathered": "units in use (an estimate)",
    "total": "total",
}


def examine(args: argparse.Namespace) -> tuple[Plan, dict[str, Any]]:
    rates = estimate.read_rates(args)
    request = read_request(args)
    recipe, settings, world = request.recipe, request.settings, args.world_size
    if settings.hybrid and not (args.fsdp_size or settings.fsdp_size):
        raise FsdpFixError(
            f"{args.config} asks for hybrid sharding, and has no num_processes and num_machines. "
            "Give the ranks of one machine as --fsdp-size."
        )
    shards = args.fsdp_size or min(settings.fsdp_size or world, world)
    if world % shards:
        raise FsdpFixError(f"An FSDP size of {shards} does not divide the world size, {world}.")
    if args.load_in_4bit and recipe.adapter is None:
        raise FsdpFixError("--load-in-4bit needs an adapter to train. Give a --rank above 0.")
    model: Any = recipe.on_meta()
    plan = request.plan(model)
    dtype, replicates = request.param_dtype, request.replicate_adapters
    quantised = getattr(recipe.config, "quantization_config", None)
    bnb = quantised if isinstance(quantised, dict) else {}
    packed: frozenset[int] = frozenset()
    if args.load_in_4bit or (rates and bnb.get("load_in_4bit")):
        packed = models.four_bit_weights(model, bnb.get("llm_int8_skip_modules") or ())
    job = Job(world, shards, request.budget, settings.reshard, dtype, replicates, packed=packed)
    costs = Costs(model, plan, job)
    memory = costs.memory()
    facts = request.facts(model)
    notes = ["Activations are left out of the memory figures."]
    if packed:
        notes.append("Linear layers are counted in 4 bits, without their scales.")
    elif quantised:
        notes.append(f"The model is quantised, but is counted here in {facts['dtype']}.")
    if plan.towers and 2 * plan.units[0].numel > sum(unit.numel for unit in plan.units):
        notes.append(
            "Most of the model is in the root, which is unsharded whole. If every rank runs those "
            "blocks (LayerDrop is off, or each batch has an image), name their class in --config."
        )
    return plan, {
        "model": args.model,
        **facts,
        "param_dtype": args.param_dtype,
        "world_size": world,
        "fsdp_size": shards,
        "trainable_numel": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "units": [
            {**dataclasses.asdict(unit), "resident": costs.is_resident(unit.name)}
            for unit in plan.units
        ],
        "towers": plan.towers,
        "replicated": plan.replicated,
        "memory_per_rank": {**memory, "total": sum(memory.values())},
        "step": {
            "fsdpfix": _counts(costs.ours()),
            "per_block": _counts(costs.stock(per_matrix=False)),
            "per_matrix": _counts(costs.stock(per_matrix=True)),
        },
        "notes": notes,
        **({"estimate": estimate.examine(model, plan, costs, rates)} if rates else {}),
    }


def _counts(traffic: Traffic) -> dict[str, Any]:
    return {
        "collectives": sum(traffic.calls.values()),
        "bytes": sum(traffic.bytes.values()),
        **{kind: {"calls": traffic.calls[kind], "bytes": traffic.bytes[kind]} for kind in _KINDS},
    }


def show(plan: Plan, facts: dict[str, Any]) -> None:
    say = output.say
    say(f"{facts['model']}: {facts['architecture']} in {facts['dtype']}", "bold")
    say(f"Adapter: {facts['adapter']}")
    say(f"Parameters: {facts['numel']:,}, of which {facts['trainable_numel']:,} are trained")
    hybrid = f", in groups of {facts['fsdp_size']:,}" * (facts["fsdp_size"] < facts["world_size"])
    policy = f", computing in {facts['param_dtype']}" * bool(facts["param_dtype"])
    say(f"Ranks: {facts['world_size']:,}{hybrid}{policy}")

    rows = [
        (name, count, f"{unit.numel:,}", f"{unit.trainable_numel:,}", unit.reason)
        for name, count, unit in plan.folded()
    ]
    output.table(("Unit", "Count", "Parameters each", "Trained", "Why"), rows, (1, 2, 3))
    why = "as asked" if facts["replicate_adapters"] else "since FSDP cannot shard them"
    exceptions = {
        "In the root, since a rank may skip them": plan.towers,
        f"Whole on every rank, {why}": plan.replicated,
    }
    for label, names in exceptions.items():
        if names:
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            say(f"{label}: {', '.join(names[:3])}{more}")
    if resident := sum(unit["resident"] for unit in facts["units"]):
        say(f"Resident: the frozen weights of {resident} of {len(plan.units)} units")

    memory = facts["memory_per_rank"]
    sizes = [(_MEMORY[k], size(memory[k])) for k in _MEMORY if k != "resident" or resident]
    output.table(("Memory per rank", "Size"), sizes, (1,))
    for note in facts["notes"]:
        say(note)

    steps = [
        (
            layout.replace("_", "-"),
            *(f"{counts[kind]['calls']:,}" for kind in _KINDS),
            f"{counts['collectives']:,}",
            size(counts["bytes"]),
        )
        for layout, counts in facts["step"].items()
    ]
    headers = "Layout", "All-gather", "Reduce-scatter", "All-reduce", "Collectives", "Bytes a step"
    output.table(headers, steps, range(1, 6))
    if "estimate" in facts:
        estimate.show(facts["estimate"])

"""`fsdpfix plan`."""

import argparse
import math
from dataclasses import asdict, replace
from typing import Any

from ...compat import modules, tensors
from ...errors import FsdpFixError, size
from ...planning import Plan
from ...quantization.notes import on_experts
from .. import output
from ..check import parallel
from ..cli_options import CliOptions, describe, read_options
from ..config_file import Settings
from ..models.stand_ins import StandIn
from . import advice, dominance, estimate, memory
from .costs import Costs, Job, Traffic
from .peak import has_small_adapters

_KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_STORED = {
    "weights": "weights",
    "scales": "scales, whole on every rank",
    "gradients": "gradients",
    "optimizer": "optimizer state (AdamW)",
    "resident": "resident weights",
}


def examine(args: argparse.Namespace) -> tuple[Plan, dict[str, Any]]:
    rates = estimate.read_rates(args)
    memory.require_tokens(args)
    sizes = parallel.validated(parallel.Sizes(args.world_size, args.tp, args.ep, "--world-size"))
    options = read_options(args)
    if sizes.flags:  # under --ep, the adapter covers the experts too
        adapter = parallel.fitted(options, sizes)[0].recipe.adapter
        options = replace(options, recipe=replace(options.recipe, adapter=adapter))
    given, settings, world = options, options.settings, args.world_size
    shards = _fsdp_size(args, settings)
    model = options.on_meta()
    plan = options.plan(model)
    if args.compile and has_small_adapters(model, plan):
        options = replace(options, replicate_adapters=True)
        plan = options.plan(model)
    dtype, replicates = options.param_dtype, options.replicate_adapters
    job = Job(world, shards, options.budget, settings.reshard, dtype, replicates)
    costs = Costs(model, plan, job)
    plan = _with_logical_counts(plan, model)
    facts = {
        "model": args.model,
        **options.facts(model),
        "param_dtype": args.param_dtype,
        "world_size": world,
        "fsdp_size": shards,
        "tp": args.tp,
        "ep": args.ep,
        "trainable_numel": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "units": [
            {**asdict(unit), "resident": costs.is_resident(unit.name)} for unit in plan.units
        ],
        "towers": plan.towers,
        "replicated": plan.replicated,
        "peak": None,
    }
    stored = costs.memory()
    if not sizes.flags:  # `Costs` knows only FSDP
        facts["memory_per_rank"] = {**stored, "total": sum(stored.values())}
        facts["step"] = {
            "fsdpfix": _counts(costs.ours()),
            "per_block": _counts(costs.stock(per_matrix=False)),
            "per_matrix": _counts(costs.stock(per_matrix=True)),
        }
    notes = [
        "Activations are left out, and are often the largest part. For the peak, give --tokens."
    ]
    if args.tokens:
        budget = options.budget if sizes.flags or options.budget == math.inf else stored["resident"]
        peak, notes = memory.examine(args, given, model, plan, shards, budget)
        facts |= peak
    facts["notes"] = notes + _on_model(args, options, model, plan, costs)
    if rates:
        facts["estimate"] = found = estimate.examine(options.recipe, model, plan, costs, rates)
        if resident := found["resident"]:
            added = resident["memory_per_rank"] - found["memory_per_rank"]
            needed = facts.get("needed")
            resident["fits"] = needed and needed + advice.with_fragments(added) <= args.memory
    return plan, facts


def _fsdp_size(args: argparse.Namespace, settings: Settings) -> int:
    if settings.hybrid and not (args.fsdp_size or settings.fsdp_size):
        raise FsdpFixError(
            f"{args.config} asks for hybrid sharding, and has no num_processes and num_machines. "
            "Give the ranks of one machine as --fsdp-size."
        )
    ranks = args.world_size // args.tp
    shards = args.fsdp_size or min(settings.fsdp_size or ranks, ranks)
    if ranks % shards:
        over = " over --tp" * (args.tp > 1)
        raise FsdpFixError(
            f"An FSDP size of {shards} does not divide the world size{over}, {ranks}."
        )
    return shards


def _on_model(
    args: argparse.Namespace, options: CliOptions, model: Any, plan: Plan, costs: Costs
) -> list[str]:
    """Notes on how the model was read, and on a plan that saves little."""
    notes, settings = [*options.recipe.notes], options.settings
    if options.recipe.is_diffusers and not args.dtype:
        notes.append("A diffusers config has no dtype. If you load it in 16 bits, give --dtype.")
    notes += _on_quantization(options, model, str(options.recipe.dtype).removeprefix("torch."))
    if plan.towers and 2 * plan.units[0].numel > sum(unit.numel for unit in plan.units):
        notes.append(
            "Most of the model is in the root, which is unsharded all at once. If every rank runs "
            "the blocks in it (LayerDrop is off, or each batch has an image), name their class in "
            "--config."
        )
    elif costs.job.shards > 1 and settings.reshard:
        notes += dominance.notes(model, plan, costs, settings.wrap)
    return notes


def _with_logical_counts(plan: Plan, model: Any) -> Plan:
    """`plan` with each quantised weight counted as before quantisation, and scales as nothing."""
    numel = {name: StandIn.of(param).numel for name, param in modules.named_parameters(model)}
    units = (replace(unit, numel=sum(numel[n] for n in unit.parameters)) for unit in plan.units)
    return replace(plan, units=tuple(units))


def _on_quantization(options: CliOptions, model: Any, dtype: str) -> list[str]:
    """Notes on what the scheme leaves unquantised, and on what the figures assume."""
    if options.scheme is None:
        why = options.why_unquantized
        return [f"{why}. It is counted here in {dtype}, as if it were not."] if why else []
    found = [on_experts(model, is_quantized=True)]
    if not any(map(tensors.is_packed, model.parameters())):
        found.append(f"{options.scheme.name} quantises none of this model's weights.")
    elif options.scheme.name == "fp8" and not options.keeps_fp8(model):
        found.append(
            "These figures need a GPU with FP8 matrix products. On any other device the base stays "
            "in FP8 only under plain LoRA on linear layers, and this adapter has it dequantised."
        )
    return list(filter(None, found))


def _counts(traffic: Traffic) -> dict[str, Any]:
    return {
        "collectives": sum(traffic.calls.values()),
        "bytes": sum(traffic.bytes.values()),
        **{kind: {"calls": traffic.calls[kind], "bytes": traffic.bytes[kind]} for kind in _KINDS},
    }


def show(plan: Plan, facts: dict[str, Any]) -> None:
    say = output.say
    say(describe(facts), "bold")
    say(f"Adapter: {facts['adapter']}")
    say(f"Parameters: {facts['numel']:,}, of which {facts['trainable_numel']:,} are trained")
    hybrid = f", in groups of {facts['fsdp_size']:,}" * (facts["fsdp_size"] < facts["world_size"])
    hybrid += "".join(f", {key} {facts[key]}" for key in ("tp", "ep") if facts[key] > 1)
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
        f"Replicated on every rank, {why}": plan.replicated,
    }
    for label, names in exceptions.items():
        if names:
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            say(f"{label}: {', '.join(names[:3])}{more}")
    if resident := sum(unit["resident"] for unit in facts["units"]):
        say(f"Resident: the frozen weights of {resident} of {len(plan.units)} units")

    if "step" in facts:
        _show_traffic(facts["step"])
    if "estimate" in facts:
        estimate.show(facts["estimate"])
    if facts["peak"]:
        memory.show_peak(facts)
    elif stored := facts.get("memory_per_rank"):
        shown = (key for key in _STORED if stored[key] or key not in ("scales", "resident"))
        sizes = [(_STORED[key], size(stored[key])) for key in shown]
        output.table(("Stored on each rank", "Size"), sizes, (1,))
    for note in facts["notes"]:
        say(note)
    if "fits" in facts:
        memory.show_verdict(facts)


def _show_traffic(layouts: dict[str, Any]) -> None:
    steps = [
        (
            layout.replace("_", "-"),
            *(f"{counts[kind]['calls']:,}" for kind in _KINDS),
            f"{counts['collectives']:,}",
            size(counts["bytes"]),
        )
        for layout, counts in layouts.items()
    ]
    headers = "Layout", "All-gather", "Reduce-scatter", "All-reduce", "Collectives", "Bytes a step"
    output.table(headers, steps, range(1, 6))

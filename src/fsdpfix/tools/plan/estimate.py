"""The estimate in `fsdpfix plan` of whether computation hides the all-gathers: flags and output."""

import argparse
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...errors import FsdpFixError, size
from ...planning import Plan
from .. import output
from ..check import diffusion_samples, shrunken
from ..models.building import Recipe
from . import overlap
from .costs import Costs

_NEEDED, _OF_NODE = ("tokens", "tflops", "bandwidth"), ("node_size", "node_bandwidth")


def read_rates(args: argparse.Namespace) -> overlap.Rates | None:
    """The hardware's rates from the flags, or None if no estimate is asked for."""
    keys = _NEEDED + _OF_NODE * any(getattr(args, key) for key in _OF_NODE)
    flags = {f"--{key.replace('_', '-')}": getattr(args, key) for key in keys}
    if not any(value for flag, value in flags.items() if flag != "--tokens"):
        return None
    if missing := [flag for flag, value in flags.items() if value is None]:
        given = next(flag for flag in reversed(flags) if flags[flag])
        raise FsdpFixError(f"With {given}, the estimate also needs {' and '.join(missing)}.")
    if args.tp > 1 or args.ep > 1:
        raise FsdpFixError("The estimate of all-gathers does not cover --tp or --ep.")
    node = args.node_size, args.node_bandwidth
    return overlap.Rates(args.tokens, args.tflops * 1e12, args.bandwidth, *node)


def examine(
    recipe: Recipe, model: Any, plan: Plan, costs: Costs, rates: overlap.Rates
) -> dict[str, Any]:
    shares = None
    if recipe.is_diffusers:
        try:
            shares = _token_shares(recipe, model.get_base_model() if recipe.adapter else model)
        except FsdpFixError as error:
            raise FsdpFixError(
                "--tokens needs a run of the shrunken model, to see which layers the tokens "
                "reach. No made-up input fits this one, so leave out the estimate's flags."
            ) from error
    given = costs, overlap.block_flops(model, plan, shares), rates
    now = overlap.estimate(*given)
    return {
        **vars(rates),
        **vars(now),
        "resident": None if now.hidden else overlap.with_resident(*given),
        "hybrid": None if now.hidden else overlap.with_hybrid(*given),
    }


def _token_shares(full: Recipe, model: nn.Module) -> dict[nn.Module, float]:
    """The share of the tokens that each layer of a diffusers `model` sees, measured by running a
    shrunken version of it.

    They differ widely: a modulation layer sees one vector for each sample, and each level of a UNet
    sees a quarter of the tokens of the level above.
    """
    recipe, _ = shrunken.smallest(replace(full, dtype=torch.float32))
    small = recipe.base()
    rows = diffusion_samples.first_that_runs(small).rows
    shares, most = {}, max(rows.values())

    def visit(module: nn.Module, twin: nn.Module) -> None:
        twins = dict(twin.named_children())
        if not twins:
            shares[module] = rows.get(twin, 0) / most
        for key, child in module.named_children() if twins else ():
            visit(child, twins.get(key, [*twins.values()][-1]))

    visit(model, small)
    return shares


def show(facts: dict[str, Any]) -> None:
    def speed(rate: float) -> str:
        return f"{rate / 1e9:,g} GB/s ({rate / 1.25e8:,g} Gb/s)"

    def row(label: str, each: dict[str, Any]) -> list[str]:
        least = each["hidden_from_tokens"]
        times = (f"{1000 * each[f'{key}_seconds']:,.1f}" for key in ("compute", "gather", "wait"))
        start = "never" if least is None else f"{least:,}"
        memory = size(max(0, each["memory_per_rank"] - facts["memory_per_rank"]))
        return [label, "yes" if each["hidden"] else "no", start, *times, memory]

    say, resident, hybrid, node = output.say, facts["resident"], facts["hybrid"], facts["node_size"]
    say()
    say(f"Estimate: the all-gathers are {'not ' * (not facts['hidden'])}hidden", "bold")
    inside = f"; {speed(facts['node_bytes_per_second'])} in a node of {node}" if node else ""
    compute = f"{facts['tokens']:,} tokens a rank at {facts['flops_per_second'] / 1e12:,g} TFLOP/s"
    say(f"{compute} and {speed(facts['bytes_per_second'])}{inside}")
    rows = [row("as planned", facts)]
    rows += [row(f"--resident {resident['budget']}", resident)] if resident else []
    rows += (
        [row("--fsdp-size {1}: mesh ({0}, {1})".format(*hybrid["mesh"]), hybrid)] if hybrid else []
    )
    times = "Compute ms", "Gather ms", "Wait ms"
    headers = "Blocks, forward", "Hidden", "From tokens", *times, "Adds"
    output.table(headers, rows, range(2, 7))
    if resident and resident["fits"] is False:
        say(f"--resident {resident['budget']} does not fit in the device's memory.")
    elif resident and resident["fits"] is None:
        say("To see whether those weights fit on the device, give --memory.")
    if not (facts["hidden"] or resident):
        say("No --resident budget hides them: it keeps only frozen weights, and needs blocks.")
    if not (facts["hidden"] or hybrid):
        unknown = "To try a hybrid mesh, give --node-size and --node-bandwidth."
        say("No hybrid mesh helps." if node else unknown)
    if others := 1000 * facts["other_gather_seconds"]:
        say(f"As planned, the root, embedding and head add up to {others:,.1f} ms of waiting.")
    say("Calculated, not measured. Attention scores, latency and gradient traffic are left out.")

"""`fsdpfix check`."""

import argparse
import dataclasses
import math
import platform
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import nn

from .. import __version__, wrap
from ..checking import Report, samples, shrinking, verify
from ..compat import fsdp2, tensors, versions
from ..errors import FsdpFixError
from ..quantization.notes import on_experts
from . import output, quantizing
from .models import Recipe, for_fewer_layers, with_adapter
from .request import Request, describe, read_request

MOST_PARAMETERS = 200_000_000  # every rank holds the shrunken model a few times over


def examine(args: argparse.Namespace) -> tuple[Report, dict[str, Any]]:
    generation = _generation(args)
    request = read_request(args, torch.float32)
    if generation == 1 and request.budget:
        raise FsdpFixError("--resident needs FSDP2.")
    if generation == 1 and request.replicate_adapters:
        raise FsdpFixError("--replicate-adapters needs FSDP2.")
    recipe, batches = _shrunken(request.recipe)
    request, notes = _on_shrunken(request, recipe)
    model = request.on_meta()
    plan = request.plan(model)  # here a bad wrap config is bad input
    report = verify(
        partial(_build, request, "cpu" if _on_cpu(args) else "cuda"),
        batches,
        partial(_shard, generation, request),
        ranks=args.ranks,
        steps=args.steps,
        loss=samples.loss_of,
        tolerance=args.tolerance,
        device=args.device,
        timeout=args.timeout,
    )
    gaps = [
        {**dataclasses.asdict(gap), "share": gap.share if math.isfinite(gap.share) else None}
        for gap in report.gaps
    ]
    return report, {
        "ok": report.ok,
        "verdict": str(report),
        "versions": _versions(),
        "model": args.model,
        **request.facts(model),
        "fsdp": generation,
        "blocks": sum(unit.kind == "block" for unit in plan.units),
        "towers": plan.towers,
        "batches": [sample.kind for sample in batches.samples],
        "inputs_not_tried": batches.missed,
        "notes": notes,
        **dataclasses.asdict(report),
        "gaps": gaps,
    }


def _on_cpu(args: argparse.Namespace) -> bool:
    return args.device == "cpu" or torch.cuda.device_count() < args.ranks


def _generation(args: argparse.Namespace) -> int:
    generation = args.fsdp or (2 if fsdp2.api() else 1)
    if generation == 2:
        fsdp2.keywords()  # it refuses if there is no FSDP2
    if _on_cpu(args) and (first := versions.first_torch_for_cpu(generation)):
        other = "" if versions.first_torch_for_cpu(1) else ", or pass --fsdp 1"
        raise FsdpFixError(
            f"FSDP{generation} in torch {torch.__version__} needs a GPU for each rank. "
            f"To check on CPU, use torch {first} or later{other}."
        )
    return generation


def _shrunken(full: Recipe) -> tuple[Recipe, samples.Batches]:
    """The smallest version of the model that runs, and batches for it."""
    failure: FsdpFixError | None = None
    second_best = None
    for config in shrinking.candidates(full.config):
        recipe = dataclasses.replace(full, config=config, adapter=for_fewer_layers(full.adapter))
        try:
            with torch.device("meta"):
                empty = recipe.base()
            numel = sum(each.numel() for each in (*empty.parameters(), *empty.buffers()))
            if numel > MOST_PARAMETERS:
                raise failure or FsdpFixError(
                    f"Cannot shrink this model below {numel:,} parameters, and the limit is "
                    f"{MOST_PARAMETERS:,}. Give a smaller config, or call fsdpfix.verify."
                )
            torch.manual_seed(0)
            batches = samples.make_batches(recipe.base().train())
            if not batches.missed:
                return recipe, batches
            second_best = second_best or (recipe, batches)
        except FsdpFixError as error:
            failure = failure or error
    if second_best is None:
        raise failure or FsdpFixError("Cannot shrink this model.")
    return second_best


def _on_shrunken(full: Request, recipe: Recipe) -> tuple[Request, list[str]]:
    """The request for the shrunken model, and how its quantisation differs from the real one."""
    request, why = dataclasses.replace(full, recipe=recipe), full.why_unquantized
    if full.scheme and full.scheme.library == "torchao":
        full.on_meta()  # it refuses blocks that do not divide the real model's weights
    if full.scheme and full.scheme.name == "fp8" and not full.keeps_fp8(request.on_meta()):
        why = "With no FP8 matrix product, a base stays in FP8 only under plain LoRA on linear "
        why += "layers, which --targets can name"
    if why or not full.scheme:
        notes = [f"{why}. The model is checked unquantised."] if why else []
        return dataclasses.replace(request, scheme=None), notes
    with torch.device("meta"):
        base = recipe.base().requires_grad_(False)
        scheme = quantizing.fitted(full.scheme, base)
    notes = ["The fused experts are not quantised."] if on_experts(base, is_quantized=True) else []
    if scheme.block != full.scheme.block:
        new, old = ("{} x {}".format(*each.block) for each in (scheme, full.scheme))
        notes.append(f"Scales cover blocks of {new}, since {old} do not divide these weights.")
    if scheme.name == "fp8":
        notes.append("No FP8 matrix product runs: each layer dequantises its weight for a call.")
    return dataclasses.replace(request, scheme=scheme), notes


def _build(request: Request, device: str) -> nn.Module:
    base = request.recipe.base()
    adapter = request.recipe.adapter_for(base)
    if request.scheme:
        base = quantizing.quantized(base, request.scheme, device)
    return _without_zeros(with_adapter(base, adapter).train())


def _without_zeros(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for param in model.parameters():
            # A zero, as in lora_B or a gate, would hide the gradients behind it.
            if tensors.holds_values(param) and not param.any():
                param.normal_(std=0.02)
    return model


def _shard(generation: int, request: Request, model: nn.Module) -> nn.Module:
    dtype, settings = request.param_dtype, request.settings
    if generation == 1:
        fsdp = torch.distributed.fsdp
        kwargs: dict[str, Any] = {"device_id": next(model.parameters()).device}
        kwargs["mixed_precision"] = dtype and fsdp.MixedPrecision(dtype, torch.float32)
        return wrap.apply_fsdp1(model, kwargs, settings.wrap)
    options = {
        "mp_policy": dtype and fsdp2.api().MixedPrecisionPolicy(dtype, torch.float32),
        "reshard_after_forward": None if settings.reshard else False,
    }
    resident, replicate = str(request.budget), request.replicate_adapters
    return wrap.apply_fsdp2(
        model, options, settings.wrap, resident=resident, replicate_adapters=replicate
    )


def _versions() -> dict[str, str]:
    found = {"fsdpfix": __version__, "torch": str(torch.__version__)}
    for package in "transformers", "peft":
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {**found, "Python": platform.python_version()}


def show(report: Report, facts: dict[str, Any]) -> None:
    say = output.say
    say(", ".join(f"{name} {version}" for name, version in facts["versions"].items()))
    say(
        f"{describe(facts)}, with {facts['numel']:,} random parameters and {facts['blocks']} "
        "blocks as units"
    )
    say(f"Adapter: {facts['adapter']}")
    kinds = facts["batches"]
    inputs = f"ranks that differ ({', '.join(kinds)})" if len(kinds) > 1 else f"{kinds[0]} batches"
    say(f"FSDP{facts['fsdp']}, {report.steps} steps, {inputs}")
    for kind in facts["inputs_not_tried"]:
        say(f"No made-up {kind} fits this model. To try one, use fsdpfix.verify.", "yellow")
    for note in facts["notes"]:
        say(note, "yellow")
    rows = [(gap.stage, f"{gap.share:.2g}", f"{gap.tensor} ({gap.where})") for gap in report.gaps]
    if rows:
        output.table(("Compared", "Gap", "Worst"), rows, (1,))
    say()
    say(report, "bold green" if report else "bold red")

"""`fsdpfix check`."""

import argparse
import dataclasses
import math
import platform
import tempfile
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import __version__, wrap
from ...compat import fsdp2, tensors, versions
from ...errors import FsdpFixError
from ...quantization.notes import on_experts
from .. import output
from ..models import sources
from ..models.building import Recipe, with_adapter
from ..request import CliOptions, describe, read_request
from ..verify import Report, verify
from ..verify.launch import choose_launcher
from ..verify.training import Trial, adamw
from ..verify.verification import run_trial
from . import parallel, quantizing, samples, shrunken


def examine(args: argparse.Namespace) -> tuple[Report, dict[str, Any]]:
    sizes = parallel.read_sizes(args)
    args.ranks = sizes.ranks
    generation = _generation(args)
    request = read_request(args, torch.float32)
    if generation == 1 and request.budget:
        raise FsdpFixError("--resident needs FSDP2.")
    if generation == 1 and request.replicate_adapters:
        raise FsdpFixError("--replicate-adapters needs FSDP2.")
    if generation == 1 and request.compile:
        raise FsdpFixError("--compile needs FSDP2.")
    request, cut_notes = parallel.fitted(request, sizes)
    recipe, batches = shrunken.smallest(request.recipe, sizes.tp, sizes.ep)
    config_notes = list(request.recipe.notes)
    request, notes = _on_shrunken(request, recipe)
    model = request.on_meta()
    plan = request.plan(model)  # here a bad wrap config is bad input
    if sizes.flags:
        report = _verify_cut(args, request, batches, sizes)
    else:
        report = verify(
            partial(_build, request, "cpu" if _on_cpu(args) else "cuda"),
            batches,
            partial(_shard, generation, request),
            ranks=args.ranks,
            steps=args.steps,
            loss=batches.loss,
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
        "versions": _versions(recipe),
        "model": args.model,
        **request.facts(model),
        "fsdp": generation,
        "tp": sizes.tp,
        "ep": sizes.ep,
        "target_parameters": sorted(getattr(recipe.adapter, "target_parameters", None) or ()),
        "blocks": sum(unit.kind == "block" for unit in plan.units),
        "towers": plan.towers,
        "batches": [sample.kind for sample in batches.samples],
        "inputs_not_tried": batches.missed,
        "notes": config_notes + notes + cut_notes + batches.notes,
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


def _on_shrunken(full: CliOptions, recipe: Recipe) -> tuple[CliOptions, list[str]]:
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


def _build(request: CliOptions, device: str) -> nn.Module:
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


def _shard(generation: int, request: CliOptions, model: nn.Module) -> nn.Module:
    dtype, settings = request.param_dtype, request.settings
    if generation == 1:
        fsdp = torch.distributed.fsdp
        kwargs: dict[str, Any] = {"device_id": next(model.parameters()).device}
        kwargs["mixed_precision"] = dtype and fsdp.MixedPrecision(dtype, torch.float32)
        return wrap.apply_fsdp1(model, kwargs, settings.wrap)
    return wrap.apply_fsdp2(model, **_fsdp2_arguments(request))


def _fsdp2_arguments(request: CliOptions) -> dict[str, Any]:
    dtype, settings = request.param_dtype, request.settings
    return {
        "fsdp_kwargs": {
            "mp_policy": dtype and fsdp2.api().MixedPrecisionPolicy(dtype, torch.float32),
            "reshard_after_forward": None if settings.reshard else False,
        },
        "config": settings.wrap,
        "resident": str(request.budget),
        "replicate_adapters": request.replicate_adapters or None,
        "compile": request.compile,
    }


def _verify_cut(
    args: argparse.Namespace, request: CliOptions, batches: samples.Batches, sizes: parallel.Sizes
) -> Report:
    """As `verify`, but the ranks load the model, and those that cut a layer share a batch."""
    launcher, numbers = choose_launcher(sizes.ranks, args.device, None), sizes.ranks // sizes.tp
    by_step = [[batches(step, at) for at in range(numbers)] for step in range(args.steps)]
    with tempfile.TemporaryDirectory(prefix="fsdpfix-") as folder:
        saved, model = _saved(request.recipe, Path(folder))
        trial = Trial(model, by_step, batches.loss, adamw, launcher.device, sizes.tp)
        sharded = partial(_load_cut, saved, request, sizes)
        return run_trial(trial, sharded, launcher, args.tolerance, True, args.timeout)


def _saved(recipe: Recipe, folder: Path) -> tuple[parallel.Saved, nn.Module]:
    """The model's files, and the whole model that they hold."""
    sources.require("transformers").logging.disable_progress_bar()
    torch.manual_seed(0)
    base: Any = _without_zeros(recipe.base())
    base.save_pretrained(folder / "base")
    saved = parallel.Saved(folder, type(base), recipe)
    base = saved.whole()  # loading keeps some layers in float32
    model: Any = _without_zeros(with_adapter(base, recipe.adapter_for(base)).train())
    if saved.adapter:
        model.save_pretrained(str(saved.adapter))
    return saved, model


def _load_cut(
    saved: parallel.Saved, request: CliOptions, sizes: parallel.Sizes
) -> tuple[nn.Module, nn.Module]:
    model = saved.cut(sizes, **_fsdp2_arguments(request))
    return model, model


def _versions(recipe: Recipe) -> dict[str, str]:
    found = {"fsdpfix": __version__, "torch": str(torch.__version__)}
    for package in "diffusers" if recipe.is_diffusers else "transformers", "peft":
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
    stacks = ", ".join(facts["target_parameters"]) * (facts["ep"] > 1)
    say(f"Adapter: {facts['adapter']}" + f", and on {stacks}" * bool(stacks))
    kinds = facts["batches"]
    inputs = f"ranks that differ ({', '.join(kinds)})" if len(kinds) > 1 else f"{kinds[0]} batches"
    layout = f"FSDP{facts['fsdp']}"
    for key, name in ("tp", "tensor"), ("ep", "expert"):
        layout += f", {name} parallel over {facts[key]} ranks" * (facts[key] > 1)
    say(f"{layout}, {report.steps} steps, {inputs}")
    for kind in facts["inputs_not_tried"]:
        say(f"No made-up {kind} fits this model. To try one, use fsdpfix.verify.", "yellow")
    for note in facts["notes"]:
        say(note, "yellow")
    rows = [(gap.stage, f"{gap.share:.2g}", f"{gap.tensor} ({gap.where})") for gap in report.gaps]
    if rows:
        output.table(("Compared", "Gap", "Worst"), rows, (1,))
    say()
    say(report, "bold green" if report else "bold red")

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
from ..cli_options import CliOptions, describe, read_options
from ..models import sources
from ..models.building import Recipe, with_adapter
from ..verify import Report, verify
from ..verify.launch import choose_launcher
from ..verify.training import Trial, adamw
from ..verify.verification import run_trial
from . import parallel, quantizing, samples, shrunken


def examine(args: argparse.Namespace) -> tuple[Report, dict[str, Any]]:
    sizes = parallel.read_sizes(args)
    args.ranks = sizes.ranks
    generation = _generation(args)
    options = read_options(args, torch.float32)
    if generation == 1 and options.budget:
        raise FsdpFixError("--resident needs FSDP2.")
    if generation == 1 and options.replicate_adapters:
        raise FsdpFixError("--replicate-adapters needs FSDP2.")
    if generation == 1 and options.compile:
        raise FsdpFixError("--compile needs FSDP2.")
    options, parallel_notes = parallel.fitted(options, sizes)
    recipe, batches = shrunken.smallest(options.recipe, sizes.tp, sizes.ep)
    config_notes = list(options.recipe.notes)
    options, notes = _on_shrunken(options, recipe)
    model = options.on_meta()
    plan = options.plan(model)  # fails here for a bad wrap config, and not later on a rank
    if sizes.flags:
        report = _verify_parallel(args, options, batches, sizes)
    else:
        report = verify(
            partial(_build, options, "cpu" if _on_cpu(args) else "cuda"),
            batches,
            partial(_shard, generation, options),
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
        **options.facts(model),
        "fsdp": generation,
        "tp": sizes.tp,
        "ep": sizes.ep,
        "target_parameters": sorted(getattr(recipe.adapter, "target_parameters", None) or ()),
        "blocks": sum(unit.kind == "block" for unit in plan.units),
        "towers": plan.towers,
        "batches": [sample.kind for sample in batches.samples],
        "inputs_not_tried": batches.missed,
        "notes": config_notes + notes + parallel_notes + batches.notes,
        **dataclasses.asdict(report),
        "gaps": gaps,
    }


def _on_cpu(args: argparse.Namespace) -> bool:
    return args.device == "cpu" or torch.cuda.device_count() < args.ranks


def _generation(args: argparse.Namespace) -> int:
    """Which FSDP to use, 1 or 2. Raise if this torch cannot run it on the chosen device."""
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
    """The options for the shrunken model, and notes on how its quantisation differs from the real
    model's."""
    options, why = dataclasses.replace(full, recipe=recipe), full.why_unquantized
    if full.scheme and full.scheme.library == "torchao":
        full.on_meta()  # it refuses blocks that do not divide the real model's weights
    if full.scheme and full.scheme.name == "fp8" and not full.keeps_fp8(options.on_meta()):
        why = "With no FP8 matrix product, a base stays in FP8 only under plain LoRA on linear "
        why += "layers, which --targets can name"
    if why or not full.scheme:
        notes = [f"{why}. The model is checked unquantised."] if why else []
        return dataclasses.replace(options, scheme=None), notes
    with torch.device("meta"):
        base = recipe.base().requires_grad_(False)
        scheme = quantizing.fitted(full.scheme, base)
    notes = ["The fused experts are not quantised."] if on_experts(base, is_quantized=True) else []
    if scheme.block != full.scheme.block:
        new, old = ("{} x {}".format(*each.block) for each in (scheme, full.scheme))
        notes.append(f"Scales cover blocks of {new}, since {old} do not divide these weights.")
    if scheme.name == "fp8":
        notes.append("No FP8 matrix product runs: each layer dequantises its weight for a call.")
    return dataclasses.replace(options, scheme=scheme), notes


def _build(options: CliOptions, device: str) -> nn.Module:
    base = options.recipe.base()
    adapter = options.recipe.adapter_for(base)
    if options.scheme:
        base = quantizing.quantized(base, options.scheme, device)
    return _without_zeros(with_adapter(base, adapter).train())


def _without_zeros(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for param in model.parameters():
            # An all-zero weight, such as a new lora_B, would make the gradients before it zero, and
            # so hide errors in them.
            if tensors.holds_values(param) and not param.any():
                param.normal_(std=0.02)
    return model


def _shard(generation: int, options: CliOptions, model: nn.Module) -> nn.Module:
    dtype, settings = options.param_dtype, options.settings
    if generation == 1:
        fsdp = torch.distributed.fsdp
        kwargs: dict[str, Any] = {"device_id": next(model.parameters()).device}
        kwargs["mixed_precision"] = dtype and fsdp.MixedPrecision(dtype, torch.float32)
        return wrap.apply_fsdp1(model, kwargs, settings.wrap)
    return wrap.apply_fsdp2(model, **_fsdp2_arguments(options))


def _fsdp2_arguments(options: CliOptions) -> dict[str, Any]:
    dtype, settings = options.param_dtype, options.settings
    return {
        "fsdp_kwargs": {
            "mp_policy": dtype and fsdp2.api().MixedPrecisionPolicy(dtype, torch.float32),
            "reshard_after_forward": None if settings.reshard else False,
        },
        "config": settings.wrap,
        "resident": str(options.budget),
        "replicate_adapters": options.replicate_adapters or None,
        "compile": options.compile,
    }


def _verify_parallel(
    args: argparse.Namespace, options: CliOptions, batches: samples.Batches, sizes: parallel.Sizes
) -> Report:
    """Like `verify`, under tensor or expert parallelism: each rank loads the model from disk, and
    the ranks of a tensor-parallel group share a batch."""
    launcher, numbers = choose_launcher(sizes.ranks, args.device, None), sizes.ranks // sizes.tp
    by_step = [[batches(step, at) for at in range(numbers)] for step in range(args.steps)]
    with tempfile.TemporaryDirectory(prefix="fsdpfix-") as folder:
        saved, model = _saved(options.recipe, Path(folder))
        trial = Trial(model, by_step, batches.loss, adamw, launcher.device, sizes.tp)
        sharded = partial(_load_parallel, saved, options, sizes)
        return run_trial(trial, sharded, launcher, args.tolerance, True, args.timeout)


def _saved(recipe: Recipe, folder: Path) -> tuple[parallel.Saved, nn.Module]:
    """Build the model and save it to `folder`. Return its files, and the unsharded model in
    them."""
    sources.require("transformers").logging.disable_progress_bar()
    torch.manual_seed(0)
    base: Any = _without_zeros(recipe.base())
    base.save_pretrained(folder / "base")
    saved = parallel.Saved(folder, type(base), recipe)
    base = saved.load_unsharded()  # loading keeps some layers in float32
    model: Any = _without_zeros(with_adapter(base, recipe.adapter_for(base)).train())
    if saved.adapter:
        model.save_pretrained(str(saved.adapter))
    return saved, model


def _load_parallel(
    saved: parallel.Saved, options: CliOptions, sizes: parallel.Sizes
) -> tuple[nn.Module, nn.Module]:
    model = saved.load_sharded(sizes, **_fsdp2_arguments(options))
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

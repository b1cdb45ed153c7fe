"""Turning the flags that `plan` and `check` share into a model to build and how to shard it."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import FsdpFixError
from ..planning import Plan, plan_sharding
from ..planning.sizes import parse_budget, parse_resident
from ..quantization import fp8
from .config_file import Settings, load_settings
from .models import building, schemes, sources, stand_ins
from .models.building import Recipe
from .parser import DEFAULT_RANK


@dataclass(frozen=True)
class CliOptions:
    """The shared flags, merged with the `--config` file and the model's config."""

    recipe: Recipe
    settings: Settings
    budget: float  # bytes a rank for resident weights
    param_dtype: torch.dtype | None
    replicate_adapters: bool
    scheme: schemes.Scheme | None = None
    why_unquantized: str | None = None  # why a quantised checkpoint is treated as unquantised
    compile: bool = False

    def on_meta(self) -> Any:
        """The model with its adapter on the meta device, with stand-ins for quantised weights."""
        return stand_ins.on_meta(self.recipe, self.scheme) if self.scheme else self.recipe.on_meta()

    def keeps_fp8(self, model: Any) -> bool:
        """Whether this adapter lets the base stay in FP8 on a device without FP8 matmuls."""
        return fp8.is_plain_lora(self.recipe.adapter) and fp8.adapts_only_outputs(model)

    def plan(self, model: Any) -> Plan:
        return plan_sharding(model, self.settings.wrap, replicate_adapters=self.replicate_adapters)

    def facts(self, model: Any) -> dict[str, Any]:
        """What both commands report of the model that they built."""
        return {
            "architecture": type(model.get_base_model() if self.recipe.adapter else model).__name__,
            "adapter": building.describe_adapter(self.recipe.adapter),
            "replicate_adapters": self.replicate_adapters,
            "dtype": str(self.recipe.dtype).removeprefix("torch."),
            "quantization": self.scheme and self.scheme.name,
            "numel": sum(stand_ins.StandIn.of(param).numel for param in model.parameters()),
        }


def describe(facts: dict[str, Any]) -> str:
    scheme = f", quantised with {facts['quantization']}" if facts["quantization"] else ""
    return f"{facts['model']}: {facts['architecture']} in {facts['dtype']}{scheme}"


def read_options(args: argparse.Namespace, dtype: torch.dtype | None = None) -> CliOptions:
    """A flag takes precedence over the config file. `dtype` is the default for `--dtype`; if it is
    None too, the model's config decides."""
    if args.adapter is not None and (args.rank is not None or args.targets):
        raise FsdpFixError(
            "A saved adapter has its own rank and targets. Give either --adapter, or --rank and "
            "--targets."
        )
    if args.rank == 0 and args.targets:
        raise FsdpFixError("--rank 0 means no adapter, so --targets has no use. Leave one out.")
    # "auto" takes only memory that is spare, so a plan counts none.
    budget = (parse_resident if args.command == "plan" else parse_budget)(args.resident) or 0
    settings = load_settings(args.config)
    config, saved = sources.load_config(args.model, args.subfolder, args.trust_remote_code)
    if args.adapter is not None:
        adapter = building.saved_adapter(args.adapter)
    else:
        ranks = args.rank, (settings.rank or None) if args.targets else settings.rank, DEFAULT_RANK
        rank = next(rank for rank in ranks if rank is not None)
        adapter = building.lora(rank, args.targets or settings.targets or building.ALL_LINEAR)
    dtype = getattr(torch, args.dtype) if args.dtype else dtype or building.dtype_of(config)
    recipe = Recipe(config, dtype, adapter, args.trust_remote_code)
    if args.replicate_adapters and adapter is None:
        raise FsdpFixError("There is no adapter for --replicate-adapters. Give a --rank above 0.")
    param_dtype = args.param_dtype and getattr(torch, args.param_dtype)
    four_bit = getattr(args, "load_in_4bit", False)
    quantization = schemes.choose(args.quantize, four_bit, saved, adapter is not None)
    scheme, why = quantization
    if recipe.is_diffusers and scheme and scheme.library != "bitsandbytes":
        if args.quantize:
            raise FsdpFixError(
                f"--quantize {args.quantize} is not supported for a diffusers model. Give nf4, "
                "fp4 or int8."
            )
        why = f"The checkpoint is quantised with {scheme.name}, which this command does not "
        scheme, why = None, f"{why}support for a diffusers model"
    options = args.replicate_adapters, scheme, why, getattr(args, "compile", False)
    return CliOptions(recipe, settings, budget, param_dtype, *options)

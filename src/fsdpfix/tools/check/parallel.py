"""`check --tp` and `--ep`: transformers splits the model as it loads it, by the model's own
plans."""

import argparse
import copy
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...compat import meshes
from ...errors import PIPELINE, FsdpFixError
from ...weights.loading.pretrained import from_pretrained
from .. import MOST_RANKS
from ..cli_options import CliOptions
from ..models import sources
from ..models.building import ALL_LINEAR, Recipe

_DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$")


@dataclass(frozen=True)
class Sizes:
    ranks: int
    tp: int = 1
    ep: int = 1
    ranks_flag: str = "--ranks"  # the flag that gave `ranks`, for messages

    @property
    def flags(self) -> str:
        """The --tp and --ep flags as text, for messages. Empty under FSDP alone."""
        return " ".join(f"--{key} {n}" for key, n in (("tp", self.tp), ("ep", self.ep)) if n > 1)


def read_sizes(args: argparse.Namespace) -> Sizes:
    """Validate the sizes from the flags alone, so that a refusal comes before any model is
    built."""
    if args.pp > 1:
        raise FsdpFixError(f"--pp is {args.pp}. {PIPELINE}")
    group = max(args.tp, args.ep)
    # Default to two groups, so that FSDP also shards the weights that are already split.
    sizes = Sizes(args.ranks or (2 * group if 2 * group <= MOST_RANKS else group), args.tp, args.ep)
    if sizes.flags and args.fsdp == 1:
        raise FsdpFixError(f"{sizes.flags} needs FSDP2.")
    return validated(sizes)


def validated(sizes: Sizes) -> Sizes:
    """`sizes`, if transformers can make a mesh of them."""
    if not sizes.flags:
        return sizes
    if sizes.ep > 1 and sizes.ep % sizes.tp:
        raise FsdpFixError(f"{sizes.flags}: transformers needs --ep to be a multiple of --tp.")
    if sizes.ranks % (group := max(sizes.tp, sizes.ep)):
        raise FsdpFixError(
            f"{sizes.flags} splits the model among groups of {group} ranks, and "
            f"{sizes.ranks_flag} is {sizes.ranks}. Give a multiple of {group}."
        )
    hf = sources.require("transformers")
    if not hasattr(hf.PreTrainedModel, "is_distributed_loading_by_transformers"):
        raise FsdpFixError(
            f"{sizes.flags} needs a transformers that shards by a DistributedConfig, and "
            f"{hf.__version__} is too old. Upgrade it."
        )
    return sizes


def fitted(options: CliOptions, sizes: Sizes) -> tuple[CliOptions, list[str]]:
    """The options as they are checked, and notes on what was changed.

    Raise if the real model, before it is shrunk, could not be split by these sizes.
    """
    recipe = options.recipe
    asked = getattr(recipe.config, "distributed_config", None)
    if isinstance(asked, Mapping) and (stages := asked.get("pp_size")) not in (None, 1):
        raise FsdpFixError(f"The model's config has pp_size={stages}. {PIPELINE}")
    if not sizes.flags:
        return options, []
    if recipe.is_diffusers:
        raise FsdpFixError(
            f"{sizes.flags} splits a model by transformers' plans, and this is a diffusers model. "
            "Use FSDP alone."
        )
    if options.scheme:
        raise FsdpFixError(
            f"{sizes.flags} does not work on a base that is quantised ({options.scheme.name}). "
            "Use FSDP alone, or without --quantize and the config's quantization_config."
        )
    with torch.device("meta"):
        base = recipe.base()
    _require_plans(base, sizes)
    _require_divisible_heads(base, sizes.tp)
    recipe = replace(recipe, config=copy.deepcopy(recipe.config), adapter=copy.copy(recipe.adapter))
    experts = _experts(base, sizes.ep) if sizes.ep > 1 else []
    if experts and getattr(recipe.adapter, "target_modules", None) == ALL_LINEAR:
        recipe.adapter.target_parameters = experts
    notes = []
    if sizes.tp > 1 and _turn_dropout_off(recipe):
        notes.append("Dropout is off: a split layer would not draw the same masks as one process.")
    return replace(options, recipe=recipe), notes


def _require_plans(base: Any, sizes: Sizes) -> None:
    for key, size in ("tp", sizes.tp), ("ep", sizes.ep), ("fsdp", sizes.ranks // sizes.tp):
        if size > 1 and not getattr(base, f"{key}_plan", None):
            remedy = (
                f"Give {sizes.ranks_flag} {sizes.tp}" if key == "fsdp" else f"Leave out --{key}"
            )
            remedy = "Leave out --ep" if key == "fsdp" and sizes.ep > 1 else remedy
            raise FsdpFixError(
                f"transformers has no {key}_plan for {type(base).__name__}. {remedy}."
            )


def _require_divisible_heads(base: Any, tp: int) -> None:
    """Refuse a `tp` that would split an attention head. Only the "colwise" style can do that: the
    others gather their outputs again, or repeat heads on several ranks."""
    for name, style in base.tp_plan.items():
        key = "num_key_value_heads" if re.search(r"\.[kv]_proj$", name) else "num_attention_heads"
        if tp > 1 and style == "colwise" and re.search("attn|attention", name):
            count = getattr(base.config.get_text_config(), key, None)
            if isinstance(count, int) and count % tp:
                raise FsdpFixError(
                    f"--tp {tp} would split a head of {name}: {key} is {count}. "
                    "Give a number that divides it."
                )


def _experts(base: Any, ep: int) -> list[str]:
    """The fused expert weights that the model's `ep_plan` splits, by their names within a block."""
    stacks = {
        re.sub(r".*\.\d+\.", "", name): len(param)
        for name, param in base.named_parameters()
        if param.ndim == 3 and any(fnmatchcase(name, rule) for rule in base.ep_plan)
    }
    if not stacks:
        raise FsdpFixError(
            f"The ep_plan of {type(base).__name__} splits no experts. Leave out --ep."
        )
    for name, count in stacks.items():
        if count % ep:
            raise FsdpFixError(
                f"--ep {ep} cannot share out the {count} experts of {name}. "
                "Give a number that divides them."
            )
    return sorted(stacks)


def _turn_dropout_off(recipe: Recipe) -> bool:
    """Set dropout to 0 in the model's and the adapter's configs. Return whether there was any."""
    found = [
        (config, key)
        for config in filter(None, (*sources.all_configs(recipe.config), recipe.adapter))
        for key, value in vars(config).items()
        if _DROPOUT.search(key) and isinstance(value, float) and value
    ]
    for config, key in found:
        setattr(config, key, 0.0)
    return bool(found)


@dataclass(frozen=True)
class Saved:
    """A shrunken model on disk, since transformers can split only a model that it loads from
    files."""

    folder: Path
    cls: Any
    recipe: Recipe

    @property
    def adapter(self) -> Path | None:
        """Where the adapter's starting values are."""
        return self.recipe.adapter and self.folder / "adapter"

    def load_unsharded(self) -> nn.Module:
        return self.cls.from_pretrained(str(self.folder / "base"), **self._options()).train()

    def load_sharded(self, sizes: Sizes, **sharding: Any) -> nn.Module:
        """Load the model on one rank, with `from_pretrained`, as a user would."""
        layout = {"fsdp_size": sizes.ranks // sizes.tp, "tp_size": sizes.tp, "ep_size": sizes.ep}
        # Gathering a weight over two mesh dimensions makes every rank log a performance warning.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        # transformers takes the machine's accelerator, even if these ranks are on the CPU.
        on_cpu = meshes.without_accelerator()
        with on_cpu if dist.get_backend() == "gloo" else nullcontext():
            return from_pretrained(
                self.folder / "base",
                adapter=self.adapter,
                model_class=self.cls,
                distributed_config=layout,
                **sharding,
                **self._options(),
            )

    def _options(self) -> dict[str, Any]:
        return {"dtype": self.recipe.dtype, "trust_remote_code": self.recipe.trust_remote_code}

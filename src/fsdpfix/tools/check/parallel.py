"""`check --tp` and `--ep`: transformers cuts the model while it loads it, by its own plans."""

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
from ..models import sources
from ..models.building import ALL_LINEAR, Recipe
from ..request import CliOptions
from ..verify.verification import MOST_RANKS
from .shrinking import parts_of

_DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$")


@dataclass(frozen=True)
class Sizes:
    ranks: int
    tp: int = 1
    ep: int = 1

    @property
    def flags(self) -> str:
        """Those that cut the model, which is none under FSDP alone."""
        return " ".join(f"--{key} {n}" for key, n in (("tp", self.tp), ("ep", self.ep)) if n > 1)


def read_sizes(args: argparse.Namespace) -> Sizes:
    """From the flags alone, so that a refusal does not wait for a model."""
    if args.pp > 1:
        raise FsdpFixError(f"--pp is {args.pp}. {PIPELINE}")
    group = max(args.tp, args.ep)
    # With two groups, FSDP shards the cut weights too.
    sizes = Sizes(args.ranks or (2 * group if 2 * group <= MOST_RANKS else group), args.tp, args.ep)
    if not sizes.flags:
        return sizes
    if args.fsdp == 1:
        raise FsdpFixError(f"{sizes.flags} needs FSDP2.")
    if sizes.ep > 1 and sizes.ep % sizes.tp:
        raise FsdpFixError(f"{sizes.flags}: transformers needs --ep to be a multiple of --tp.")
    if sizes.ranks % group:
        raise FsdpFixError(
            f"{sizes.flags} cuts the model among groups of {group} ranks, and --ranks is "
            f"{sizes.ranks}. Give a multiple of {group}, or leave it out."
        )
    hf = sources.require("transformers")
    if not hasattr(hf.PreTrainedModel, "is_distributed_loading_by_transformers"):
        raise FsdpFixError(
            f"{sizes.flags} needs a transformers that shards by a DistributedConfig, and "
            f"{hf.__version__} is too old. Upgrade it."
        )
    return sizes


def fitted(request: CliOptions, sizes: Sizes) -> tuple[CliOptions, list[str]]:
    """The request as it is checked, and notes on that. Refuse what the real job could not cut."""
    recipe = request.recipe
    asked = getattr(recipe.config, "distributed_config", None)
    if isinstance(asked, Mapping) and (stages := asked.get("pp_size")) not in (None, 1):
        raise FsdpFixError(f"The model's config has pp_size={stages}. {PIPELINE}")
    if not sizes.flags:
        return request, []
    if recipe.is_diffusers:
        raise FsdpFixError(
            f"{sizes.flags} cuts a model by transformers' plans, and this is a diffusers model. "
            "Check it with FSDP alone."
        )
    if request.scheme:
        raise FsdpFixError(
            f"{sizes.flags} does not work on a base that is quantised ({request.scheme.name}). "
            "Check it with FSDP alone, or without --quantize and the config's quantization_config."
        )
    with torch.device("meta"):
        base = recipe.base()
    _require_plans(base, sizes)
    _require_whole_heads(base, sizes.tp)
    recipe = replace(recipe, config=copy.deepcopy(recipe.config), adapter=copy.copy(recipe.adapter))
    experts = _experts(base, sizes.ep) if sizes.ep > 1 else []
    if experts and getattr(recipe.adapter, "target_modules", None) == ALL_LINEAR:
        recipe.adapter.target_parameters = experts
    notes = []
    if sizes.tp > 1 and _turn_dropout_off(recipe):
        notes.append("Dropout is off: a cut layer would not draw the masks that one process does.")
    return replace(request, recipe=recipe), notes


def _require_plans(base: Any, sizes: Sizes) -> None:
    for key, size in ("tp", sizes.tp), ("ep", sizes.ep), ("fsdp", sizes.ranks // sizes.tp):
        if size > 1 and not getattr(base, f"{key}_plan", None):
            remedy = f"Give --ranks {sizes.tp}" if key == "fsdp" else f"Leave out --{key}"
            remedy = "Leave out --ep" if key == "fsdp" and sizes.ep > 1 else remedy
            raise FsdpFixError(
                f"transformers has no {key}_plan for {type(base).__name__}. {remedy}."
            )


def _require_whole_heads(base: Any, tp: int) -> None:
    """Other styles join their outputs again, or repeat heads on several ranks."""
    for name, style in base.tp_plan.items():
        key = "num_key_value_heads" if re.search(r"\.[kv]_proj$", name) else "num_attention_heads"
        if tp > 1 and style == "colwise" and re.search("attn|attention", name):
            count = getattr(base.config.get_text_config(), key, None)
            if isinstance(count, int) and count % tp:
                raise FsdpFixError(
                    f"--tp {tp} would cut through a head of {name}: {key} is {count}. "
                    "Give a number that divides it."
                )


def _experts(base: Any, ep: int) -> list[str]:
    """The stacks of matrices that the plan cuts, by their names within a block."""
    stacks = {
        re.sub(r".*\.\d+\.", "", name): len(param)
        for name, param in base.named_parameters()
        if param.ndim == 3 and any(fnmatchcase(name, rule) for rule in base.ep_plan)
    }
    if not stacks:
        raise FsdpFixError(f"The ep_plan of {type(base).__name__} cuts no experts. Leave out --ep.")
    for name, count in stacks.items():
        if count % ep:
            raise FsdpFixError(
                f"--ep {ep} cannot share out the {count} experts of {name}. "
                "Give a number that divides them."
            )
    return sorted(stacks)


def _turn_dropout_off(recipe: Recipe) -> bool:
    """Return whether there was any."""
    found = [
        (part, key)
        for part in filter(None, (*parts_of(recipe.config), recipe.adapter))
        for key, value in vars(part).items()
        if _DROPOUT.search(key) and isinstance(value, float) and value
    ]
    for part, key in found:
        setattr(part, key, 0.0)
    return bool(found)


@dataclass(frozen=True)
class Saved:
    """A shrunken model on disk. transformers cuts only what it loads."""

    folder: Path
    cls: Any
    recipe: Recipe

    @property
    def adapter(self) -> Path | None:
        """Where the adapter's starting values are."""
        return self.recipe.adapter and self.folder / "adapter"

    def whole(self) -> nn.Module:
        return self.cls.from_pretrained(str(self.folder / "base"), **self._options()).train()

    def cut(self, sizes: Sizes, **sharding: Any) -> nn.Module:
        """On a rank, as a user loads it."""
        layout = {"fsdp_size": sizes.ranks // sizes.tp, "tp_size": sizes.tp, "ep_size": sizes.ep}
        # Reading a weight whole along two axes brings advice on speed from every rank.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        # transformers takes the machine's accelerator, also if these ranks are on the CPU.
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

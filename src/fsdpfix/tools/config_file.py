"""`--config`: reading the sharding settings from verl's or accelerate's config, or a section of
one."""

import difflib
import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PIPELINE, FsdpFixError
from ..planning.config import CLASSES, WrapConfig, read_config, read_flag
from .files import entries, read_yaml_or_json

# The sections that may enclose the FSDP settings, outermost first. A file may start at any level.
# In verl, the actor is the model that is trained.
_NESTING = ("actor_rollout_ref", "actor", "model", "fsdp_config", "engine", "fsdp")
# These mark a file as verl's even if it leaves every FSDP setting at its default.
_OF_VERL = ("actor_rollout_ref", "fsdp_config", "engine", "defaults")
_POLICY = (CLASSES, "min_num_params", "disable")
_RESHARD, _STRATEGY = "reshard_after_forward", "sharding_strategy"
_FSDP = (*_POLICY, "wrap_policy", _RESHARD, _STRATEGY, "forward_prefetch", "fsdp_size")
_ALIASES = {f"fsdp_{key}": key for key in _FSDP}  # accelerate's names for the same settings
# FSDP1's ShardingStrategy, which accelerate also numbers from 1 in this order.
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
# The sections in which pipeline parallelism is refused. A rollout engine's is left out on purpose:
# it does not affect the trained model.
_LAYOUTS = (*_NESTING, "megatron", "megatron_lm_config", "parallelism_config", "distributed_config")
_STAGES = re.compile(r"(\w+_)?(pp|pipeline(_model)?_parallel)_(size|degree)")
_MOST_INTERPOLATED = 20_000  # a whole verl config has about 1,100 values


@dataclass(frozen=True)
class Settings:
    wrap: WrapConfig
    reshard: bool = True
    fsdp_size: int | None = None  # ranks that share one copy; None for all
    hybrid: bool = False  # the ranks of one machine share a copy
    rank: int | None = None
    targets: Any = None


def load_settings(path: Path | None) -> Settings:
    if path is None:
        return Settings(read_config(None))
    root = read_yaml_or_json(path)
    try:
        return _settings(_Document(root))
    except FsdpFixError as error:
        raise FsdpFixError(f"{path}: {error}") from error


@dataclass
class _Document:
    """A config whose `${...}` are resolved only when read, so that unrelated ones do no harm."""

    root: dict[str, Any]

    def get(self, *keys: str) -> Any:
        value: Any = self.root
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
            if not isinstance(value, dict) and "${" in str(value):
                return self._resolve(keys, value)
        return value

    def section(self, keys: tuple[str, ...], known: tuple[str, ...]) -> dict[str, Any]:
        """The `known` settings under `keys`. A key that looks like a typo of one is refused."""
        found = {}
        for key in self.get(*keys):
            if (name := _ALIASES.get(key, key)) in known:
                found[name] = self.get(*keys, key)
            elif near := difflib.get_close_matches(str(key).strip().lower(), known, 1, 0.88):
                raise FsdpFixError(f"{key!r} is not a setting. Did you mean {near[0]}?")
        return found

    def _resolve(self, keys: tuple[str, ...], written: Any) -> Any:
        from omegaconf import OmegaConf, errors

        def plain(node: Any) -> Any:
            return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node

        try:
            node = OmegaConf.select(self._omegaconf, ".".join(keys), throw_on_missing=True)
            return [*map(plain, node)] if OmegaConf.is_list(node) else plain(node)
        except (errors.OmegaConfBaseException, RecursionError) as error:
            if keys[-1] == "model":
                return None  # in most configs that is a path, and not a section
            cause = str(error).partition("\n")[0]
            raise FsdpFixError(
                f"{keys[-1]} is {written}, which is not in the file or cannot be resolved. Fill it "
                f"in. OmegaConf says of {getattr(error, 'full_key', '') or 'the file'}: {cause}"
            ) from error

    @functools.cached_property
    def _omegaconf(self) -> Any:
        from omegaconf import OmegaConf

        # OmegaConf copies each alias, and resolves a value again for every reference to it, so a
        # small file can take very long. Estimate that work first.
        values = list(entries(self.root))
        texts = [(key, each) for key, each in values if isinstance(each, str) and "${" in each]
        referred = {word for _, text in texts for word in re.findall(r"[\w-]+", text)}
        repeats = math.prod(text.count("${") for key, text in texts if key in referred)
        if len(values) + repeats > _MOST_INTERPOLATED:
            raise FsdpFixError(f"it is over the limit of {_MOST_INTERPOLATED:,} values for ${{}}.")
        return OmegaConf.create(self.root, flags={"allow_objects": True})  # such as dates


def _refuse_pipeline(section: Any, deeper: tuple[str, ...]) -> None:
    for key, value in section.items() if isinstance(section, dict) else ():
        if key in deeper:
            _refuse_pipeline(value, deeper[deeper.index(key) + 1 :])
        elif _STAGES.fullmatch(str(key)) and isinstance(value, int) and value > 1:
            raise FsdpFixError(f"{key} is {value}. {PIPELINE}")


def _settings(document: _Document) -> Settings:
    _refuse_pipeline(document.root, _LAYOUTS)
    root, keys = document.root, _find_fsdp(document, (), _NESTING)
    if keys is None and root.keys().isdisjoint(_OF_VERL):
        kind = root.get("distributed_type")
        raise FsdpFixError(
            f"it has no FSDP settings{f' (its distributed_type is {kind})' if kind else ''}. Give "
            f"verl's or accelerate's config, its fsdp_config, or a wrap_policy with "
            f"{', '.join(_POLICY)}."
        )
    fsdp, strategy = {}, None
    if keys is not None:
        fsdp = document.section(keys, _FSDP)
        strategy = _strategy(fsdp, document.get(*keys))
        if isinstance(fsdp.get("wrap_policy"), dict):
            fsdp["wrap_policy"] = document.section((*keys, "wrap_policy"), _POLICY)
    size = max(_whole_number(fsdp.get("fsdp_size"), "fsdp_size", -1) or 0, 0)
    hybrid = strategy in ("HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
    if hybrid and not size and {"num_processes", "num_machines"} <= root.keys():
        ranks, machines = (_whole_number(root[k], k, 1) for k in ("num_processes", "num_machines"))
        size = ranks // machines if ranks and machines else 0
    at = ("actor_rollout_ref", "model") if "actor_rollout_ref" in root else ("model",)
    has_model = isinstance(document.get(*at), dict)
    return Settings(
        wrap=read_config(fsdp),
        reshard=strategy not in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2"),
        fsdp_size=1 if strategy == "NO_SHARD" else size or None,
        hybrid=hybrid,
        rank=_whole_number(document.get(*at, "lora_rank"), "lora_rank", 0) if has_model else None,
        targets=document.get(*at, "target_modules") if has_model else None,
    )


def _find_fsdp(
    document: _Document, keys: tuple[str, ...], deeper: tuple[str, ...]
) -> tuple[str, ...] | None:
    """The keys that lead to the FSDP settings."""
    if not isinstance(value := document.get(*keys), dict):
        return None
    for depth, key in enumerate(deeper, 1):
        if (found := _find_fsdp(document, (*keys, key), deeper[depth:])) is not None:
            return found
    known = any(_ALIASES.get(key, key) in _FSDP for key in value)
    return keys if known or not document.root else None


def _strategy(fsdp: dict[str, Any], written: dict[str, Any]) -> str | None:
    """The name in `_STRATEGIES` of what the settings ask for, under either generation."""
    is_fsdp1 = str(written.get("fsdp_version", 1)) == "1"
    # As in accelerate: under FSDP1 the older key wins, and under FSDP2 it is ignored.
    key = _STRATEGY if is_fsdp1 and fsdp.get(_STRATEGY) is not None else _RESHARD
    if fsdp.get(key) is None:
        return None
    names = {name: name for name in _STRATEGIES}
    # Only in these cases is a number a strategy. Under FSDP2 it would be a count of ranks.
    if is_fsdp1 and (key == _STRATEGY or f"fsdp_{key}" in written):
        names |= {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    if name := names.get(str(fsdp[key]).strip().upper()):
        return name
    choices = f"one of {', '.join(_STRATEGIES)}"
    if key == _STRATEGY:
        raise FsdpFixError(f"{key} is {fsdp[key]!r}. Give {choices}.")
    return "FULL_SHARD" if read_flag(fsdp, key, f", or {choices}") else "SHARD_GRAD_OP"


def _whole_number(value: Any, key: str, least: int) -> int | None:
    if value is None:
        return None
    match = re.fullmatch(r"(-?\d{1,7})(\.0)?", str(value).strip())
    if not match or int(match[1]) < least:
        raise FsdpFixError(f"{key} is {value!r}. Give a whole number, {least} or more.")
    return int(match[1])

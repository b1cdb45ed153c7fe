"""Finding the settings that matter in a whole verl config, or in any part of one."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FsdpFixError
from ..planning.config import CLASSES, WrapConfig, read_config, read_flag
from .files import read_settings

# From the outside in. A file may start at any of these. The actor is the model that is trained.
_PATH = ("actor_rollout_ref", "actor", "model", "fsdp_config", "engine", "fsdp")
# These mark a file as verl's even if it leaves every FSDP setting at its default.
_OF_VERL = ("actor_rollout_ref", "fsdp_config", "engine", "defaults")
_POLICY = (CLASSES, "min_num_params", "disable")
_OPTIONS = ("wrap_policy", "reshard_after_forward", "forward_prefetch", "fsdp_size")
# accelerate's names for the same settings.
_ALIASES = {f"fsdp_{key}": key for key in (*_POLICY, *_OPTIONS)}


@dataclass(frozen=True)
class Settings:
    wrap: WrapConfig
    reshard: bool = True
    fsdp_size: int | None = None  # ranks that share one copy; None for all
    rank: int | None = None
    targets: Any = None


def load_settings(path: Path | None) -> Settings:
    if path is None:
        return Settings(read_config(None))
    whole = read_settings(path)
    try:
        return _settings(whole)
    except FsdpFixError as error:
        raise FsdpFixError(f"{path}: {error}") from error


def _settings(whole: dict[str, Any]) -> Settings:
    def table(value: Any) -> dict[str, Any]:
        items = value.items() if isinstance(value, dict) else ()
        return {_ALIASES.get(key, str(key)): _resolved(each, whole) for key, each in items}

    part = _fsdp_part(whole, _PATH)
    if part is None and whole.keys().isdisjoint(_OF_VERL):
        raise FsdpFixError(
            f"it has no FSDP settings. Give verl's config, its fsdp_config, or a wrap_policy with "
            f"{', '.join(_POLICY)}."
        )
    fsdp = table(part)
    if isinstance(fsdp.get("wrap_policy"), dict):
        fsdp["wrap_policy"] = table(fsdp["wrap_policy"])
        _refuse_misspellings(fsdp["wrap_policy"], _POLICY)
    _refuse_misspellings(fsdp, (*_POLICY, *_OPTIONS))
    model = table(table(whole.get("actor_rollout_ref", whole)).get("model"))
    for holder in fsdp, table(fsdp.get("wrap_policy")), model:
        for key in (*_POLICY, *_OPTIONS, "lora_rank", "target_modules"):
            if "${" in str(holder.get(key)) and key != "wrap_policy":
                raise FsdpFixError(f"{key} is {holder[key]}, which is not in the file. Fill it in.")
    size = _whole_number(fsdp, "fsdp_size", -1)
    return Settings(
        wrap=read_config(fsdp),
        reshard=fsdp.get("reshard_after_forward") is None
        or read_flag(fsdp, "reshard_after_forward"),
        fsdp_size=size if size and size > 0 else None,
        rank=_whole_number(model, "lora_rank", 0),
        targets=model.get("target_modules"),
    )


def _fsdp_part(value: Any, path: tuple[str, ...]) -> dict[str, Any] | None:
    if not isinstance(value, dict):
        return None
    for depth, key in enumerate(path, 1):
        if (found := _fsdp_part(value.get(key), path[depth:])) is not None:
            return found
    known = any(_ALIASES.get(key, key) in (*_POLICY, *_OPTIONS) for key in value)
    return value if known or (not value and path == _PATH) else None


def _resolved(value: Any, whole: dict[str, Any]) -> Any:
    """Follow OmegaConf's `${a.b.c}`."""
    for _ in range(8):
        if not isinstance(value, str) or not (match := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            break
        target: Any = whole
        for key in match[1].split("."):
            target = target.get(key, value) if isinstance(target, dict) else value
        value = target
    return value


def _refuse_misspellings(values: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in values.keys() - {*known}:
        if near := difflib.get_close_matches(str(key).strip().lower(), known, n=1, cutoff=0.88):
            raise FsdpFixError(f"{key!r} is not a setting. Did you mean {near[0]}?")


def _whole_number(values: dict[str, Any], key: str, least: int) -> int | None:
    if values.get(key) is None:
        return None
    match = re.fullmatch(r"(-?\d{1,7})(\.0)?", str(values[key]).strip())
    if not match or int(match[1]) < least:
        raise FsdpFixError(f"{key} is {values[key]!r}. Give a whole number, {least} or more.")
    return int(match[1])

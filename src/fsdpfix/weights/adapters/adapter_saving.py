"""`adapter_state_dict` and `save_adapter`: an adapter's full weights under PEFT's keys."""

import copy
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import barriers
from ...distributed.consistency import agreed
from ...distributed.ranks import Ranks
from ...errors import FsdpFixError, listed, require_adapter, warn
from .. import fingerprint, trained
from ..checkpoint import rank_local_state
from ..formats import commit, folders, model_folder
from ..shards import base, transfer
from ..shards.clone import UnshardedClone, own_class
from ..shards.view import View, children
from . import adalora, adapter_folder, components, lora_file, outside_tree
from .adapter_folder import SavedAdapter
from .peft_state import peft_state


@dataclass(frozen=True)
class Keys:
    """How the keys of one adapter's state dict relate to the model's parameters."""

    direct: dict[str, str]  # PEFT's key -> the name of the parameter that it is
    needed: tuple[str, ...]  # the parameters to gather
    complete: bool  # False if PEFT computes some entries, or takes them from elsewhere


# By PEFT model and adapter name: the inputs of `find_keys`, and its result. PEFT's search for keys
# is slow and may ask the hub, and RL loops export the adapter at every step.
_KEYS_CACHE: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[Any, Keys]]]
_KEYS_CACHE = weakref.WeakKeyDictionary()


def adapter_state_dict(
    model: nn.Module, adapter_name: str | None = None, *, save_embedding_layers: bool | str = "auto"
) -> dict[str, Tensor]:
    """Return a copy of an adapter's weights on CPU, on every rank. Every rank must call this.

    The result is what `peft.get_peft_model_state_dict` gives for the unsharded model.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way.
        adapter_name: by default, the active adapter.
        save_embedding_layers: as in PEFT, where "auto" adds resized or adapted embeddings.
    """
    with outside_tree.swapped_in(View(model), adapter_name) as view:
        return export(view, adapter_name, save_embedding_layers)[0]


def save_adapter(
    model: Any,
    path: folders.StrPath,
    adapter_name: str | None = None,
    *,
    save_embedding_layers: bool | str = "auto",
) -> None:
    """Write adapters to the folder `path` as PEFT does. Every rank must call this; rank 0 writes.

    A diffusers model's LoRA also goes to the file that a pipeline's `load_lora_weights` reads.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way. Or a
            diffusers pipeline, or a dict of its components, whose adapters then share that file.
        path: takes the adapter "default". Any other goes to a subfolder with its name.
        adapter_name: by default, every adapter.
        save_embedding_layers: as for `adapter_state_dict`.
    """
    views, action = components.views(model, saves=True), f"save the adapter to {path}"
    ranks = next(iter(views.values())).ranks()
    barriers.wait_for_all(ranks, "save_adapter()")

    def prepare() -> dict[str, list[str | None]]:
        """Each adapter's name, with the components that have it."""
        folders.as_path(path)
        holders: dict[str, list[str | None]] = {}
        for key, view in views.items():
            peft_model = view.peft_model()
            known = list(peft_model.peft_config)
            for name in known if adapter_name is None else [_choose(peft_model, adapter_name)]:
                holders.setdefault(name, []).append(key)
        return holders

    names = agreed(ranks, "save the adapter", prepare, lambda result: [*map(str, result.items())])
    # Each adapter's place is its subfolder, or "" for the folder itself.
    folder, places = folders.as_path(path), {n: "" if n == "default" else n for n in names}
    on_top = None
    if None not in views and "default" not in names:
        lone = adapter_name is None and len(names) == 1
        on_top = _adapter_on_top(folder, list(names), lone, ranks)
    if len(names) == 1 and on_top is None:
        folder, places = folder.joinpath(*places.values()), dict.fromkeys(names, "")
    with ranks.raise_on_all_ranks(action):
        adapted = fingerprint.sums_of_adapted(next(iter(views.values())))
        for place in places.values() if ranks.is_first else ():
            model_folder.require_no_other_model(folder / place, adapted)
    with commit.saving(folder, adapter_folder.KIND, ranks, action) as staging:
        for name, place in places.items():
            saved = {}
            for key in names[name]:
                with outside_tree.swapped_in(views[key], name) as view:
                    saved[key] = _gathered(view, name, save_embedding_layers, ranks, action)
            with ranks.raise_on_all_ranks(action):
                if ranks.is_first:
                    _stage(folder, staging.path, [place, *[""] * (name == on_top)], views, saved)
    with ranks.raise_on_all_ranks(action):  # in case warnings are errors
        for view in views.values() if ranks.is_first else ():
            _warn_of_unsaved(view)


def _adapter_on_top(folder: Path, names: list[str], lone: bool, ranks: Ranks) -> str | None:
    """The named adapter whose LoRA file also goes directly in `folder`, where pipelines look.

    That is the model's only adapter, or else the one that an earlier save put there.
    """
    if lone:
        return names[0]
    is_on_top = [ranks.is_first and adapter_folder.is_also_on_top(folder, name) for name in names]
    return next(compress(names, ranks.maximum(is_on_top)), None)


def _gathered(
    view: View, name: str, embeddings: bool | str, ranks: Ranks, action: str
) -> SavedAdapter:
    """One adapter's full weights, with its config and the base's sample, ready to be written."""
    with nullcontext() if view.sharded else ranks.raise_on_all_ranks(action):
        state, keys = export(view, name, embeddings)
    with ranks.raise_on_all_ranks(action):
        of_base = fingerprint.compute(view, skip={view.shards[each] for each in keys.needed})
        peft_model = view.peft_model()
        config = copy.deepcopy(peft_model.peft_config[name])
        config.inference_mode = True
        if adalora.is_adalora(config):
            config.rank_pattern = adalora.pattern_to_save(config, name)
        config.base_model_name_or_path = (
            config.base_model_name_or_path or fingerprint.base_name(view) or None
        )
    weights = {missing_prefix(peft_model) + key: value for key, value in state.items()}
    return SavedAdapter(config, weights, of_base)


def _stage(
    folder: Path,
    staging: Path,
    places: list[str],
    views: components.Views,
    saved: dict[str | None, SavedAdapter],
) -> None:
    """Write one adapter's files into the subfolders `places` of `staging`.

    PEFT's files hold only the first component of `saved`, and go to the first place. Every place
    gets a LoRA file with all the components, if a pipeline can load them.
    """
    key, first = next(iter(saved.items()))
    cls = own_class(base.without_peft(views[key].peft_model()))
    auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    adapter_folder.write(
        staging / places[0], first, None if first.config.task_type else auto_mapping
    )
    for file in (Path(place, adapter_folder.LORA) for place in dict.fromkeys(places)):
        if by_component := components.for_file(views, saved, folder / file):
            lora_file.write(staging / file, by_component)


def _warn_of_unsaved(view: View) -> None:
    """Warn of trained weights that belong to no adapter, which PEFT's format leaves out."""
    peft_model = view.peft_model()
    needed = (name for _, keys in _KEYS_CACHE[peft_model].values() for name in keys.needed)
    saved = {view.shards[name] for name in needed if name in view.shards}  # or deleted since
    if unsaved := trained.now_or_before(view) - saved:
        unsaved -= set(UnshardedClone(view, peft_model).adapter_shards())
    if names := [name for shard, name in view.names().items() if shard in unsaved]:
        warn(
            f"{listed(names)}: trainable or trained, but no part of an adapter, and so not saved. "
            "Name them in modules_to_save, or use save_checkpoint."
        )


def export(view: View, name: str | None, embeddings: bool | str) -> tuple[dict[str, Tensor], Keys]:
    """An adapter's state dict on CPU, and its keys. Every rank that holds shards must call this."""

    def prepare() -> tuple[nn.Module, str, Keys]:
        peft_model = view.peft_model()
        chosen = _choose(peft_model, name)
        keys = cached_keys(view, peft_model, chosen, embeddings)
        view.require_loaded(view.shards[source_name] for source_name in keys.needed)
        return peft_model, chosen, keys

    ranks, action = view.holders(), "export the adapter"
    peft_model, name, keys = agreed(ranks, action, prepare, lambda result: [*result[2].needed])
    shards = [view.shards[source_name] for source_name in keys.needed]
    rank_local_state.require_alike(view, shards, action)
    full = transfer.all_gather(shards, ranks, transfer.CPU)
    if not keys.complete:
        with ranks.raise_on_all_ranks(action), torch.no_grad():
            clone = UnshardedClone(view, peft_model, full, copy_buffers=True)
            state = peft_state(clone.module, name, embeddings)
            state = {key: value.detach().cpu().contiguous().clone() for key, value in state.items()}
        return state, keys
    state, seen = {}, set()
    for key, source in keys.direct.items():  # safetensors refuses tensors that share memory
        shard = view.shards[source]
        state[key] = full[shard].clone() if shard in seen else full[shard]
        seen.add(shard)
    return state, keys


def missing_prefix(peft_model: nn.Module) -> str:
    """What a `PeftModel`'s keys have in front of those of `peft_model`, which may be a bare tuner.

    Files always have a `PeftModel`'s keys.
    """
    if base.without_peft(peft_model) is peft_model:  # injected into the user's own model
        return "base_model.model."
    return "" if "base_model" in dict(children(peft_model)) else "base_model."


def _choose(peft_model: Any, name: str | None) -> str:
    """Check the adapter's `name`. For None, return the only adapter, or the only active one."""
    known = list(peft_model.peft_config)
    if name is None:
        names = known if len(known) == 1 else active(peft_model)
        if len(names) != 1:
            raise FsdpFixError(f"The active adapters are {names}. Pass one as adapter_name.")
        return names[0]
    require_adapter(name, known)
    return name


def active(model: Any) -> list[str]:
    """The names of the active adapters, which PEFT and transformers give in several forms."""
    names = getattr(model, "active_adapters", None) or getattr(model, "active_adapter", None)
    names = names() if callable(names) else names
    return [names] if isinstance(names, str) else list(names or model.peft_config)


def cached_keys(view: View, peft_model: Any, name: str, embeddings: bool | str) -> Keys:
    shapes = [(key, shard.shape) for key, shard in view.shards.items()]
    inputs = shapes, repr(peft_model.peft_config[name]), embeddings
    cache = _KEYS_CACHE.setdefault(peft_model, {})
    if name not in cache or cache[name][0] != inputs:
        cache[name] = inputs, find_keys(view, peft_model, name, embeddings)
    return cache[name][1]


def keys_to_load(view: View, name: str) -> tuple[Keys, Keys]:
    """The keys that a file of the adapter `name` may have, with embeddings, and must have."""
    peft_model = view.peft_model()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT's warnings about saving embeddings
        return find_keys(view, peft_model, name, True), find_keys(view, peft_model, name, False)


def find_keys(view: View, peft_model: nn.Module, name: str, embeddings: bool | str) -> Keys:
    """Ask PEFT for the state dict of a clone on meta, and see which parameter each entry is."""
    clone, names = UnshardedClone(view, peft_model), view.names()
    sources = {id(param): names[shard] for shard, param in clone.params.items()}
    try:
        state = peft_state(clone.module, name, embeddings)
    except Exception:  # PEFT needs values, which this clone lacks. A real fault recurs in `export`
        state = {}
    direct = {key: sources[id(value)] for key, value in state.items() if id(value) in sources}
    complete = 0 < len(direct) == len(state)
    needed = list(direct.values())
    if not complete:
        trainable = [shard for shard in clone.params if shard.owner.requires_grad]
        needed += [names[shard] for shard in (*clone.adapter_shards(), *trainable)]
    return Keys(direct, tuple(dict.fromkeys(needed)), complete)

"""An adapted model's part of a host's checkpoint, and the host's own `save_pretrained`.

A host's code assumes plain modules in many places, and keeps only the active adapter. These read
and write the same files through local shards.
"""

import warnings
from collections.abc import Collection
from typing import Any

from ..compat import modules
from ..distributed.consistency import agreed
from ..errors import FsdpFixError, listed
from . import adapter_loading, adapters, trained
from .access.view import View
from .formats import accelerate_folder
from .formats.accelerate_folder import Place
from .formats.adapter_folder import SavedAdapter


def save(view: View, place: Place, peft_keys: bool) -> None:
    """With `peft_keys`, the active adapter has PEFT's keys. All else has the model's own."""
    ranks, peft_model = view.ranks(), view.peft_model()
    required = agreed(ranks, f"save to {place.path}", lambda: trained.required(view), list)
    shards = {view.parts[name] for name in (*required, *trained.changed(view, ranks))}
    active, tree = adapters.active(peft_model)[0], dict[str, Any]()
    keys = adapters.cached_keys(view, peft_model, active, "auto")
    if peft_keys or not keys.complete:
        tree = adapters.export(view, active, "auto")[0]
        # With several adapters, another may be active at the resume.
        if keys.complete and len(peft_model.peft_config) == 1:
            shards -= {view.parts[name] for name in keys.needed}
    tree |= {
        name: buffer.detach().cpu()
        for name, buffer, _ in trained.buffers(view)
        if buffer is not None
    }
    entries = {(name,): shard for name, shard in view.parts.items() if shard in shards}
    accelerate_folder.write(place, tree, entries, ranks)


def load(view: View, place: Place) -> None:
    """It takes either kind of key, and so whatever any version of the host has written."""
    ranks, peft_model, action = view.ranks(), view.peft_model(), f"resume from {place.path}"
    stored = accelerate_folder.read(place, ranks)
    given = {modules.plain_name(key): value for key, value in stored.tree.items()}
    active, buffers = adapters.active(peft_model)[0], view.buffers()
    with ranks.raise_on_all_ranks(action), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        view.require_writable()
        keys = adapters.find_keys(view, peft_model, active, True)
        own = {view.parts[n] for n in adapters.find_keys(view, peft_model, active, False).needed}
        found = {view.parts[n]: given[key] for key, n in keys.direct.items() if key in given}
        found |= {shard: given[name] for name, shard in view.parts.items() if name in given}
        # A quantised weight's scales come under its name.
        rest = [k for k in given if not _is_known(k, view.parts, buffers, keys.direct)]
        missing = [s for s in view.names() if s.owner.requires_grad and s not in found]
        learns_prompts = "num_virtual_tokens" in vars(peft_model.peft_config[active])
        by_peft = bool(rest) and not keys.complete and bool(missing or not learns_prompts)
        if not by_peft and (lost := own.intersection(missing)):
            raise FsdpFixError(f"It lacks {listed(view.names()[s] for s in lost)}. {_REMEDY}")
        for shard, value in found.items():
            if value.shape != shard.shape:
                raise FsdpFixError(
                    f"{view.names()[shard]} has the shape {tuple(value.shape)}, where the model "
                    f"has {tuple(shard.shape)}. {_REMEDY}"
                )
    if lacking := [view.names()[shard] for shard in missing if shard not in own]:
        warnings.warn(f"{place.path} lacks {listed(lacking)}, which start anew.", stacklevel=2)
    if rest and keys.complete:
        warnings.warn(f"The model has no place for {listed(rest)} of {place.path}.", stacklevel=2)
    if by_peft:
        pefts = adapters.export(view, active, False)[0].keys() | keys.direct.keys()
        wanted = [key for key in given if key in pefts or key in rest]
        weights = dict(zip(wanted, stored.whole([given[key] for key in wanted]), strict=True))
        saved = SavedAdapter(peft_model.peft_config[active], weights, None)
        adapter_loading.load_weights(view, saved, active, action)
    fitting = [n for n, buffer in buffers.items() if n in given and given[n].shape == buffer.shape]
    values = list(
        zip((buffers[n] for n in fitting), stored.whole([given[n] for n in fitting]), strict=True)
    )
    values += [(shard.local, value) for shard, value in found.items() if not value.is_meta]
    large = [(value, shard) for shard, value in found.items() if value.is_meta]
    values += [(s.local, got.local) for (_, s), got in zip(large, stored.fetch(large), strict=True)]
    view.write(values)


_REMEDY = "Build the model and its adapters as they were for the save."


def _is_known(key: str, parts: Collection[str], *others: Collection[str]) -> bool:
    owner = "".join(key.partition(".weight")[:2])
    return key in parts or owner in parts or any(key in each for each in others)

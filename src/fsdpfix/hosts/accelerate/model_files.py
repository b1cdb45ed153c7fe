"""The model's file in an accelerate or Trainer checkpoint, for a model with adapters.

The hosts' own code assumes unsharded modules in many places, and saves only the active adapter.
These functions read and write the same files from the local shards.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...compat import modules
from ...distributed.consistency import agreed
from ...engine.local_shards import LocalShard
from ...errors import listed, warn
from ...weights import fingerprint, trained
from ...weights.adapters import adapter_loading, adapter_saving
from ...weights.adapters.adapter_folder import SavedAdapter
from ...weights.checkpoint import module_state, rank_local_state
from ...weights.shards.view import View
from . import accelerate_folder
from .accelerate_folder import Place


def save(view: View, place: Place, peft_keys: bool) -> None:
    """Save the adapters, the other trained weights and the buffers.

    With `peft_keys`, the active adapter is stored under the keys of PEFT's state dict. Everything
    else is stored under its name in the model.
    """
    ranks, peft_model = view.ranks(), view.peft_model()
    action = f"save to {place.path}"
    required = agreed(
        ranks, action, lambda: trained.required(view) + trained.changed_rank_local(view), list
    )
    rank_local_state.require_alike(view, (view.shards[name] for name in required), action)
    shards = {view.shards[name] for name in (*required, *trained.changed(view, ranks))}
    active, tree = adapter_saving.active(peft_model)[0], dict[str, Any]()
    keys = adapter_saving.cached_keys(view, peft_model, active, "auto")
    if peft_keys or not keys.complete:
        tree = adapter_saving.export(view, active, "auto")[0]
        # Do not store the adapter again under the model's keys, unless there are several adapters:
        # a different one may be active when the job resumes.
        if keys.complete and len(peft_model.peft_config) == 1:
            shards -= {view.shards[name] for name in keys.needed}
    tree |= {
        name: buffer.detach().cpu()
        for name, buffer, _ in trained.buffers(view)
        if buffer is not None
    }
    entries = {(name,): shard for name, shard in view.shards.items() if shard in shards}
    accelerate_folder.write(place, tree, entries, ranks)


@dataclass(frozen=True)
class _Match:
    """How the entries of a file fit the model."""

    found: dict[LocalShard, Tensor]  # the saved tensor for each shard that has one
    for_peft: bool  # some entries can be loaded only through PEFT's own conversion
    unknown: list[str]  # saved keys that name nothing in the model


def load(view: View, place: Place) -> None:
    """Load a file with PEFT's keys or with the model's, since accelerate's versions differ in
    that."""
    ranks, peft_model, action = view.ranks(), view.peft_model(), f"resume from {place.path}"
    stored, active = accelerate_folder.read(place, ranks), adapter_saving.active(peft_model)[0]
    given = {modules.plain_name(key): value for key, value in stored.tree.items()}

    def full(keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        return dict(zip(keys, stored.full([given[key] for key in keys]), strict=True))

    current = view.buffers()
    saved = {
        ("buffer", name): (value, False if value.shape == current[name].shape else None)
        for name, value in full(key for key in given if key in current).items()
    }
    with ranks.raise_on_all_ranks(action):
        view.require_writable()
        match, buffers = _match(view, given, active), module_state.new_buffers(view, saved)
    if match.for_peft:
        pefts = adapter_saving.export(view, active, False)[0].keys() | set(match.unknown)
        weights = full(key for key in given if key in pefts)
        adapter = SavedAdapter(peft_model.peft_config[active], weights, None)
        adapter_loading.load_weights(view, adapter, active, action)
    large = [(value, shard) for shard, value in match.found.items() if value.is_meta]
    values = [(shard.local, value) for shard, value in match.found.items() if not value.is_meta]
    values += [(s.local, got.local) for (_, s), got in zip(large, stored.fetch(large), strict=True)]
    view.write(values)
    module_state.set_buffers(buffers)


def _match(view: View, given: dict[str, Tensor], active: str) -> _Match:
    """Match the saved keys to the model's shards. Raise if a needed weight is missing or
    misshapen."""
    peft_model, names = view.peft_model(), view.names()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns about saving embeddings
        keys, least = (
            adapter_saving.find_keys(view, peft_model, active, each) for each in (True, False)
        )
    found = {view.shards[name]: given[key] for key, name in keys.direct.items() if key in given}
    found |= {shard: given[name] for name, shard in view.shards.items() if name in given}
    known = {*view.shards, *view.buffers(), *keys.direct}
    # A quantised weight's scales have keys that extend the weight's, such as `weight.absmax`.
    unknown = [k for k in given if known.isdisjoint([k, "".join(k.partition(".weight")[:2])])]
    missing = {name for s, name in names.items() if s.owner.requires_grad and s not in found}
    # For prompt learning PEFT stores only the encoder's output, so prefer the encoder's weights.
    is_prompt = "num_virtual_tokens" in vars(peft_model.peft_config[active])
    for_peft = bool(unknown) and not keys.complete and bool(missing or not is_prompt)
    shapes = {names[shard]: value.shape for shard, value in found.items()}
    remedy = "Build the model and its adapters as they were for the save."
    needed = () if for_peft else missing.intersection(least.needed)
    fingerprint.require_same_shapes(shapes, needed, view.shards, remedy)
    if others := missing.difference(least.needed):
        warn(f"The checkpoint lacks {listed(others)}, which keep their initial values.")
    if unknown and keys.complete:
        warn(f"The model has no place for the saved {listed(unknown)}.")
    return _Match(found, for_peft, unknown)

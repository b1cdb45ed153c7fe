"""Unsharded clones of a model, on which a host's own `save_pretrained` can run."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..common.local_shards import LocalShard
from ..compat import modules, tensors
from ..distributed import meeting
from ..distributed.consistency import agreed
from . import adapters, ignored_state, trained
from .access import transfer
from .access.clone import UnshardedClone
from .access.view import View


def wanted(view: View, embeddings: bool | str = "auto", base: bool = False) -> list[str]:
    """The parameters that a save may read: all that is trained, or the `base` too."""
    keys = [adapters.cached_keys(view, view.root, a, embeddings) for a in view.peft_configs()]
    return (
        [*view.parts] if base else [*trained.required(view), *(n for k in keys for n in k.needed)]
    )


def gathered_clone(view: View, names: list[str], call: str | None) -> nn.Module:
    """It has the parameters `names` on CPU. If any is sharded, every rank must make the `call`."""
    if (whole := _at_hand(view)).keys() >= set(names):
        return _filled_clone(view, whole, names)
    if call:
        meeting.require_all(view.ranks(), call)
    agreed(view.ranks(), "save the adapter", lambda: names, list)
    shards = dict.fromkeys(view.parts[name] for name in names)
    ignored_state.require_alike(view, shards, "save the adapter")
    full: dict[LocalShard, Tensor] = {}
    for batch in transfer.in_batches(dict(enumerate(shards)), transfer.BATCH):
        full |= transfer.all_gather(batch.values(), view.ranks(), transfer.CPU)
    return UnshardedClone(view, view.root, full, copy_buffers=True).module


def _at_hand(view: View) -> dict[str, Tensor]:
    """The parameters that this rank has whole."""
    found = {}
    for prefix, module in view.modules.items():
        for key, shard in view.own_shards[module].items():
            if shard.is_ignored:  # it takes every rank to tell whether they agree
                continue
            if shard.group is None:
                is_flat = shard.local.shape != shard.shape
                found[prefix + key] = shard.local.view(shard.shape) if is_flat else shard.local
            elif view.is_gathered and not tensors.is_dtensor(value := getattr(module, key)):
                found |= {prefix + key: value} if value.shape == shard.shape else {}
    return found


def from_state_dict(
    view: View, names: list[str], state: Mapping[str, Any], call: str
) -> tuple[nn.Module, dict[str, Any]]:
    """A clone for a state dict that the user gives, and that state dict under plain names."""
    state = {modules.plain_name(key): value for key, value in state.items()}
    if sharded := [name for name in dict.fromkeys(names) if tensors.is_dtensor(state.get(name))]:
        meeting.require_all(view.ranks(), call)
        state |= {name: tensors.whole(state[name]).cpu() for name in sharded}
    return _filled_clone(view, state, names), state


def _filled_clone(view: View, state: Mapping[str, Tensor], names: Iterable[str]) -> nn.Module:
    found = {view.parts[name]: state[name] for name in names if name in state}
    values = {s: v.detach().cpu() for s, v in found.items() if v.shape == s.shape and not v.is_meta}
    return UnshardedClone(view, view.root, values, copy_buffers=True).module

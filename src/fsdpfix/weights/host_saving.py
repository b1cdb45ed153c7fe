"""Running a host's own `save_pretrained` on an unsharded clone of the model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..common.local_shards import LocalShard
from ..compat import modules, tensors
from ..distributed import meeting
from ..distributed.consistency import agreed
from . import adapters, trained
from .access import transfer
from .access.clone import UnshardedClone
from .access.view import View


def gathered_clone(
    view: View, model: Any, call: str | None, embeddings: bool | str = "auto", base: bool = False
) -> nn.Module:
    """A clone of `model` with its adapters on CPU, and with its `base` if that is asked for.

    If any of that is sharded, every rank must make the `call`.
    """

    def choose() -> list[str]:
        keys = [adapters.cached_keys(view, model, name, embeddings) for name in model.peft_config]
        return [*view.parts] if base else [name for each in keys for name in each.needed]

    at_hand = {
        prefix + key: shard.local.view(shard.shape) if shard.group is None else getattr(module, key)
        for prefix, module in view.modules.items()
        for key, shard in view.own_shards[module].items()
        if shard.group is None or view.is_gathered
    }
    at_hand = {
        n: t
        for n, t in at_hand.items()
        if t.shape == view.parts[n].shape and not tensors.is_dtensor(t)
    }
    if at_hand.keys() >= set(names := choose()):
        return filled_clone(view, model, at_hand, names)
    if call:
        meeting.require_all(view.ranks(), call)
    shards = [view.parts[name] for name in agreed(view.ranks(), "save the adapter", choose, list)]
    full: dict[LocalShard, Tensor] = {}
    for batch in transfer.in_batches(dict(enumerate(dict.fromkeys(shards))), transfer.BATCH):
        full |= transfer.all_gather(batch.values(), view.ranks(), transfer.CPU)
    return UnshardedClone(view, model, full, copy_buffers=True).module


def filled_clone(
    view: View, model: Any, state: Mapping[str, Tensor], names: list[str]
) -> nn.Module:
    """A clone that takes the parameters `names` from `state`. No collective."""
    shards = {view.parts[name]: state[name] for name in names if name in state}
    values = {
        s: v.detach().cpu() if not v.is_meta else v for s, v in shards.items() if v.shape == s.shape
    }
    return UnshardedClone(view, model, values, copy_buffers=True).module


def from_state_dict(
    view: View, model: Any, state: Mapping[str, Any], call: str, base: bool
) -> tuple[nn.Module, dict[str, Any]]:
    """A clone for a state dict that the user has gathered, and that state dict, made plain."""
    state = {modules.plain_name(key): value for key, value in state.items()}
    names = [*view.parts] if base else trained.required(view)
    if any(map(tensors.is_dtensor, state.values())):  # it is not gathered after all
        meeting.require_all(view.ranks(), call)
        names += [
            n
            for a in model.peft_config
            for n in adapters.cached_keys(view, model, a, "auto").needed
        ]
        for name in filter(lambda name: tensors.is_dtensor(state.get(name)), names):
            state[name] = tensors.whole(state[name]).cpu()
    return filled_clone(view, model, state, names), state

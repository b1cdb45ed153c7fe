"""Which of a model's weights and buffers a resume needs."""

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from ..compat import modules, tensors
from ..distributed.ranks import Ranks
from ..engine import start_values
from ..engine.local_shards import LocalShard
from ..errors import FsdpFixError
from ..planning import tree
from .shards import base
from .shards.clone import UnshardedClone
from .shards.view import View

_LARGE = 2**20  # elements, above which an unchanged integer buffer is not saved


def _parameters(view: View) -> Iterator[tuple[nn.Module, str, LocalShard]]:
    """Each parameter's module, key and shard. A tied one comes once for each place that it has."""
    for module, own in view.own_shards.items():
        yield from ((module, key, shard) for key, shard in own.items())


def required(view: View) -> list[str]:
    """The names of the trainable weights and of all adapters, frozen or not."""
    adapted = set(UnshardedClone(view, view.root).adapter_shards())
    return [name for s, name in view.names().items() if s.owner.requires_grad or s in adapted]


def of_frozen_models(view: View, models: Iterable[nn.Module]) -> list[str]:
    """The names of all weights of each model without adapters or trainable weights, such as an EMA.

    A quantised model is taken for a base and left out: its weights mean nothing without their
    scales.
    """
    names, weights = view.names(), list[str]()
    for submodules in map(modules.walk, models):
        shards = [
            shard for module in submodules for shard in view.own_shards.get(module, {}).values()
        ]
        is_base = any(s.owner.requires_grad or tensors.is_packed(s.owner) for s in shards)
        if not is_base and not any(map(tree.holds_adapters, submodules)):
            weights += [names[shard] for shard in shards if not shard.local.is_meta]
    return weights


def require_unmerged(view: View) -> None:
    """Refuse a trained weight that has an adapter merged into it.

    A checkpoint leaves out merged weights, since the adapter would apply twice after a resume. For
    a trained weight, that would lose the training.
    """
    merged = base.adapted_shards(view, merged=True)
    for module, key, shard in _parameters(view):
        if shard in merged and (shard.owner.requires_grad or start_values.was_trained(module, key)):
            raise FsdpFixError(
                f"{view.names()[shard]} has been trained, and has an adapter merged into it. "
                "Call unmerge_adapter() first."
            )


def changed(view: View, ranks: Ranks) -> list[str]:
    """The names of the weights that are known to have changed since the first forward pass.

    Rank-local and merged weights are left out. Every rank must call this.
    """
    names = {shard: name for shard, name in view.names().items() if not shard.is_rank_local}
    merged = base.adapted_shards(view, merged=True)
    places = [place for place in _parameters(view) if place[2] not in merged]
    changed_here = {s for module, key, s in places if start_values.changed(module, key, s.local)}
    anywhere = ranks.maximum([shard in changed_here for shard in names])
    return [name for name, has_changed in zip(names.values(), anywhere, strict=True) if has_changed]


def now_or_before(view: View) -> set[LocalShard]:
    """The weights that are trainable or have been trained, without reading the entire base."""
    adapted = base.adapted_shards(view)  # merging an adapter writes to these
    return {
        shard
        for module, key, shard in _parameters(view)
        if shard.owner.requires_grad
        or (shard not in adapted and start_values.was_stepped(module, key, shard))
    }


def changed_rank_local(view: View) -> list[str]:
    """The names of the parameters in `ignored_params` that have changed on this rank."""
    names, merged = view.names(), base.adapted_shards(view, merged=True)
    places = (
        place for place in _parameters(view) if place[2].is_rank_local and place[2] not in merged
    )
    return [names[s] for module, key, s in places if start_values.changed(module, key, s.local)]


def remember(view: View, names: Collection[str]) -> None:
    """Mark these weights as changed, so that later saves include them even if they are frozen."""
    shards = {view.shards[name] for name in names}
    for module, key, shard in _parameters(view):
        if shard in shards:
            start_values.mark_changed(module, key)


def buffer_changed(module: nn.Module, key: str) -> bool | None:
    """Whether the buffer has changed since the first forward pass, or None if that is not known."""
    return start_values.changed(module, key, modules.own_buffers(module).get(key))


def buffers(view: View) -> Iterator[tuple[str, Tensor | None, bool | None]]:
    """Each persistent buffer's name and value, and whether it has changed.

    The value is None for a large integer buffer that need not be saved: an unchanged mask, or the
    weight of a quantised linear layer such as GPTQ's.
    """
    for prefix, module in view.modules.items():
        for key, buffer in modules.own_buffers(module).items():
            if not modules.is_persistent(module, key):
                continue
            has_changed = buffer_changed(module, key)
            if buffer is not None and not buffer.is_floating_point() and buffer.numel() > _LARGE:
                is_weight = has_changed is None and hasattr(module, "in_features")
                if is_weight or has_changed is False:
                    buffer, has_changed = None, False
            yield prefix + key, buffer, has_changed


def unsaved_buffers(view: View) -> list[str]:
    """The names of the buffers that have changed, but have `persistent=False`."""
    return [
        prefix + key
        for prefix, module in view.modules.items()
        for key in modules.own_buffers(module)
        if not modules.is_persistent(module, key) and buffer_changed(module, key)
    ]


def with_extra_state(view: View) -> dict[str, nn.Module]:
    """By prefix, the modules that override both `get_extra_state` and `set_extra_state`."""
    methods = "get_extra_state", "set_extra_state"
    return {
        prefix: module
        for prefix, module in view.modules.items()
        if all(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    }

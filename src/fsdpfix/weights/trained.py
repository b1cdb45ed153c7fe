"""Which of a model's weights and buffers a resume needs."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from ..common import start_values
from ..compat import modules, watching
from ..distributed.ranks import Ranks
from .access import base
from .access.clone import UnshardedClone
from .access.view import View

_LARGE = 2**20  # elements


def required(view: View) -> list[str]:
    """What is trainable. An adapter counts while frozen too, as it may have been trained."""
    adapted = set(UnshardedClone(view, view.root).adapter_shards())
    return [name for s, name in view.names().items() if s.owner.requires_grad or s in adapted]


def changed(view: View, ranks: Ranks) -> list[str]:
    """The weights that are known to have changed. Every rank must call this."""
    names, layers = view.names(), base.layers(view.root)
    # The adapter is saved, and would be applied a second time.
    merged = {
        base.original(each.module) for each in layers if getattr(each.module, "merged", False)
    }
    places = [
        (module, key, shard)
        for module, own in view.own_shards.items()
        for key, shard in own.items()
        if module not in merged
    ]
    answers = [start_values.changed(module, key, shard.local) for module, key, shard in places]
    here = watching.read([False if answer is None else answer for answer in answers])
    found = {shard for (_, _, shard), yes in zip(places, here, strict=True) if yes}
    anywhere = ranks.maximum([shard in found for shard in names])
    return [name for name, yes in zip(names.values(), anywhere, strict=True) if yes]


def remember(view: View, names: Collection[str]) -> None:
    """Keep these in later saves, even if they are frozen by then."""
    shards = {view.parts[name] for name in names}
    for module, own in view.own_shards.items():
        for key in (key for key, shard in own.items() if shard in shards):
            start_values.mark_changed(module, key)


def buffers(view: View) -> Iterator[tuple[str, Tensor, bool]]:
    """Each buffer to save, with its name and whether it is known to be as it was built."""
    for prefix, module in view.modules.items():
        for key, buffer in modules.stored_buffers(module):
            answer = start_values.changed(module, key, buffer)
            as_built = answer is not None and not answer
            # Large integers that stay as they are: a mask, or a quantised base such as GPTQ's.
            if not as_built or buffer.is_floating_point() or buffer.numel() <= _LARGE:
                yield prefix + key, buffer, as_built


def with_extra_state(view: View) -> dict[str, nn.Module]:
    """By prefix."""
    default = nn.Module.get_extra_state
    return {at: m for at, m in view.modules.items() if type(m).get_extra_state is not default}

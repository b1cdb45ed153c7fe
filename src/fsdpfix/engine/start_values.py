"""Which weights and buffers have changed since a model's first forward pass, and so must be saved.

`requires_grad` does not tell: a weight may be trained and then frozen, or be moved by an EMA. What
is done before the first pass counts as building the model, which a resumed run does again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..compat import modules, tensors, watching
from .local_shards import LocalShard, Reader


@dataclass(frozen=True)
class _Start:
    dtype: torch.dtype | None  # None for a buffer that is None
    checksum: int | None
    trainable: bool = False


# By module and key, since tensors get replaced. None stands for "changed, whatever it holds now".
_STARTS: WeakKeyDictionary[nn.Module, dict[str, _Start | None]] = WeakKeyDictionary()
# The `id` of each parameter that an optimizer has stepped. If another tensor reuses an `id`, the
# only cost is a needless checksum.
_STEPPED: set[int] = set()


def record(model: nn.Module) -> None:
    """Record the checksum of each local shard and buffer that has no record yet."""
    reader, new = Reader(in_gathered=False), []
    for module in modules.walk(model):
        reader.note_units(module)
        table = reader.table(module, "").items()
        # bitsandbytes may repack a quantised weight when it first runs.
        shards = {key: shard for key, shard in table if tensors.holds_values(shard.owner)}
        held = {key: shard.local for key, shard in shards.items()} | modules.own_buffers(module)
        known = _STARTS.setdefault(module, {}) if held else {}
        for key in held.keys() - known.keys():
            if held[key] is None:
                known[key] = _Start(None, None)
            elif watching.is_readable(held[key]):
                trainable = key in shards and shards[key].owner.requires_grad
                new.append((known, key, held[key], trainable))
    sums = watching.checksums([local for _, _, local, _ in new])
    for (known, key, local, trainable), checksum in zip(new, sums, strict=True):
        known[key] = _Start(local.dtype, checksum, trainable)


def note_step(params: Iterable[Tensor]) -> None:
    """Record that an optimizer is about to step `params`."""
    note_trained(filter(tensors.requires_grad, params))


def note_trained(params: Iterable[Tensor]) -> None:
    """Record that an optimizer has stepped `params`, perhaps in the run that is being resumed."""
    _STEPPED.update(map(id, params))


def record_if_frozen(model: nn.Module) -> None:
    """`record` at once if nothing in `model` is trainable. It may be an EMA, which changes from the
    first step on and may never run a forward pass."""
    if not any(param.requires_grad for param in model.parameters()):
        record(model)


def mark_changed(module: nn.Module, key: str) -> None:
    """Count this weight or buffer as changed from here on, whatever it holds."""
    _STARTS.setdefault(module, {})[key] = None


def was_trained(module: nn.Module, key: str) -> bool:
    """Whether the weight was trainable when it was recorded, or `mark_changed` was called for
    it."""
    start = _STARTS.get(module, {}).get(key, _Start(None, None))
    return start is None or start.trainable


def was_stepped(module: nn.Module, key: str, shard: LocalShard) -> bool:
    """Whether `was_trained`, or the weight was unfrozen later and an optimizer has changed it."""
    return was_trained(module, key) or changed_by_optimizer(module, key, shard)


def changed_by_optimizer(module: nn.Module, key: str, shard: LocalShard) -> bool:
    """Whether an optimizer has stepped the weight, and it has changed. No other weight is read."""
    return id(shard.owner) in _STEPPED and bool(changed(module, key, shard.local))


def began_as_none(module: nn.Module, key: str) -> bool:
    """True if the buffer started as None, or its start was not recorded."""
    start = _STARTS.get(module, {}).get(key)
    return start is None or start.checksum is None


def changed(module: nn.Module, key: str, local: Tensor | None) -> bool | None:
    """Whether `local`, this rank's shard or buffer, differs from its record. None if that is
    unknown: there is no record, or the tensor has been cast since or cannot be read."""
    if key not in (known := _STARTS.get(module, {})):
        return None
    if (start := known[key]) is None:
        return True
    if local is None or start.checksum is None:
        return local is not None or start.checksum is not None
    if start.dtype != local.dtype or not watching.is_readable(local):
        return None
    return watching.checksum(local) != start.checksum

"""Which weights and buffers have changed since a model's first forward pass.

`requires_grad` does not tell: a weight may be trained and then frozen, or moved by an EMA. What is
done before the first pass counts as building the model, which a resumed run does again.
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
# The `id` of each parameter that an optimizer has stepped. A reused one costs only a needless read.
_STEPPED: set[int] = set()


def record(model: nn.Module) -> None:
    """Take a checksum of each local shard and buffer that has none."""
    reader, new = Reader(in_gathered=False), []
    for module in modules.walk(model):
        reader.note_units(module)
        table = reader.table(module, "").items()
        # bitsandbytes may repack a quantised weight when it first runs.
        shards = {key: shard for key, shard in table if tensors.holds_values(shard.owner)}
        own = {key: shard.local for key, shard in shards.items()} | modules.own_buffers(module)
        known = _STARTS.setdefault(module, {}) if own else {}
        for key in own.keys() - known.keys():
            if own[key] is None:
                known[key] = _Start(None, None)
            elif watching.is_readable(own[key]):
                new.append(
                    (known, key, own[key], key in shards and shards[key].owner.requires_grad)
                )
    sums = watching.checksums([local for _, _, local, _ in new])
    for (known, key, local, trainable), checksum in zip(new, sums, strict=True):
        known[key] = _Start(local.dtype, checksum, trainable)


def note_step(params: Iterable[Tensor]) -> None:
    _STEPPED.update(id(param) for param in params if param.requires_grad)


def record_if_frozen(model: nn.Module) -> None:
    """An EMA changes from the start, and may never run."""
    if not any(param.requires_grad for param in model.parameters()):
        record(model)


def mark_changed(module: nn.Module, key: str) -> None:
    _STARTS.setdefault(module, {})[key] = None


def was_trained(module: nn.Module, key: str) -> bool:
    start = _STARTS.get(module, {}).get(key, _Start(None, None))
    return start is None or start.trainable


def was_stepped(module: nn.Module, key: str, shard: LocalShard) -> bool:
    """`was_trained`, or unfrozen later and changed by an optimizer. No other weight is read."""
    may_have = id(shard.owner) in _STEPPED
    return was_trained(module, key) or (may_have and bool(changed(module, key, shard.local)))


def began_as_none(module: nn.Module, key: str) -> bool:
    """Or is not known not to have."""
    start = _STARTS.get(module, {}).get(key)
    return start is None or start.checksum is None


def changed(module: nn.Module, key: str, local: Tensor | None) -> bool | None:
    """Whether this rank's part has. None if there is no record, or it has been cast since."""
    if key not in (known := _STARTS.get(module, {})):
        return None
    if (start := known[key]) is None:
        return True
    if local is None or start.checksum is None:
        return local is not None or start.checksum is not None
    if start.dtype != local.dtype or not watching.is_readable(local):
        return None
    return watching.checksum(local) != start.checksum

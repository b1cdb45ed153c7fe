"""Which weights and buffers have changed since a model's first forward pass.

`requires_grad` does not tell: a weight may be trained and then frozen, or moved by an EMA. What is
done before the first pass counts as building the model, which a resumed run does again.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..compat import modules, tensors, watching
from .local_shards import Reader


@dataclass(frozen=True)
class _Start:
    dtype: torch.dtype | None  # None for a buffer that is None
    digest: Tensor | None
    trainable: bool = False


# By module and key, since tensors get replaced. None stands for "changed, whatever it holds now".
_STARTS: WeakKeyDictionary[nn.Module, dict[str, _Start | None]] = WeakKeyDictionary()


def record(model: nn.Module) -> None:
    """Take a digest of each local shard and buffer that has none. It does not wait for a device."""
    reader = Reader(in_gathered=False)
    for module in modules.walk(model):
        reader.note_units(module)
        # bitsandbytes may repack a quantised weight when it first runs.
        shards = {
            k: s for k, s in reader.table(module, "").items() if tensors.holds_values(s.owner)
        }
        own = {key: shard.local for key, shard in shards.items()} | modules.own_buffers(module)
        known = _STARTS.setdefault(module, {}) if own else {}
        for key in own.keys() - known.keys():
            if (local := own[key]) is None:
                known[key] = _Start(None, None)
            elif watching.is_readable(local):
                trainable = key in shards and shards[key].owner.requires_grad
                known[key] = _Start(local.dtype, watching.digest(local), trainable)


def record_if_frozen(model: nn.Module) -> None:
    """An EMA changes from the start, and may never run."""
    if not any(param.requires_grad for param in model.parameters()):
        record(model)


def mark_changed(module: nn.Module, key: str) -> None:
    _STARTS.setdefault(module, {})[key] = None


def was_trained(module: nn.Module, key: str) -> bool:
    start = _STARTS.get(module, {}).get(key, _Start(None, None))
    return start is None or start.trainable


def began_as_none(module: nn.Module, key: str) -> bool:
    """Or is not known not to have."""
    start = _STARTS.get(module, {}).get(key)
    return start is None or start.digest is None


def changed(module: nn.Module, key: str, local: Tensor | None) -> watching.Answer | None:
    """Whether this rank's part has. None if there is no record, or it has been cast since."""
    if key not in (known := _STARTS.get(module, {})):
        return None
    if (start := known[key]) is None:
        return True
    if local is None or start.digest is None:
        return local is not start.digest
    if start.dtype != local.dtype or not watching.is_readable(local):
        return None
    now = watching.digest(local)
    return now.shape != start.digest.shape or (now != start.digest.to(now.device)).any()

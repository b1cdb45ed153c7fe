"""Which weights have changed since a model's first forward pass.

`requires_grad` does not tell: a weight may be trained and then frozen, or moved by an EMA. What is
done before the first pass counts as building the model, which a resumed run does again.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..compat import modules, tensors, watching
from .local_shards import Reader

# By module and key, since tensors get replaced. None stands for "changed, whatever it holds now".
_DIGESTS: WeakKeyDictionary[nn.Module, dict[str, tuple[torch.dtype, Tensor] | None]]
_DIGESTS = WeakKeyDictionary()


def record(model: nn.Module) -> None:
    """Take a digest of each local shard and buffer that has none. It does not wait for a device."""
    reader = Reader(in_gathered=False)
    for module in modules.walk(model):
        reader.note_units(module)
        shards = reader.table(module, "").items()
        # bitsandbytes may repack a quantised weight when it first runs.
        own = {key: shard.local for key, shard in shards if tensors.holds_values(shard.owner)}
        for key, local in (*own.items(), *modules.stored_buffers(module)):
            if watching.is_readable(local) and key not in _DIGESTS.setdefault(module, {}):
                _DIGESTS[module][key] = local.dtype, watching.digest(local)


def mark_changed(module: nn.Module, key: str) -> None:
    _DIGESTS.setdefault(module, {})[key] = None


def changed(module: nn.Module, key: str, local: Tensor) -> watching.Answer | None:
    """Whether this rank's part has. None if there is no record, or it has been cast since."""
    if key not in (known := _DIGESTS.get(module, {})):
        return None
    if (start := known[key]) is None:
        return True
    if start[0] != local.dtype or not watching.is_readable(local):
        return None
    now = watching.digest(local)
    return now.shape != start[1].shape or (now != start[1].to(now.device)).any()

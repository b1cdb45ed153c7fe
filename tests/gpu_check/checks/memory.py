"""While it shards, fsdpfix holds little more on the device than plain per-block FSDP2."""

import gc
import tempfile

from harness import stock
from torch.distributed.fsdp import CPUOffloadPolicy

import fsdpfix

from .. import models
from ..results import CannotRun, require

ALLOWANCE = 0.05  # of the model


def _base():
    # No tensor is over 1 MiB. CUDA's allocator may round a larger one up by as much.
    return models.llama(width=256, blocks=16, vocab=1024)


def peak_while_sharding(device):
    size = sum(param.nbytes for param in models.lora(_base()).parameters())

    def share(shard, *arguments, **options):
        gc.collect()
        gc.disable()  # what only a collection frees counts as held
        try:
            return device.peak_during(lambda: shard(*arguments, **options)) / size
        finally:
            gc.enable()

    def holding_the_old_parameters(model, kwargs):
        old = list(model.parameters())
        fsdpfix.apply_fsdp2(model, kwargs)
        return old

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        _base().save_pretrained(folder)
        for name, offload in ("on the device", None), ("offloaded", CPUOffloadPolicy()):
            kwargs = {"mesh": device.mesh()} | ({"offload_policy": offload} if offload else {})
            plain = share(stock.per_block, models.lora(_base()), kwargs)
            if not 0 < plain < 0.5:
                raise CannotRun(f"plain FSDP2 held {plain:.2f} of the model, which is no yardstick")
            applied = share(holding_the_old_parameters, models.lora(_base()), kwargs)
            loaded = share(
                fsdpfix.from_pretrained, folder, adapter=models.lora_config(), fsdp_kwargs=kwargs
            )
            lines.append(
                f"{name}, apply_fsdp2 held {applied:.2f} of the model, "
                f"from_pretrained {loaded:.2f}, plain FSDP2 {plain:.2f}"
            )
            require(max(applied, loaded) <= plain + ALLOWANCE, lines[-1])
    return "; ".join(lines)

"""Making accelerate use FSDP2 on CPU ranks, and warning when it shards nothing."""

import logging
import os
from typing import Any

import torch
from torch import nn

from ...compat import versions
from ...unwrap import unwrap
from .. import presharded, wrapped
from ..edits import Original


def use_fsdp2(original: Original, state: Any, *args: Any, **kwargs: Any) -> None:
    """Around `AcceleratorState.__init__`: turn FSDP2 on for CPU ranks, if the plugin asks for it.

    accelerate uses FSDP only on accelerators. On CPU ranks it silently uses DDP instead or, without
    `cpu=True`, lets each rank train alone. FSDP1 stays off, because on the CPU its full state dicts
    read freed memory.
    """
    from accelerate import DistributedType, PartialState

    plugin = kwargs.get("fsdp_plugin")
    if plugin is None or getattr(plugin, "fsdp_version", 1) != 2 or versions.first_torch_for_cpu(2):
        return original(state, *args, **kwargs)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available():
        kwargs["cpu"] = True
        shared = PartialState._shared_state  # noqa: SLF001
        if shared.get("distributed_type") == "NO":  # set up earlier by TrainingArguments
            shared.clear()
    original(state, *args, **kwargs)
    if state.distributed_type == "MULTI_CPU" and state.device.type == "cpu":
        for each in state, PartialState():
            vars(each).update(distributed_type=DistributedType.FSDP, device=torch.device("cpu"))
        state.fsdp_plugin = plugin
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
        if hasattr(plugin.cpu_offload, "pin_memory"):  # pinning memory needs an accelerator
            plugin.cpu_offload.pin_memory = False


def say_if_unsharded(accelerator: Any, model: nn.Module) -> None:
    """accelerate is about to prepare `model` without FSDP. If that may be a mistake, log why."""
    was_asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if not (was_asked or wrapped.has_adapters(model)) or wrapped.sharded_view(model):
        return
    if presharded.is_presharded(model) or not accelerator.is_main_process:
        return
    if not was_asked:
        reason = "FSDP is not turned on in accelerate's config or Trainer's arguments"
    elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
        reason = "there is one process; start several with torchrun or accelerate launch"
    else:
        reason = "accelerate has no FSDP on this device; CPU ranks need FSDP2 and torch 2.7"
    name = type(unwrap(model)).__name__
    logging.getLogger("fsdpfix").warning(
        "fsdpfix: the patch is on, but nothing sharded %s: %s.", name, reason
    )

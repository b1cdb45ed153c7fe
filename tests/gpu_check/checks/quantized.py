"""4-bit weights arrive with the bytes that they had.

Stored as bf16, some packed words look like NaN, and CUDA's `_foreach_copy_` rewrites those.
"""

import importlib

import torch
from torch import nn

from .. import models, oracle
from ..results import CannotRun, require


def bytes_after_a_gather(device):
    if not device.has_bf16():
        raise CannotRun("this device has no bf16")
    try:
        bnb = importlib.import_module("bitsandbytes")
        bnb.functional.quantize_4bit(torch.ones(64, device=device.where), quant_type="nf4")
    except Exception as error:
        raise CannotRun(f"bitsandbytes does not work here: {error!r:.200}") from error

    def build():
        return models.lora(_quantized(bnb, models.llama(width=128).bfloat16(), device))

    model, reference = oracle.shard(device, build()), build()
    packed = {
        name: layer.weight.data.clone()
        for name, layer in reference.named_modules()
        if isinstance(layer, bnb.nn.Linear4bit)
    }
    at_risk = sum(weight.isnan().sum().item() for weight in packed.values())
    if not at_risk:
        raise CannotRun("no packed word looks like a NaN, so none could be harmed")

    seen = set()
    for name, weight in packed.items():

        def compare(layer, inputs, name=name, weight=weight):
            got, want = (each.data.view(torch.uint8) for each in (layer.weight, weight))
            require(torch.equal(got, want), f"a gather changed the bytes of {name}")
            seen.add(name)

        model.get_submodule(name).register_forward_pre_hook(compare)
    gap = oracle.require_equal(device, model, reference, torch.bfloat16)
    require(seen == set(packed), "some 4-bit layers never ran")
    return (
        f"{len(seen)} weights arrive unchanged, with {at_risk} words that look like NaN; "
        f"within {gap:.1g} of one process's update"
    )


def _quantized(bnb, model, device):
    for parent in list(model.model.layers.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                small = bnb.nn.Linear4bit(
                    layer.in_features,
                    layer.out_features,
                    bias=False,
                    compute_dtype=torch.bfloat16,
                    quant_type="nf4",
                    quant_storage=torch.bfloat16,
                )
                small.load_state_dict(layer.state_dict())
                setattr(parent, name, small.to(device.where))
    model.is_loaded_in_4bit = True  # PEFT then uses its 4-bit layers
    return model

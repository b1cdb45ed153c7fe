"""Warnings about a quantised model that takes more memory than its user expects.

Each function returns the text of one warning, or None if it does not apply.
"""

from collections.abc import Container

from torch import nn

from ..compat import modules, subclasses, tensors
from ..errors import listed, size
from . import bnb, foreign, fp8

_LARGE = 10**6  # an integer tensor with more elements is taken for a weight, and not an index


def on_full_weights(model: nn.Module, replicated: Container[str]) -> str | None:
    """About quantised weights among `replicated`, except those that `on_foreign_layers` reports."""
    reported = set(map(id, foreign.unshardable(model)))
    unsharded = [
        param
        for name, param in modules.named_parameters(model)
        if name in replicated and param.ndim and id(param) not in reported
        if tensors.is_packed(param) or (not param.is_floating_point() and param.numel() > _LARGE)
    ]
    if not unsharded:
        return None
    remedy = "apply_fsdp2 shards them."
    if any(hasattr(param, "quant_state") for param in unsharded):
        remedy = "Use apply_fsdp2, or set bnb_4bit_quant_storage=torch.bfloat16."
    return (
        f"{len(unsharded)} quantised or large integer weights cannot be sharded here, so every "
        f"rank holds them whole: {size(sum(map(subclasses.nbytes, unsharded)))}. {remedy}"
    )


def on_foreign_layers(model: nn.Module) -> str | None:
    layers = foreign.layers(model)
    beside = (tensor for layer in layers for tensor in foreign.beside_parameters(layer))
    unsharded = {id(tensor): tensor for tensor in (*foreign.unshardable(model), *beside)}
    if not unsharded:
        return None
    return (
        f"{len(layers)} layers are quantised with {foreign.name(model)}, and keep "
        f"{size(sum(map(subclasses.nbytes, unsharded.values())))} that cannot be sharded, so every "
        "rank holds that whole. To shard all of the base, quantise it with bitsandbytes or torchao."
    )


def on_experts(model: nn.Module, *, is_quantized: bool = False) -> str | None:
    """About fused experts that were left unquantised. They are parameters of three dimensions, and
    most quantisers convert only linear layers."""
    experts, others = {}, 0
    for prefix, module in model.named_modules():
        scaled = fp8.parameter_names(module)
        is_quantized |= bool(scaled) or bnb.is_layer(module)
        if foreign.codes(module):  # its codebooks and scales may have three dimensions too
            is_quantized = True
            held = *module.parameters(recurse=False), *module.buffers(recurse=False)
            others += sum(map(subclasses.nbytes, held))
            continue
        for key, param in modules.own_parameters(module).items():
            if param is None or key in scaled or tensors.is_packed(param):
                is_quantized |= param is not None
            elif _are_experts(module, param):
                experts[f"{prefix}.{key}"] = subclasses.nbytes(param)
                continue
            others += 0 if param is None else subclasses.nbytes(param)
    if not (is_quantized and experts):
        return None
    total = sum(experts.values())
    return (
        f"The fused experts are not quantised ({listed(experts)}): they take {size(total)}, which "
        f"is {total / (total + others):.0%} of the model. They are sharded and sent as they are. "
        "To shrink them, use a checkpoint that has them in FP8."
    )


def _are_experts(module: nn.Module, param: nn.Parameter) -> bool:
    is_stack = param.ndim == 3 and min(param.shape) > 1 and not hasattr(module, "kernel_size")
    return is_stack and tensors.holds_values(param) and not param.requires_grad

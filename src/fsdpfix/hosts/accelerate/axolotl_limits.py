"""The features that axolotl implements inside its sharding function.

They would be lost if fsdpfix sharded the model, so a model that uses one is left to axolotl.
"""

from typing import Any

from torch import nn

from ...compat import subclasses, tensors

# The prefix of an attribute that axolotl sets on a module, and the feature that it stands for.
_NOTES = {
    "_axolotl_fp32_norm_patterns": "fp32_norms",
    "_axolotl_lora_fp32_gradients": "lora_fp32_gradients",
    "_axolotl_native_nvfp4": "NVFP4",
    "_axolotl_staged_nf4": "staged NF4 loading",
    "_moe_experts_quantized": "quantize_moe_experts",
    "_ddp_params_and_buffers_to_ignore": "expert parallelism",
}


def feature(accelerator: Any, model: nn.Module) -> str | None:
    """The name of one such feature that `model` uses, or None."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name.startswith(tuple(_NOTES)) and value:
                return next(_NOTES[start] for start in _NOTES if name.startswith(start))
        if "tiled_mlp" in (getattr(module.forward, "__module__", None) or ""):
            return "tiled_mlp"  # it keeps the block unsharded across its own nested backward passes
    params = list(model.parameters())
    mesh = getattr(accelerator, "torch_device_mesh", None)
    if {"tp", "ep"}.intersection(getattr(mesh, "mesh_dim_names", None) or ()):
        return "tensor or expert parallelism"
    if any(subclasses.is_wrapper(param) and not tensors.is_dtensor(param) for param in params):
        return "torchao's weights"
    # transformers loads quantised weights on every rank, but axolotl may do so on rank 0 only.
    first_only = accelerator.state.fsdp_plugin.cpu_ram_efficient_loading
    if first_only and any(map(_is_quantized, model.modules())):
        return "cpu_ram_efficient_loading of a quantised base"
    return None


def _is_quantized(module: nn.Module) -> bool:
    """Go by the module and not its weights, which may be on meta on all ranks but the first."""
    return "hf_quantizer" in vars(module) or type(module).__module__.startswith("bitsandbytes")

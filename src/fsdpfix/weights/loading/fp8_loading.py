"""Keeping an FP8 checkpoint in FP8 on a device that has no FP8 matrix product.

transformers dequantises the entire model there, which doubles the shards and the traffic. Instead,
each layer dequantises its weight for the length of a call, and again for its backward pass.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...compat import modules
from ...compat.fsdp2 import setting
from ...engine import methods
from ...engine.arguments import Arguments
from ...errors import warn
from ...quantization import fp8
from ..shards.view import View

_DEQUANTIZED = (
    "This device has no FP8 matrix product, so the base is dequantised as it loads, to at least "
    "twice its size. Without that product it stays in FP8 only under plain LoRA on linear layers."
)


@dataclass
class Keeping:
    """Overrides transformers' decision to dequantise an FP8 model while it loads."""

    wanted: bool  # whether to keep the weights in FP8 even where transformers would not
    # Set during the load if they were kept although transformers would have dequantised them, or
    # cannot train through them. The model then needs `dequantize_in_calls`.
    overruled: bool = False

    @contextmanager
    def while_loading(self) -> Iterator[None]:
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        validate = FineGrainedFP8HfQuantizer.validate_environment

        def validate_and_keep(quantizer: Any, *args: Any, **kwargs: Any) -> None:
            config = quantizer.quantization_config
            asked = _dequantizes(config)
            with setting(logging.getLogger(type(quantizer).__module__), disabled=True):
                validate(quantizer, *args, **kwargs)
            # Before transformers 5.22 the FP8 product has no backward pass.
            self.overruled = self.wanted and not (quantizer.is_trainable or _dequantizes(config))
            if asked or not _dequantizes(config):
                return
            config.dequantize, self.overruled = not self.wanted, self.wanted
            if not self.wanted:
                warn(_DEQUANTIZED)

        with setting(FineGrainedFP8HfQuantizer, validate_environment=validate_and_keep):
            yield


def _dequantizes(config: Any) -> bool:
    return getattr(config, "dequantize", False)


def dequantize_in_calls(model: Any) -> None:
    """Make each FP8 layer dequantise its weight in every call, instead of using an FP8 kernel."""
    dtype = View(model).dtype
    for module in filter(fp8.scales_of_weights, model.modules()):
        if isinstance(module, nn.Embedding):
            continue  # it needs no kernel
        fp8.require_decodable(module)
        vars(module)[fp8.COMPUTES_IN] = dtype
        methods.wrap(module, "forward", _recomputed)
        if hasattr(module, "config"):  # fused experts, whose other implementations are all kernels
            module.config._experts_implementation = "eager"  # noqa: SLF001


def _recomputed(module: nn.Module, method: Any, call: Arguments) -> Any:
    """Run an FP8 layer's `forward` on a shallow copy that has dequantised weights.

    transformers' FP8 layers compute as plain ones when their weights are wider than a byte.
    """
    params = dict(modules.own_parameters(module))
    dtype = next(iter(call.args or call.kwargs.values())).dtype

    def run(*args: Tensor) -> Any:
        plain = object.__new__(type(module))
        vars(plain).update(vars(module), **fp8.dequantized(module, params, dtype))
        return type(module).forward(plain, *args, **call.kwargs)

    if not torch.is_grad_enabled():
        return run(*call.args)
    # Recompute, or autograd would keep every dequantised weight until backward.
    return checkpoint(run, *call.args, use_reentrant=False, preserve_rng_state=False)

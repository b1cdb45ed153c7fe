"""Keeping an FP8 checkpoint in FP8 on a device that has no FP8 matrix product.

transformers dequantises the whole model there, which doubles the shards and the traffic. Instead,
each layer dequantises its weight for the length of a call, and again for its backward pass.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..common import methods
from ..common.arguments import Arguments
from ..compat import modules
from ..compat.fsdp2 import setting
from ..quantization import fp8
from .access.view import View


@contextmanager
def kept(wanted: bool) -> Iterator[list[bool]]:
    """Yields a list that is not empty afterwards if the model needs `dequantize_in_calls`."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    validate, overruled = FineGrainedFP8HfQuantizer.validate_environment, list[bool]()

    def validate_and_keep(self: Any, *args: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        asked = getattr(config, "dequantize", True)
        with setting(logging.getLogger(type(self).__module__), disabled=True):
            validate(self, *args, **kwargs)
        if asked or not config.dequantize:
            return
        if wanted:
            config.dequantize = False
            overruled.append(True)
        else:
            warnings.warn(
                "This device has no FP8 matrix product, so the base is dequantised as it loads, "
                "to at least twice its size. It stays in FP8 under plain LoRA on linear layers.",
                stacklevel=2,
            )

    with setting(FineGrainedFP8HfQuantizer, validate_environment=validate_and_keep):
        yield overruled


def dequantize_in_calls(model: Any) -> None:
    dtype = View(model).dtype
    for module in filter(fp8.scales_of_weights, model.modules()):
        if isinstance(module, nn.Embedding):
            continue  # it needs no kernel
        vars(module)[fp8.COMPUTES_IN] = dtype
        methods.wrap(module, "forward", _recomputed)
        if hasattr(module, "config"):  # fused experts, whose other implementations are all kernels
            module.config._experts_implementation = "eager"  # noqa: SLF001


def _recomputed(module: nn.Module, method: Any, call: Arguments) -> Any:
    """transformers' layers compute as plain ones when their weights are wider than a byte."""
    own = dict(modules.own_parameters(module))
    dtype = next(iter(call.args or call.kwargs.values())).dtype

    def run(*args: Tensor) -> Any:
        plain = object.__new__(type(module))
        vars(plain).update(vars(module), **fp8.dequantized(module, own, dtype))
        return type(module).forward(plain, *args, **call.kwargs)

    if not torch.is_grad_enabled():
        return run(*call.args)
    # Or autograd would keep every dequantised weight until backward.
    return checkpoint(run, *call.args, use_reentrant=False, preserve_rng_state=False)

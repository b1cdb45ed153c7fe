"""What differs between versions of torch, and access to torch's private names.

The three functions in this file are public, and take a model under either generation of FSDP. The
submodules are internal. `private_names.py` lists every private name that fsdpfix uses.
"""

from typing import Any

from torch import nn

from ..errors import FsdpFixError
from . import fsdp1, fsdp2, wrappers

__all__ = ["fsdp_handles", "fsdp_version", "purge_fsdp"]


def fsdp_version(model: nn.Module) -> int:
    """Return 1 for an FSDP1 wrapper, 2 for an FSDP2 module and 0 for any other.

    It looks through DDP, compile and checkpoint wrappers, but not at the model's submodules.
    """
    for layer in wrappers.layers(model):
        if fsdp1.is_unit(layer):
            return 1
        if fsdp2.is_unit(layer):
            return 2
    return 0


def fsdp_handles(module: nn.Module) -> list[Any]:
    """The flat-parameter handles of one FSDP1 wrapper, without those of the wrappers inside it.

    The list is empty for a wrapper that owns no parameters, and for any other module.
    """
    unit = next(filter(fsdp1.is_unit, wrappers.layers(module)), None)
    return [] if unit is None else fsdp1.handles(unit)


def purge_fsdp(model: nn.Module) -> None:
    """Free every unsharded parameter, so that loaded, edited or EMA weights take effect.

    It runs no collective, but every rank must call it: a rank that kept its own would not join
    the others' next all-gather. On an unsharded model it does nothing.
    """
    if not isinstance(model, nn.Module):
        raise FsdpFixError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    for module in model.modules():
        if fsdp1.is_unit(module):
            fsdp1.purge(module)
        elif fsdp2.is_unit(module):
            fsdp2.purge(module)

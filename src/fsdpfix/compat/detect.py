"""Questions and commands that apply to either generation of FSDP."""

from torch import nn

from . import fsdp2


def fsdp_version(model: nn.Module) -> int:
    """Return 2 for an FSDP2 module and 0 for any other."""
    return 2 if fsdp2.is_unit(model) else 0


def purge_fsdp(model: nn.Module) -> None:
    """Drop every gathered copy, so that loaded, edited or EMA weights take effect."""
    for module in model.modules():
        if fsdp2.is_unit(module):
            fsdp2.purge(module)

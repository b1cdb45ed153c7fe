"""Whether there is a device on which a kernel runs, and what it is."""

from importlib.metadata import version

import torch

from ..results import require


def describe(device):
    require(torch.ones(2, device=device.where).sum().item() == 2, "the device cannot add")
    versions = [f"{name} {version(name)}" for name in ("torch", "transformers", "peft")]
    return "; ".join([device.describe(), ", ".join(versions)])

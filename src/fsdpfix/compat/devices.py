"""Where each generation of FSDP runs without help."""

import torch


def first_torch_for_cpu(generation: int) -> str | None:
    """The torch to upgrade to, if this one's FSDP1 or FSDP2 needs a GPU."""
    first = "2.7" if generation == 2 else "2.4"
    return None if torch.__version__ >= first else first

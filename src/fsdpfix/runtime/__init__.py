"""What happens during a step."""

from .clip import clip_grad_norm_
from .gathering import gathered

__all__ = ["clip_grad_norm_", "gathered"]

"""trlx: the PPO trainer asks the prepared model for three things that DDP does not pass on.

They are put on that one wrapper, at the moment when the trainer stores it, since the first
access follows within `__init__`.
"""

import functools
from typing import Any

from torch import nn

from ..unwrap import call_method, get_attr, has_attr, unwrap
from .edits import Edit, Host, Original


def _has_reference_head(model: nn.Module) -> bool:
    """trlx also builds a `frozen_head` when no layer is frozen, and that one is misaligned."""
    head = get_attr(model, "frozen_head", None)
    return head is not None and get_attr(model, "num_layers_unfrozen", 1) > 0


def _set_attribute(original: Original, trainer: Any, name: str, value: Any) -> None:
    if name == "model" and isinstance(value, nn.Module) and unwrap(value) is not value:
        # Written to the instance dict, so that the head does not become the wrapper's child too.
        attributes = vars(value)
        attributes["peft_type"] = get_attr(value, "peft_type", None)
        if has_attr(value, "forward_hydra"):
            attributes["forward_hydra"] = functools.partial(call_method, value, "forward_hydra")
        if _has_reference_head(value):
            attributes["frozen_head"] = get_attr(value, "frozen_head")
    original(trainer, name, value)


def _init(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    model = trainer.model
    if hasattr(model, "frozen_head") and not (model.peft_type or _has_reference_head(model)):
        # Without DDP to hide the misaligned head, the trainer takes it for its reference model.
        trainer.ref_model = trainer.get_arch(trainer.config).to(trainer.accelerator.device).eval()
        vars(model)["forward_hydra"] = trainer.ref_model.__call__


def _edits(module: Any) -> list[Edit]:
    return [
        Edit("AcceleratePPOTrainer.__init__", "self ...", _init),
        Edit("AcceleratePPOTrainer.__setattr__", "...", _set_attribute),
    ]


HOST = Host({"trlx.trainer.accelerate_ppo_trainer": _edits})

"""trlx: its PPO trainer reads attributes of the prepared model that DDP does not forward.

They are `peft_type`, `frozen_head` and `forward_hydra`. The patch sets them on that one DDP wrapper
at the moment when the trainer assigns `self.model`, because the trainer first reads them later in
the same `__init__`.
"""

import functools
from typing import Any

from torch import nn

from ..unwrap import call_method, get_attr, has_attr, unwrap
from .edits import Edit, Host, Original


def _has_reference_head(model: nn.Module) -> bool:
    """Whether `frozen_head` can serve as the reference model. trlx also builds one when no layer is
    frozen, and that one gives wrong logits."""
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
        # With no DDP wrapper to hide it, the trainer would use the wrong `frozen_head` as its
        # reference model. Give it a separate copy of the model instead.
        trainer.ref_model = trainer.get_arch(trainer.config).to(trainer.accelerator.device).eval()
        vars(model)["forward_hydra"] = trainer.ref_model.__call__


def _edits(module: Any) -> list[Edit]:
    return [
        Edit("AcceleratePPOTrainer.__init__", "self ...", _init),
        Edit("AcceleratePPOTrainer.__setattr__", "...", _set_attribute),
    ]


HOST = Host({"trlx.trainer.accelerate_ppo_trainer": _edits})

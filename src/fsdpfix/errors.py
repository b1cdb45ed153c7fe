"""The one exception that fsdpfix raises."""

import inspect
import warnings
from collections.abc import Iterable
from typing import NoReturn


class FsdpFixError(RuntimeError):
    """A refusal. The message names the parameter or module, the cause and the remedy."""


BACKWARD_IN_GATHERED = (
    "Backward ran through the unsharded parameters of gathered() or summon_full_params, so its "
    "gradients would not be averaged. Generate and evaluate in that block, and train outside it."
)


REPLICATE = (
    "Pass replicate_adapters=True to apply_fsdp2, from_pretrained or patch, which keeps the "
    "adapters whole on every rank and shards only the base."
)
STEPS_IN_BACKWARD = (
    "_apply_optimizer_in_backward would step before the gradients are averaged. Use apply_fsdp2, "
    "and step from param.register_post_accumulate_grad_hook."
)
PIPELINE = (
    "Pipeline parallelism is not supported. Use FSDP, with tensor or expert parallelism if needed."
)
USE_FSDP2 = "Use apply_fsdp2(model, replicate_adapters=True)."


def warn(message: str) -> None:
    """Warn at the line that called into fsdpfix, however deep inside it this call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def require_adapter(name: object, known: Iterable[str]) -> None:
    """Raise unless `name` is one of the model's adapters, which are `known`."""
    if name not in (names := sorted(set(known))):
        raise FsdpFixError(
            f"The model has no adapter named {name!r}. Add it first, or pass one of {names}."
        )


def refuse_backward(*unused: object) -> NoReturn:
    raise FsdpFixError(BACKWARD_IN_GATHERED)


def size(count: float) -> str:
    """A number of bytes, for a message."""
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.2f} {unit}"


def listed(names: Iterable[str]) -> str:
    """A few names, for a message."""
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")

"""What makes each adapter a job of its own: its parameters, and a loss over its own tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compiling.head import Head
from ..errors import FsdpFixError
from ..fsdp2.runtime import Runtime, runtimes_in
from ..planning import tree
from ..unwrap import get_attr
from .factors import on_device
from .mix import BASE
from .model import checked_names

Batch = Mapping[str, Any]
_IGNORED = -100  # the label of a token that has no loss
_HEAD = "_fsdpfix_head"  # on a model without `compile`, once `adapter_losses` has been called


def adapter_parameters(model: nn.Module, adapter_name: str) -> list[nn.Parameter]:
    """The parameters of one adapter, frozen or not, for its optimizer and for clipping."""
    if not (params := tree.params_of_adapter(model, adapter_name)):
        raise FsdpFixError(
            f"The model has no parameters of an adapter named {adapter_name!r}. "
            f"Pass one of {_adapters(model)}."
        )
    return params


def adapter_losses(
    model: nn.Module, batch: Batch, micro_batches: Sequence[Batch] | None = None
) -> dict[str, Tensor]:
    """Run a language model on a mixed batch, and return each adapter's cross entropy.

    Every rank must call this, and then `backward()` on the sum of the losses. An adapter's loss is
    the mean over its own tokens on all ranks, so its gradient is that of training it alone. The
    logits are computed in chunks.

    Args:
        model: from `apply_fsdp2` or `from_pretrained`.
        batch: the model's keyword arguments, with `labels` and `adapter_names`.
        micro_batches: to accumulate gradients, all of this rank's batches in the step, including
            `batch`. The losses are then this batch's shares of the means over the step.

    Returns:
        By name, a loss for each adapter that any rank has in the step. Every rank gets the same
        values. An adapter with no labelled token has 0.
    """
    runtime, known = _runtime(model), [*_adapters(model), BASE]
    ranks, step = runtime.ranks, list(micro_batches or [batch])
    is_causal = not getattr(get_attr(model, "config", None), "is_encoder_decoder", False)
    with ranks.raise_on_all_ranks("compute the adapters' losses"):
        if not get_attr(model, "can_generate", lambda: True)():
            raise FsdpFixError(
                "The model does not predict the next token. Call it with adapter_names, and "
                "compute each adapter's loss from its rows of the output."
            )
        labels, slots = _read(batch, known, is_causal, ranks.device)
        others = [_read(each, known, is_causal, ranks.device) for each in step]
    here = {name for each in (batch, *step) for name in each["adapter_names"]}
    present = ranks.maximum([name in here for name in known])

    # An encoder-decoder makes its decoder's inputs from the labels.
    left_out = ("labels", "shift_labels") if is_causal else ()
    with _head(runtime).without_logits():
        output = model(**{key: value for key, value in batch.items() if key not in left_out})
    losses = _losses_by_row(output, labels, is_causal)

    sums = losses.new_zeros(len(known)).index_add(0, slots, losses)
    totals = torch.stack([sums.detach(), torch.zeros_like(sums)])
    for their_labels, their_slots in others:
        totals[1].index_add_(0, their_slots, (their_labels != _IGNORED).sum(1).to(sums.dtype))
    ranks.all_reduce(totals)
    # The value is that of all ranks. The gradient is this rank's, and FSDP will take the mean.
    means = (totals[0] + ranks.size * (sums - sums.detach())) / totals[1].clamp(min=1)
    return {name: mean for name, mean, is_in in zip(known, means, present, strict=True) if is_in}


def _runtime(model: nn.Module) -> Runtime:
    if len(runtimes := runtimes_in(model)) != 1:
        raise FsdpFixError("adapter_losses takes one model from apply_fsdp2 or from_pretrained.")
    return runtimes[0]


def _adapters(model: nn.Module) -> list[str]:
    """Sorted, since the ranks may have added them in different orders."""
    configs = (getattr(module, "peft_config", None) for module in model.modules())
    return sorted(next(filter(None, configs), ()))


def _head(runtime: Runtime) -> Head:
    if runtime.compiled:
        return runtime.compiled.head
    model, state = runtime.units.model, runtime.state
    if _HEAD not in vars(model):
        vars(model)[_HEAD] = Head(model, None, lambda: state.in_pass)
    return vars(model)[_HEAD]


def _read(
    batch: Batch, known: list[str], is_causal: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The label that each position predicts, and the place in `known` of each row's adapter."""
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        raise FsdpFixError("A batch needs labels, as a tensor with a row of tokens for each row.")
    names = checked_names(batch.get("adapter_names"), known[:-1])
    if len(names) != len(labels):
        raise FsdpFixError(
            f"adapter_names has {len(names)} names for {len(labels)} rows. Give one for each row."
        )
    labels = labels.to(device, non_blocking=True)
    if is_causal and "shift_labels" not in batch:
        labels = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
    return labels, on_device(tuple(map(known.index, names)), torch.int64, device)


def _losses_by_row(output: Any, labels: Tensor, is_causal: bool) -> Tensor:
    """The sum of each row's cross entropy."""
    if isinstance(output, tuple):
        output = output[0 if is_causal else 1]  # a loss comes first
    logits = getattr(output, "logits", output)
    if logits.shape[:-1] != labels.shape:
        raise FsdpFixError(
            f"The model gave logits of shape {tuple(logits.shape)} for labels of shape "
            f"{tuple(labels.shape)}. Give one label for each position, and no logits_to_keep."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), ignore_index=_IGNORED, reduction="none")
    return losses.view(labels.shape).sum(1)

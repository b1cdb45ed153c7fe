"""What makes each adapter a job of its own: its parameters, and a loss over its own tokens."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..compiling.head import Head
from ..engine.arguments import Arguments
from ..errors import FsdpFixError, require_adapter
from ..fsdp2.runtime import Runtime, runtimes_in
from ..planning import tree
from ..unwrap import get_attr
from .factors import on_device
from .mix import BASE
from .model import ATTRIBUTE, MixedModel
from .refusals import checked_names

Batch = Mapping[str, Any]
_ACTION = "compute the adapters' losses"
_BY_HAND = "For another loss, call the model with adapter_names, and use the rows of its output."
_IGNORED = -100  # the label of a token that has no loss
_HEAD = "_fsdpfix_head"  # on a model without `compile`, once `adapter_losses` has been called


def adapter_parameters(model: nn.Module, adapter_name: str) -> list[nn.Parameter]:
    """The parameters of one adapter, frozen or not, for its optimizer and for clipping."""
    peft_models = (each for each in model.modules() if getattr(each, "peft_config", None))
    configs: Any = next((each.peft_config for each in peft_models), {})
    require_adapter(adapter_name, configs)
    params = tree.params_of_adapter(model, adapter_name)
    if not params or getattr(configs[adapter_name], "bias", "none") != "none":
        raise FsdpFixError(
            f"The parameters of {adapter_name!r} are not all kept under its name, as with `bias`, "
            "Llama-Adapter or FSDP1's flat parameters. Activate it, and take the trainable ones."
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
    runtime, mixed = _find(model)
    ranks, step, known = runtime.ranks, list(micro_batches or [batch]), [*mixed.adapters, BASE]
    is_causal = not getattr(get_attr(model, "config", None), "is_encoder_decoder", False)
    with ranks.raise_on_all_ranks(_ACTION):
        labels, slots = _read(batch, known, is_causal, ranks.device)
        others = [_read(each, known, is_causal, ranks.device) for each in step]
        mixed.supported(Arguments((), dict(batch)))
    here = {name for each in (batch, *step) for name in each["adapter_names"]}
    present = ranks.maximum([name in here for name in known])
    mixed.note_named(compress(known, present))

    # Given labels, the model computes a loss of its own. But an encoder-decoder makes its decoder's
    # inputs from them, and PaliGemma, which has token types, its attention mask.
    takes_labels = not (is_causal and mixed.has_usual_loss) or "token_type_ids" in batch
    left_out = "num_items_in_batch", *(() if takes_labels else ("labels", "shift_labels"))
    with _head(runtime).without_logits():
        output = model(**{key: value for key, value in batch.items() if key not in left_out})
    own_loss, logits = _loss_and_logits(output, has_loss=takes_labels and "labels" in batch)
    if logits is None and not mixed.has_usual_loss:  # given labels, Liger's fused loss has none
        mixed.has_usual_loss = True
        return adapter_losses(model, batch, micro_batches)
    losses = _losses_by_row(logits, labels)
    if not mixed.has_usual_loss:
        with ranks.raise_on_all_ranks(_ACTION):
            was_compared = _require_same_loss(own_loss, losses, labels)
        mixed.has_usual_loss = bool(ranks.maximum([was_compared])[0])

    sums = losses.new_zeros(len(known)).index_add(0, slots, losses)
    totals = torch.stack([sums.detach(), torch.zeros_like(sums)])
    for their_labels, their_slots in others:
        totals[1].index_add_(0, their_slots, (their_labels != _IGNORED).sum(1).to(sums.dtype))
    ranks.all_reduce(totals)
    # The value is that of all ranks. The gradient is this rank's, and FSDP will take the mean.
    means = (totals[0] + ranks.size * (sums - sums.detach())) / totals[1].clamp(min=1)
    return {name: mean for name, mean, is_in in zip(known, means, present, strict=True) if is_in}


def _find(model: nn.Module) -> tuple[Runtime, MixedModel]:
    runtimes, found = runtimes_in(model), (vars(each).get(ATTRIBUTE) for each in model.modules())
    if len(runtimes) != 1 or (mixed := next(filter(None, found), None)) is None:
        raise FsdpFixError("adapter_losses takes a PEFT model from apply_fsdp2 or from_pretrained.")
    return runtimes[0], mixed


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
        raise FsdpFixError(f"A batch needs labels, with a row of tokens for each row. {_BY_HAND}")
    names = checked_names(batch.get("adapter_names"), known[:-1])
    if len(names) != len(labels):
        raise FsdpFixError(
            f"adapter_names has {len(names)} names for {len(labels)} rows. Give one for each row."
        )
    labels = labels.to(device, non_blocking=True)
    if is_causal and "shift_labels" not in batch:
        labels = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
    return labels, on_device(tuple(map(known.index, names)), torch.int64, device)


def _loss_and_logits(output: Any, has_loss: bool) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(output, tuple):
        return (output[0], output[1]) if has_loss else (None, output[0])
    return getattr(output, "loss", None), getattr(output, "logits", output)


@torch.no_grad()
def _require_same_loss(own: Tensor | None, losses: Tensor, labels: Tensor) -> bool:
    """Refuse a model whose `own` loss is not the mean of the tokens'. Return False if this batch
    cannot tell. It waits for the device."""
    mean = losses.sum() / (labels != _IGNORED).sum()
    if own is None or not mean.isfinite():
        return own is None
    if not abs(own.mean() - mean) <= max(1e-4, 2 * torch.finfo(own.dtype).eps) * mean + 1e-6:
        raise FsdpFixError(
            f"The model's own loss is {own.mean():.5g}, but the cross entropy of its labels is "
            f"{mean:.5g}. If each position predicts its own label, pass the labels as shift_labels "
            f"too. Turn off any other term, such as output_router_logits. {_BY_HAND}"
        )
    return True


def _losses_by_row(logits: Tensor | None, labels: Tensor) -> Tensor:
    """The sum of each row's cross entropy."""
    if logits is None:
        raise FsdpFixError("The model gave no logits. Turn its fused loss off.")
    if logits.shape[:-1] != labels.shape:
        raise FsdpFixError(
            f"The model gave logits of shape {tuple(logits.shape)} for labels of shape "
            f"{tuple(labels.shape)}. Give one label for each position, and no logits_to_keep."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), ignore_index=_IGNORED, reduction="none")
    return losses.view(labels.shape).sum(1)

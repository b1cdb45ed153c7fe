"""Making up batches for a transformers model, by trying the usual shapes on it."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FsdpFixError
from ..models.sources import all_configs

_ROWS, _TOKENS = 2, 8
_MEDIA_INPUTS = {
    "image": re.compile(r"\w*pixel_values|\w+_patches"),
    "audio": re.compile(r"(audio_)?input_(values|features)"),
}
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """One kind of batch."""

    kind: str  # "text", "image" or "audio"
    noise: dict[str, Shape] = field(default_factory=dict)  # inputs that are drawn at random
    fixed: dict[str, Any] = field(default_factory=dict)
    token_inputs: tuple[str, ...] = ()  # inputs that are tokens
    media_ids: tuple[int, ...] = ()  # tokens that stand in the text for the image or the sound
    marks: tuple[str, ...] = ()  # inputs that mark those tokens
    end: int | None = None  # a token that must close the text
    labels: str | None = None  # "tokens", "classes" or "pairs"

    def draw(self, seed: int, tokens: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)
        batch = dict(self.fixed)
        for name, shape in self.noise.items():
            batch[name] = torch.randn(shape, generator=generator).to(dtype)
        text = tokens[torch.randint(len(tokens), (_ROWS, _TOKENS), generator=generator)]
        if self.end is not None:
            text[:, -1] = self.end
        batch |= dict.fromkeys(self.token_inputs, text)
        labels = text
        if "input_ids" in batch:
            media_ids = torch.tensor(self.media_ids, dtype=torch.long).expand(_ROWS, -1)
            ids = batch["input_ids"] = torch.cat([text[:, :1], media_ids, text[:, 1:]], 1)
            placeholders = ids == (self.media_ids[-1] if self.media_ids else -1)
            batch |= dict.fromkeys(self.marks, placeholders.long())
            batch["attention_mask"] = torch.ones_like(ids)
            labels = text if "decoder_input_ids" in batch else ids.masked_fill(placeholders, -100)
        if self.labels == "pairs":
            batch["return_loss"] = True
        elif self.labels:
            batch["labels"] = labels if self.labels == "tokens" else text[:, 0] % 2
        return batch


@dataclass(frozen=True)
class Batches:
    """A function of (step, rank). The ranks take the kinds of batch in turn."""

    samples: list[Any]
    missed: list[str]  # kinds of input that the model takes, but for which no shape worked
    drawn_with: tuple[Any, ...]  # what a sample's `draw` takes after the seed
    loss: Callable[[nn.Module, Any], Tensor]
    notes: list[str] = field(default_factory=list)

    def __call__(self, step: int, rank: int) -> dict[str, Any]:
        sample = self.samples[(step + rank) % len(self.samples)]
        return sample.draw(1000 * step + rank, *self.drawn_with)


def loss_of(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The model's own loss or, if it has none, a fixed function of its output."""
    output = model(**batch)
    if isinstance(output, Mapping):
        if output.get("loss") is not None:
            return output["loss"].mean()
        output = list(output.values())
    values = [output] if isinstance(output, Tensor) else output
    return off_target(next(v for v in values if isinstance(v, Tensor) and v.is_floating_point()))


def off_target(output: Tensor) -> Tensor:
    """The mean squared distance of `output` from a fixed pattern, as a stand-in for a loss."""
    target = torch.arange(output.numel(), device=output.device).view(output.shape).sin()
    return (output.float() - target).square().mean()


def make_batches(model: Any) -> Batches:
    """Find a batch that runs for each kind of input that `model` takes: text, image or audio."""
    configs = list(all_configs(model.config))
    special = {
        each
        for config in configs
        for key, value in vars(config).items()
        if re.search(r"token_(ids?|index)$", key)
        for each in (value if isinstance(value, list) else [value])
    }
    limit = min([100, *(size for config in configs if (size := getattr(config, "vocab_size", 0)))])
    tokens = torch.tensor([at for at in range(limit) if at > 2 and at not in special] or [0])
    errors: list[str] = []

    def attempt(sample: Sample) -> str | None:
        try:
            with torch.no_grad():
                if loss_of(model, sample.draw(0, tokens, model.dtype)).isfinite():
                    return None
            errors.append("the loss is not finite")
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
        return errors[-1]

    inputs = set(inspect.signature(model.forward).parameters)
    text = _text(configs, inputs)
    found = {
        kind: _first_that_runs(
            _with_media(text, kind, media(configs, inputs), configs), attempt, configs
        )
        for kind, media in (("image", _images), ("audio", _sounds))
        if any(_MEDIA_INPUTS[kind].fullmatch(name) for name in inputs)
    }
    missed = [kind for kind, sample in found.items() if sample is None]
    if "input_ids" in text.token_inputs:
        end = _setting(configs, "eos_token_id")
        texts = [text, replace(text, end=end)] if isinstance(end, int) else [text]
        found["text"] = _first_that_runs(texts, attempt, configs)
    samples = [_labelled(sample, inputs, attempt) for sample in found.values() if sample]
    if not samples:
        why = errors[0] if errors else "it takes no text, image or sound"
        raise FsdpFixError(
            f"Cannot make up inputs for {type(model).__name__} ({why})."
            " Call fsdpfix.verify with batches of your own."
        )
    return Batches(samples, missed, (tokens, model.dtype), loss_of)


def _text(configs: list[Any], inputs: set[str]) -> Sample:
    token_inputs = tuple(name for name in ("input_ids", "decoder_input_ids") if name in inputs)
    if "input_ids" in token_inputs and not getattr(configs[0], "is_encoder_decoder", False):
        token_inputs = ("input_ids",)
    multimodal = _placeholder(configs, "image") is not None
    marks = tuple(inputs & {"token_type_ids", "mm_token_type_ids"}) if multimodal else ()
    return Sample("text", token_inputs=token_inputs, marks=marks)


def _setting(configs: list[Any], *names: str) -> Any:
    """The first value that any of the `configs` has for any of the `names`, or None."""
    values = (getattr(config, name, None) for name in names for config in configs)
    return next((value for value in values if value is not None), None)


def _placeholder(configs: list[Any], kind: str) -> int | None:
    return _setting(configs, f"{kind}_token_id", f"{kind}_token_index")


Media = Iterator[tuple[dict[str, Shape], dict[str, Any]]]


def _images(configs: list[Any], inputs: set[str]) -> Media:
    """The usual forms of an image input, each as the shapes to draw and the fixed arguments."""

    def square(value: Any) -> Shape:
        return tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)

    configs = [getattr(configs[0], "vision_config", None) or configs[0], *configs]
    size = square(_setting(configs, "image_size") or 64)
    patch = square(_setting(configs, "patch_size") or 16)
    image = (_setting(configs, "num_channels", "in_channels") or 3, *size)
    if "flattened_patches" in inputs:
        rows = torch.rand(_ROWS, 4, 2 + _setting(configs, "patch_embed_hidden_size")) + 1
        yield {}, {"flattened_patches": rows}
    if "pixel_values" not in inputs:
        return
    if "image_grid_thw" in inputs:
        width = image[0] * (_setting(configs, "temporal_patch_size") or 1) * patch[0] * patch[1]
        grid = torch.tensor([[1, 4, 4]] * _ROWS)
        yield {"pixel_values": (_ROWS * 16, width)}, {"image_grid_thw": grid}
    if "aspect_ratio_ids" in inputs:
        tiles = _setting(configs, "max_num_tiles")
        ratios = {"aspect_ratio_ids": torch.ones(_ROWS, 1, dtype=torch.long)}
        ratios["aspect_ratio_mask"] = torch.ones(_ROWS, 1, tiles, dtype=torch.long)
        yield {"pixel_values": (_ROWS, 1, tiles, *image)}, ratios
    sizes = {"image_sizes": torch.tensor([size] * _ROWS)} if "image_sizes" in inputs else {}
    if sizes:
        yield {"pixel_values": (_ROWS, *image)}, {}
    for frames in (), (1,), (_setting(configs, "num_frames") or 2,), (3,):
        yield {"pixel_values": (_ROWS, *frames, *image)}, sizes


def _sounds(configs: list[Any], inputs: set[str]) -> Media:
    """The same for an audio input."""
    configs = [getattr(configs[0], "audio_config", None) or configs[0], *configs]
    bins = _setting(
        configs, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    )
    bins = bins or _setting(configs, "input_dim") or 80
    if "input_values" in inputs:
        yield {"input_values": (_ROWS, 8000)}, {}
        yield {"input_values": (_ROWS, _setting(configs, "max_length") or 64, bins)}, {}
    if "input_features" in inputs:
        frames = 2 * (_setting(configs, "max_source_positions") or 16)
        masks = inputs & {"feature_attention_mask", "input_features_mask"}
        for names in masks, set():
            ones = dict.fromkeys(names, torch.ones(_ROWS, frames, dtype=torch.long))
            yield {"input_features": (_ROWS, bins, frames)}, ones
            yield {"input_features": (_ROWS, frames, bins)}, ones


def _with_media(text: Sample, kind: str, media: Media, configs: list[Any]) -> Iterator[Sample]:
    token = _placeholder(configs, kind)
    opening = getattr(configs[0], "vision_start_token_id", None) if kind == "image" else None
    media_ids = () if token is None else (token,) if opening is None else (opening, token)
    marks = text.marks if kind == "image" else ()
    for noise, fixed in media:
        yield replace(text, kind=kind, noise=noise, fixed=fixed, media_ids=media_ids, marks=marks)


def _first_that_runs(
    samples: Iterable[Sample], attempt: Callable[[Sample], str | None], configs: list[Any]
) -> Sample | None:
    """The first sample that the model accepts, or None.

    The number of placeholder tokens for an image or a sound differs between models. When it is
    wrong, the model's error message usually holds the right one, or that times the rows or a hidden
    size. So the numbers in the message are tried as counts.
    """
    widths = {
        1,
        *(size for config in configs if type(size := getattr(config, "hidden_size", 0)) is int),
    }
    for sample in samples:
        if (message := attempt(sample)) is None:
            return sample
        ids = sample.media_ids
        numbers = map(int, re.findall(r"\d+", message) if ids else ())
        shares = (
            n / rows / (w or 1) for n, rows, w in itertools.product(numbers, (_ROWS, 1), widths)
        )
        counts = [int(share) for share in shares if share % 1 == 0 and 1 < share <= 4096]
        for count in list(dict.fromkeys(counts))[:6]:
            longer = replace(sample, media_ids=ids + ids[-1:] * (count - 1))
            if attempt(longer) is None:
                return longer
    return None


def _labelled(sample: Sample, inputs: set[str], attempt: Callable[[Sample], str | None]) -> Sample:
    """`sample` with the first kind of labels that the model accepts, if there is one."""
    kinds = ["tokens", "classes"] * ("labels" in inputs) + ["pairs"] * ("return_loss" in inputs)
    options = (replace(sample, labels=kind) for kind in kinds)
    return next((option for option in options if attempt(option) is None), sample)

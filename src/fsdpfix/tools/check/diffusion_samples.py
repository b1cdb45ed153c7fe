"""Making up batches for a diffusers model, by a search over the forms of its inputs.

It is a best-first search, which continues from the inputs that took the model through the most
layers. When a layer fails on an input of the wrong width, its weight shows the right width.
"""

import heapq
import inspect
import itertools
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FsdpFixError
from .diffusion_inputs import ADDED, USUAL, WIDTH, Form, forms_of
from .samples import Batches, off_target

_MOST_ATTEMPTS = 300
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_MATRICES = nn.Linear, *_CONVOLUTIONS


@dataclass(frozen=True)
class Sample:
    forms: dict[str, Any]  # "a.b" is the key b of the argument a; None leaves one out
    widths: dict[str, int]
    kind: str = "latent"

    def draw(self, seed: int, dtype: torch.dtype) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)
        batch: dict[str, Any] = {}
        for name, form in self.forms.items():
            if form is not None:
                outer, _, key = name.rpartition(".")
                into = batch.setdefault(outer, {}) if outer else batch
                is_drawn = isinstance(form, Form)
                into[key] = form.draw(self.widths[name], dtype, generator) if is_drawn else form
        return batch


@dataclass
class Attempt:
    """How far one forward pass got. `enter` and `leave` are the hooks that record it."""

    sample: Sample
    rows: dict[nn.Module, int] = field(default_factory=dict)  # how many vectors each layer output
    widths: tuple[int, int] | None = None  # (given, expected) input widths of the layer that failed
    error: str | None = None
    line: int = 0

    @property
    def progress(self) -> tuple[int, int]:
        """The layers that ran, and the line that the model's own `forward` reached."""
        return len(self.rows), self.line

    def enter(self, layer: Any, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim > 1:
            if isinstance(layer, _CONVOLUTIONS):
                self.widths = args[0].size(1), layer.in_channels
            elif not isinstance(layer, nn.Embedding):
                self.widths = args[0].size(-1), layer.weight.size(-1)

    def leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self.widths = None
        if isinstance(layer, _MATRICES) and isinstance(output, Tensor) and output.numel():
            width = output.size(1 if isinstance(layer, _CONVOLUTIONS) else -1)
            self.rows[layer] = self.rows.get(layer, 0) + output.numel() // width


def loss_of(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """A fixed function of every output, such as both the video and the sound."""

    def leaves(value: Any) -> Iterator[Tensor]:
        if isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from leaves(each)
        elif isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            yield value

    return torch.stack([off_target(each) for each in leaves(model(**batch))]).mean()


def make_batches(model: Any) -> Batches:
    found = first_that_runs(model)
    # An optional input, such as a first frame, may have layers of its own.
    for name, form in sorted(found.sample.forms.items(), key=lambda item: item[1] is not None):
        for other in forms_of(name)[: 1 if form is None else 2] if _idle(model, found) else ():
            changed = replace(found.sample, forms={**found.sample.forms, name: other})
            more = _search(model, changed, 12, name if form is None else "")
            if more.error is None and len(more.rows) > len(found.rows):
                found = more
    idle, dtype = _idle(model, found), model.dtype
    more_names = f" and {len(idle) - 3} more" * (len(idle) > 3)
    note = f"No made-up input reaches {', '.join(idle[:3])}{more_names}. To try those layers, "
    notes = [f"{note}use fsdpfix.verify."] if idle else []
    return Batches([found.sample], [], (dtype,), loss_of, notes)


def first_that_runs(model: Any) -> Attempt:
    """Search for inputs on which `model` runs. Raise if there are none."""
    forms, unknown = {}, []
    for name, parameter in inspect.signature(model.forward).parameters.items():
        is_needed = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        for key in [f"{name}.{key}" for key in ADDED] if name == "added_cond_kwargs" else [name]:
            if choices := forms_of(key):
                forms[key] = choices[0] if is_needed or USUAL.fullmatch(key) else None
            elif is_needed:
                unknown.append(key)
    why = f"it needs {', '.join(unknown)}" if unknown else "it takes no latents"
    if forms and not unknown:
        # Start each input at a different odd width, so a failure shows which one a layer was given.
        widths = dict(zip(forms, itertools.count(37, 2)))
        widths[next(iter(forms))] = model.config.get("in_channels") or 3
        found = _search(model, Sample(forms, widths), _MOST_ATTEMPTS)
        if found.error is None:
            return found
        why = found.error
    raise FsdpFixError(
        f"Cannot make up inputs for {type(model).__name__} ({why})."
        " Call fsdpfix.verify with batches of your own."
    )


def _idle(model: nn.Module, attempt: Attempt) -> list[str]:
    """The names of the linear and convolution layers that `attempt` did not reach."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, _MATRICES) and layer not in attempt.rows
    ]


def _search(model: Any, start: Sample, limit: int, only: str | None = None) -> Attempt:
    """An attempt that ran, or else the one that came furthest. `only` names the input to vary."""
    order, seen, errors = itertools.count(), set(), set()
    queue = [((0, 0), 0, next(order), start)]
    failed: list[Attempt] = []
    while queue and len(failed) < limit:
        _, changes, _, sample = heapq.heappop(queue)
        if (key := repr(sample)) in seen:
            continue
        seen.add(key)
        if (attempt := _attempt(model, sample)).error is None:
            return attempt
        failed.append(attempt)
        if (attempt.progress, attempt.error) in errors:
            continue  # the change made no difference
        errors.add((attempt.progress, attempt.error))
        behind = -attempt.progress[0], -attempt.progress[1]
        for each in _other_widths(attempt):
            heapq.heappush(queue, (behind, changes, next(order), each))
        for each in _other_forms(sample, only):
            heapq.heappush(queue, (behind, changes + 1, next(order), each))
    return max(failed, key=lambda attempt: attempt.progress)


def _attempt(model: Any, sample: Sample) -> Attempt:
    attempt = Attempt(sample)
    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(getattr(layer, "weight", None), Tensor):
                hooks.enter_context(layer.register_forward_pre_hook(attempt.enter))
                hooks.enter_context(layer.register_forward_hook(attempt.leave))
        try:
            if not loss_of(model, sample.draw(0, model.dtype)).isfinite():
                attempt.error = "the loss is not finite"
        except Exception as error:
            attempt.error = f"{type(error).__name__}: {error}"
            frames = traceback.walk_tb(error.__traceback__)
            attempt.line = next(
                (at for frame, at in frames if frame.f_code.co_name == "forward"), 0
            )
    return attempt


def _other_widths(attempt: Attempt) -> Iterator[Sample]:
    """Samples with one input's width changed to suit the layer that failed.

    An input reaches its first layer as it is or split into patches, in which case its width is
    scaled, or concatenated with others, in which case the difference is added.
    """
    sample, (given, wanted) = attempt.sample, attempt.widths or (0, 0)
    free = {
        name: sample.widths[name]
        for name, form in sample.forms.items()
        if isinstance(form, Form) and WIDTH in form.shape and given != wanted
    }
    scaled = [
        (name, width * wanted // given)
        for name, width in sorted(free.items(), key=lambda item: item[1] != given)
        if given and given % width == 0 and width * wanted % given == 0
    ]
    joined = [(name, width + wanted - given) for name, width in free.items() if width < given]
    for name, width in scaled or joined:
        if width > 0:
            yield replace(sample, widths={**sample.widths, name: width})


def _other_forms(sample: Sample, only: str | None) -> Iterator[Sample]:
    for name, now in sample.forms.items():
        if only in (None, name):
            for form in *forms_of(name), *[None] * (only is None):
                if form is not now:
                    yield replace(sample, forms={**sample.forms, name: form})

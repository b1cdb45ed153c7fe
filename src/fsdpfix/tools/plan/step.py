"""One training step of a model on fake tensors and fake ranks, with a record of its memory."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fake_tensors, tensors
from ...errors import FsdpFixError
from ..models.stand_ins import StandIn
from . import kernels

PARTS = ("shards", "gathered", "activations", "logits", "optimizer")
_GRANULE = 512  # CUDA's allocator rounds each request up to a multiple of this
_MOST_IN_A_BLOCK = 6_000  # tensors made in its forward pass; more would take minutes to simulate
_FSDP = ("fsdpfix.fsdp2.", "fsdpfix.distributed.", "torch.distributed.fsdp.")

# A stretch of the step: the pass, the number of the block that began it, and what was allocated.
Stretch = tuple[str, int, str]


@dataclass(frozen=True)
class Record:
    """The bytes of each of `PARTS` at the highest point of each stretch of a step."""

    peaks: dict[Stretch, Counter[str]]
    has_routed: bool  # whether the model chose experts, which the simulation does evenly


@dataclass
class _Storage:
    part: str | None  # None if it takes no memory on the device
    size: int = 0


class _Recorder:
    """Lists every change of a storage's size. The sums are made afterwards, since a storage may
    turn out to be a gradient only later."""

    def __init__(self, offload: bool) -> None:
        self._offload, self._is_following = offload, False
        self.mode = fake_tensors.FakeAllocations(self._changed)
        self._live: dict[int, _Storage] = {}
        self._changes: list[tuple[tuple[str, int], _Storage, int]] = []
        self._place, self._part = ("start", 0), "activations"
        self._made: Counter[tuple[str, int]] = Counter()

    def _changed(self, key: int, size: int | None) -> None:
        if size is None:
            storage = self._live.pop(key)
        elif key in self._live:
            storage = self._live[key]
        else:
            storage = self._live[key] = _Storage(self._made_by())
            in_forward = self._is_following and self._place[0] != "backward"
            self._made[self._place] += in_forward and storage.part in ("activations", "logits")
            if self._made[self._place] > _MOST_IN_A_BLOCK:
                raise FsdpFixError("a block runs too many operators, as in a loop over the tokens")
        rounded = -(-(size or 0) // _GRANULE) * _GRANULE
        self._changes.append((self._place, storage, rounded - storage.size))
        storage.size = rounded

    def _made_by(self) -> str | None:
        """The part for a new storage, by the innermost caller that tells."""
        frame: Any = sys._getframe(2)  # noqa: SLF001
        while frame:
            module = frame.f_globals.get("__name__", "")
            if module.endswith("._sharding_prop"):
                return None  # DTensor tries an operator on fake tensors to learn its shapes
            if module.startswith(_FSDP):
                return "gathered"
            if not module.startswith(("torch.", "fsdpfix.compat.", "fsdpfix.engine.")):
                break
            frame = frame.f_back
        return self._part

    def on_device(self, part: str) -> str | None:
        """`part`, for what CPU offload would keep off the device."""
        return None if self._offload else part

    def count_as(self, part: str | None, found: Iterable[Tensor]) -> None:
        for tensor in map(tensors.local, found):
            self.mode.add(tensor.untyped_storage())
            self._live[tensors.storage_key(tensor)].part = part

    def follow(self, blocks: Iterable[nn.Module], head: nn.Module | None) -> None:
        """Begin a new stretch at each block, and count as logits what is made from the head's
        forward to its backward."""
        for number, block in enumerate(blocks):
            self._is_following = True
            block.register_forward_hook(partial(self._after_block, number))
        if head is not None:
            head.register_forward_pre_hook(self._before_head)

    def _after_block(self, number: int, block: nn.Module, args: Any, output: Any) -> None:
        def begin_backward(grad: Tensor) -> None:
            self._place, self._part = ("backward", number), "activations"

        if self._place[0] != "backward":  # or this is a recomputation
            self._place = "forward", number
            hidden = output[0] if isinstance(output, tuple | list) else output
            if isinstance(hidden, Tensor) and hidden.requires_grad:
                hidden.register_hook(begin_backward)

    def _before_head(self, head: nn.Module, args: Any) -> None:
        self._part = "logits"
        if args and args[0].requires_grad:
            args[0].register_hook(lambda grad: setattr(self, "_part", "activations"))

    def record(self) -> Record:
        now, total, peaks, highest = Counter[str](), 0, {}, Counter[Stretch]()
        for place, storage, change in self._changes:
            if storage.part is not None:
                now[storage.part] += change
                total += change
                if change > 0 and total > highest[stretch := (*place, storage.part)]:
                    highest[stretch], peaks[stretch] = total, now.copy()
        return Record(peaks, self.mode.has_routed)


@contextmanager
def recording(model: nn.Module, offload: bool = False) -> Iterator[_Recorder]:
    """Make a sharded meta `model` fake, give it AdamW's state, and record memory in the block."""
    recorder = _Recorder(offload)
    with fake_tensors.faked(model), kernels.as_on_cuda(), recorder.mode:
        params = list(model.parameters())
        sizes = filter(None, (StandIn.of(param).scale_bytes for param in params))
        scales = [torch.empty(size, dtype=torch.uint8) for size in sizes]
        # Fused AdamW has two moments and a step count for each parameter, and needs nothing else.
        trained = [tensors.local(param).detach() for param in params if param.requires_grad]
        state = [*map(torch.empty_like, trained * 2), *(torch.empty(1) for _ in trained)]
        recorder.count_as("shards", [*scales, *model.buffers()])
        recorder.count_as(recorder.on_device("shards"), params)
        recorder.count_as(recorder.on_device("optimizer"), state)
        yield recorder


def train(model: Any, recorder: _Recorder, shape: tuple[int, int]) -> None:
    """Forward and backward on token ids of `shape`, without padding."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    takes = inspect.signature(type(base).forward).parameters
    if "input_ids" not in takes or base.main_input_name != "input_ids":
        raise FsdpFixError("its input is not text")
    ids = torch.ones(shape, dtype=torch.long)
    batch: dict[str, Any] = {"input_ids": ids}
    if "labels" in takes and base.get_output_embeddings() is not None:
        batch["labels"] = ids
    if "use_cache" in takes:
        batch["use_cache"] = False
    model(**batch)[0].float().mean().backward()  # the first output is the loss, if there is one
    grads = (param.grad for param in model.parameters() if param.grad is not None)
    recorder.count_as(recorder.on_device("optimizer"), grads)

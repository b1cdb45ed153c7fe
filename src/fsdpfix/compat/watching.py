"""Noticing writes to a tensor, and comparing tensors by checksum.

Note [How writes are noticed]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
fsdpfix keeps tensors that go stale if the user edits another, such as a resident weight and its
shard. It must notice every edit, and in an ordinary step it must neither read the values nor wait
for the device. No one signal covers every write, so there are three:

1. The version counter. It moves with an in-place operator, but misses a write through `.data`,
   which has a counter of its own, or through NumPy or a raw pointer.
2. The copy-on-write mark. `mark` makes a lazy clone of the storage and drops the clone. Whatever
   next asks for a writable pointer clears the mark, and copies nothing, since no clone is left. But
   CUDA's `foreach` kernels write without asking, which only the version counter shows. Some other
   kernels ask only to read, so a cleared mark means "may have been written to".
3. A checksum, for memory that cannot be marked: pinned, shared or mapped memory, memory that NumPy
   has a view of, that of some allocators, and any on older torch. It reads the full tensor. Its
   `Answer` stays on the device until `read` fetches many of them with one wait.

On CUDA, the kernels of `zero_grad(set_to_none=False)` and of `GradScaler.unscale_` leave neither of
the first two traces, so `engine/process_changes.py` wraps them to call `note_write`. Fused
optimizers leave the mark on too, so it is cleared before their step.

Two kinds of write are missed: one through a raw pointer that was taken before the mark, and one by
a CUDA `foreach` kernel on an alias that has its own version counter. `fsdp2/spot_check.py` finds
those afterwards, and raises.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from . import subclasses

_C: Any = torch._C

Answer = bool | Tensor  # a tensor is an answer that is still on its device: see `read`


def watch(tensor: Tensor) -> Callable[[], Answer]:
    """Return a function that tells whether `tensor` may have been written to since this call."""
    if subclasses.is_wrapper(tensor):
        watches = list(map(watch, subclasses.leaves(tensor)))
        return lambda: any(read([written() for written in watches]))
    if tensor.numel() == 0 or tensor.untyped_storage().device.type == "meta":
        return lambda: False
    if not mark(tensor):
        return compare(tensor)
    before = version(tensor)
    return lambda: not is_marked(tensor) or version(tensor) != before


def version(tensor: Tensor) -> int:
    """The version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def mark(tensor: Tensor) -> bool:
    """Make the storage copy-on-write, and return whether that could be done."""
    if subclasses.is_wrapper(tensor):
        return False
    try:
        if not tensor.untyped_storage().resizable():  # NumPy has a view, and writes past the mark
            return False
        torch._lazy_clone(tensor)
    except (AttributeError, RuntimeError):
        return False
    return is_marked(tensor)


def is_marked(tensor: Tensor) -> bool:
    return hasattr(_C, "_is_cow_tensor") and _C._is_cow_tensor(tensor)


def are_marked(batch: Sequence[Tensor]) -> bool:
    return not batch or (is_marked(batch[0]) and all(map(_C._is_cow_tensor, batch)))


def compare(tensor: Tensor) -> Callable[..., Tensor]:
    """Return a function that tells whether its argument, by default `tensor`, has other values than
    `tensor` has at this call. It uses a checksum, and leaves no mark."""
    before = _digest(tensor)
    return lambda now=tensor: (_digest(now) != before).any()


def unwatch(tensor: Tensor) -> None:
    """Take off the mark. torch cannot resize a storage that has it."""
    for leaf in subclasses.leaves(tensor):
        leaf.untyped_storage().data_ptr()  # asking for a writable pointer clears the mark


def note_write(tensor: Tensor) -> None:
    """Clear the mark and move the version counter, as an in-place operator would."""
    if is_marked(tensor):
        unwatch(tensor)
    if not tensor.is_inference():
        bump = getattr(torch.autograd.graph, "increment_version", None)  # from torch 2.1
        bump(tensor) if bump else tensor.detach().mul_(1)


def read(answers: Sequence[Answer]) -> list[bool]:
    """The value of each answer, with one wait for each device."""
    values: list[Any] = list(answers)
    if set(map(type, values)) <= {bool}:
        return values
    waiting: dict[torch.device, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            waiting[value.device].append(index)
    for indices in waiting.values():
        results = torch.stack([values[index] for index in indices]).tolist()
        for index, value in zip(indices, results, strict=True):
            values[index] = value
    return values


def fetch(value: Tensor) -> Callable[[], Tensor | None]:
    """Start to copy `value` to the CPU, without waiting for its device. Return a function that
    gives the copy, or None if it has not arrived."""
    copy = value.to("cpu", non_blocking=True)
    if value.is_cpu:
        return lambda: copy
    event = getattr(torch, value.device.type).current_stream().record_event()
    return lambda: copy if event.query() else None


def differ(one: Tensor, other: Tensor) -> Tensor:
    """Whether any byte differs. So NaN equals NaN, and -0.0 differs from 0.0."""
    return (_bytes(one) != _bytes(other)).any()


def checksum(tensor: Tensor) -> int:
    """A digest of the bytes, at the speed of one read."""
    return checksums([tensor])[0]


def checksums(batch: Sequence[Tensor]) -> list[int]:
    """The `checksum` of each tensor, with one wait for each device."""
    sums = {}
    for device in {tensor.device for tensor in batch}:
        digests = {at: _digest(t) for at, t in enumerate(batch) if t.device == device}
        numbers = iter(torch.cat(list(digests.values())).tolist())
        for at, digest in digests.items():
            sums[at] = zlib.crc32(repr(list(islice(numbers, len(digest)))).encode())
    return [sums[at] for at in range(len(batch))]


def is_readable(tensor: Tensor) -> bool:
    """Whether `tensor` is a plain, dense tensor with data, which `checksum` can read."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_conj())


def _bytes(tensor: Tensor) -> Tensor:
    if subclasses.is_wrapper(tensor):
        return torch.cat(list(map(_bytes, subclasses.leaves(tensor))))
    return subclasses.flat_bytes(tensor)


def _words(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes as 64-bit words, and those that are left over."""
    data = _bytes(tensor)
    if data.storage_offset() % 8:  # a digest must not depend on where the bytes lie
        data = data.clone()
    end = data.numel() // 8 * 8
    return data[:end].view(torch.int64) if end else data[:0], data[end:]


def _digest(tensor: Tensor) -> Tensor:
    if subclasses.is_wrapper(tensor):
        return torch.cat(list(map(_digest, subclasses.leaves(tensor))))
    words, rest = _words(tensor)
    # A plain sum would miss values that change places. So the words are cut into rows of a prime
    # width and summed by column, which puts a value that moves into another sum. A running sum of
    # the columns (Fletcher's checksum) depends on their order. A large tensor is read only once.
    if len(words) > 2**20:
        words = _folded(words, 65521)
    if len(words) > 512:
        words = torch.cat([_folded(words, 251), _folded(words, 257)])
    running = (words.view(torch.int32) if len(words) else words).cumsum(0, dtype=torch.int64)
    return torch.cat([running[-1:], running.sum().view(1), rest.long()])


def _folded(words: Tensor, width: int) -> Tensor:
    """The sum of each column, when `words` are cut into rows of `width`."""
    end = len(words) // width * width
    row = words[:end].view(-1, width).sum(0)
    row[: len(words) - end] += words[end:]
    return row

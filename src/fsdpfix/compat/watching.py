"""Telling whether a tensor was written to, or equals another rank's."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from . import subclasses

_C: Any = torch._C
# CUDA's other `foreach` kernels move the version counter. Fused optimizers have a step hook.
UNSEEN_KERNELS = "_foreach_zero_", "_amp_foreach_non_finite_check_and_unscale_"

Answer = bool | Tensor  # a tensor is still on its device: see `read`


def watch(tensor: Tensor) -> Callable[[], Answer]:
    """Return a function that tells whether `tensor` may have been written to since now.

    Version counters miss writes through `.data` and NumPy. Copy-on-write storage sees those, and
    costs nothing: with its only clone gone, the first write takes the buffer back uncopied. But
    CUDA's `foreach` kernels write without asking for the buffer, so both are used. Pinned, shared,
    mapped and NumPy's memory cannot be marked, and some allocators' is copied instead. Such a
    tensor is read at each call.
    """
    if subclasses.is_wrapper(tensor):
        watches = list(map(watch, subclasses.leaves(tensor)))
        return lambda: any(read([each() for each in watches]))
    if tensor.numel() == 0 or tensor.untyped_storage().device.type == "meta":
        return lambda: False
    if not mark(tensor):
        return compare(tensor)
    before = version(tensor)
    return lambda: not is_marked(tensor) or version(tensor) != before


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def mark(tensor: Tensor) -> bool:
    """Make the storage copy-on-write, and return whether that could be done."""
    if subclasses.is_wrapper(tensor):
        return False
    try:
        if not tensor.untyped_storage().resizable():  # NumPy has a view, which the mark would miss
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
    """Return a function that tells whether `tensor`, or another like it, has other values than
    `tensor` has now. It leaves no mark."""
    before = _digest(tensor)
    return lambda now=tensor: (_digest(now) != before).any()


def unwatch(tensor: Tensor) -> None:
    """Take off the mark. torch cannot resize a storage that has it."""
    for leaf in subclasses.leaves(tensor):
        leaf.untyped_storage().data_ptr()


def note_write(tensor: Tensor) -> None:
    """Leave the traces that an in-place operator would."""
    if is_marked(tensor):
        unwatch(tensor)
    if not tensor.is_inference():
        bump = getattr(torch.autograd.graph, "increment_version", None)  # from torch 2.1
        bump(tensor) if bump else tensor.detach().mul_(1)


def read(answers: Sequence[Answer]) -> list[bool]:
    """The value of each, at one wait for the device in all."""
    values: list[Any] = list(answers)
    if set(map(type, values)) <= {bool}:
        return values
    waiting: dict[torch.device, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            waiting[value.device].append(index)
    for indices in waiting.values():
        found = torch.stack([values[index] for index in indices]).tolist()
        for index, value in zip(indices, found, strict=True):
            values[index] = value
    return values


def differ(one: Tensor, other: Tensor) -> Tensor:
    """Whether any byte does. So NaN equals itself."""
    return (_bytes(one) != _bytes(other)).any()


def checksum(tensor: Tensor) -> int:
    """A digest of the bytes, at the speed of one read."""
    return checksums([tensor])[0]


def checksums(batch: Sequence[Tensor]) -> list[int]:
    """That of each, at one wait for each device."""
    found = {}
    for device in {each.device for each in batch}:
        digests = {at: _digest(each) for at, each in enumerate(batch) if each.device == device}
        numbers = iter(torch.cat(list(digests.values())).tolist())
        for at, digest in digests.items():
            found[at] = zlib.crc32(repr(list(islice(numbers, len(digest)))).encode())
    return [found[at] for at in range(len(batch))]


def is_readable(tensor: Tensor) -> bool:
    """Whether it has bytes of its own for `checksum`."""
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
    # A sum does not see order. Folded into rows of prime widths, a value that moves changes its
    # column, and Fletcher's checksum of the columns sees that. A large tensor is read only once.
    if len(words) > 2**20:
        words = _folded(words, 65521)
    if len(words) > 512:
        words = torch.cat([_folded(words, 251), _folded(words, 257)])
    running = (words.view(torch.int32) if len(words) else words).cumsum(0, dtype=torch.int64)
    return torch.cat([running[-1:], running.sum().view(1), rest.long()])


def _folded(words: Tensor, width: int) -> Tensor:
    end = len(words) // width * width
    row = words[:end].view(-1, width).sum(0)
    row[: len(words) - end] += words[end:]
    return row

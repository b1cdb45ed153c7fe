"""Making sure that all ranks have the same model, and were asked for the same thing."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..compat import subclasses, tensors, watching
from ..errors import FsdpFixError
from ..planning import tree
from ..quantization import bnb
from .ranks import Ranks

_T = TypeVar("_T")
ALONE = Ranks((), None, torch.device("cpu"))  # this process by itself, with no process group


def require_same(lines: Sequence[str], ranks: Ranks) -> None:
    """Refuse, on every rank, unless all describe their model with the same `lines`."""
    if not same_everywhere(lines, ranks):
        raise FsdpFixError(
            f"The ranks' models differ: rank 0 has {first_difference(lines, ranks)}. "
            "Build the same model, with the same adapters, dtypes and config, on every rank."
        )


def same_everywhere(lines: Sequence[str], ranks: Ranks) -> bool:
    """Whether all ranks gave the same `lines`. Only a checksum is sent."""
    digest = zlib.crc32("\n".join(lines).encode())
    return ranks.maximum([digest, -digest]) == [digest, -digest]


def first_difference(lines: Sequence[str], ranks: Ranks) -> str:
    """The first line on which the ranks differ, worded to follow "rank 0 has" in a message."""
    first, *others = ranks.gather(list(lines))
    rank, other = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
    ours, theirs = next((a, b) for a, b in zip_longest(first, other, fillvalue="nothing") if a != b)
    return f"{ours} where rank {rank} has {theirs}"


def describe(params: Iterable[tuple[str, Tensor]]) -> list[str]:
    return [
        f"{name} {tuple(tensor.shape)} {tensor.dtype}{' trainable' * tensor.requires_grad}"
        for name, tensor in params
    ]


def model_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Named parameters and buffers, and the tensors that PEFT's layers keep in plain dicts."""
    beside = [
        (f"{path}.{name}.{key}", value)
        for path, module in model.named_modules()
        for name, table in tree.tensor_tables(module).items()
        for key, value in table.items()
        if isinstance(value, Tensor)
    ]
    return [*model.named_parameters(), *model.named_buffers(), *beside]


def start_from_first_rank(values: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Give `values` the first rank's contents, and return those that differed on some rank.

    What is on meta on any rank is left alone, and so is a DTensor.
    A tensor that already agrees is not written to: it may be memory-mapped, and a write copies it.
    """
    if ranks.size == 1 or ranks.simulated:
        return []
    on_meta = ranks.maximum([value.is_meta for value in values])
    real = [value for value, meta in zip(values, on_meta, strict=True) if not meta]
    # A quantised value consists of several plain tensors, which are compared one by one.
    pairs = [(v, plain) for v in real for plain in (*subclasses.leaves(v), *bnb.scales(v))]
    pairs = [(value, plain) for value, plain in pairs if not tensors.is_dtensor(plain)]
    sums, differed = [watching.checksum(plain) for _, plain in pairs], {}
    # The long timeout: for a memory-mapped model, the checksums were the first read from disk.
    bounds = ranks.maximum([*sums, *(-checksum for checksum in sums)], long_timeout=True)
    for index, (value, plain) in enumerate(pairs):
        if bounds[index] != -bounds[len(pairs) + index]:
            differed[id(value)] = value
            first = ranks.broadcast(plain.data)
            if watching.checksum(first) != sums[index]:
                with torch.no_grad():
                    plain.data.copy_(first)
            del first  # free it before the next broadcast allocates
    return list(differed.values())


def agreed(
    ranks: Ranks, action: str, compute: Callable[[], _T], describe: Callable[[_T], list[str]]
) -> _T:
    """Return `compute()`, if it succeeds on every rank and `describe` says the same of it.

    This keeps ranks that were asked for different things from hanging. `compute` may be slow.
    """
    ranks.cpu_barrier()
    try:
        try:
            result = compute()
            lines = describe(result)
        finally:
            ranks.cpu_barrier(long_timeout=True)
    except Exception:
        # The other ranks are in `same_everywhere`. No CRC is this large, so it fails for them.
        ranks.maximum([2**32, 2**32])
        with ranks.raise_on_all_ranks(action):
            raise
    if same_everywhere(lines, ranks):
        return result
    with ranks.raise_on_all_ranks(action):
        pass  # raises if another rank failed
    raise FsdpFixError(
        f"Cannot {action}. Rank 0 has {first_difference(lines, ranks)}. Make the same call, "
        "with the same model and files, on every rank."
    )

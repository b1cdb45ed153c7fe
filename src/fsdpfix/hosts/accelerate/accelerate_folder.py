"""accelerate's FSDP checkpoints: a state dict in one `torch.save` file, or in a DCP folder.

Reading one gives its tree, with a meta tensor for each tensor that has dimensions. A rank then
fetches its own part of those that it wants.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...compat import dcp, tensors
from ...distributed import barriers, consistency
from ...distributed.ranks import Ranks
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError
from ...weights.checkpoint import dcp_shards
from ...weights.formats import commit, folders
from ...weights.shards import pickling, transfer

Wanted = Sequence[tuple[Tensor, LocalShard]]  # a meta tensor of the tree, and how to cut it


@dataclass(frozen=True)
class Place:
    """Where a model's or an optimizer's state goes."""

    path: Path
    root: str | None  # the one key at the top of a DCP folder; None for a file


@dataclass(frozen=True)
class Stored:
    tree: dict[str, Any]
    fetch: Callable[[Wanted], list[LocalShard]]  # on CPU; every rank must ask for the same

    def whole(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Tensors of the tree, with their values."""
        large = [(each, LocalShard.whole(each.shape)) for each in values if each.is_meta]
        found = iter(self.fetch(large))
        return [next(found).local if each.is_meta else each for each in values]


def write(
    place: Place, tree: dict[str, Any], shards: Mapping[Any, LocalShard], ranks: Ranks
) -> None:
    """Write the first rank's `tree`, with each of `shards` at its path in it."""
    tree, found = tree if ranks.is_first else {}, dict[tuple[str, ...], Tensor]()
    if place.root:
        found = dcp_shards.to_write(shards, ranks)
    for batch in () if place.root else transfer.in_batches(shards, transfer.BATCH):
        full = transfer.all_gather(batch.values(), ranks, transfer.CPU)
        found |= {path: full[shard] for path, shard in batch.items() if ranks.is_first}
    for path, value in found.items():
        dcp.put(tree, path, value)
    with _saving(place, ranks, on_all=bool(place.root)) as folder:
        if place.root:
            dcp_shards.save({place.root: tree}, folder / place.path.name, ranks)
        elif ranks.is_first:
            torch.save(tree, folder / place.path.name)


def write_by_rank(place: Place, own: Any, ranks: Ranks) -> None:
    """Write a file for each rank, which a reader is to take instead of `place`."""
    with _saving(place, ranks, on_all=True) as folder:
        file = folder / own_file(place, ranks).relative_to(place.path.parent)
        folders.make(file.parent)
        torch.save(own, file)


def own_file(place: Place, ranks: Ranks) -> Path:
    return (
        place.path.with_name(f"{place.path.stem}_by_rank") / f"{ranks.position}-of-{ranks.size}.pt"
    )


@contextmanager
def _saving(place: Place, ranks: Ranks, on_all: bool) -> Iterator[Path]:
    action, folder = f"save to {place.path}", place.path.parent
    with commit.saving(folder, "state", ranks, action, writes=on_all or None) as staging:
        if staging.is_mine:
            staging.stale += own_file(place, ranks).parent.glob("*.pt")
        with ranks.raise_on_all_ranks(action):
            yield staging.path


@contextmanager
def replacing_state(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Where to write a whole training state, whose files then replace the earlier ones together."""
    action = f"save to {folder}"
    with (
        commit.saving(folder, "state", ranks, action, writes=True) as staging,
        barriers.finishing_together(ranks, action),
    ):
        staging.stale += folder.glob("*_by_rank/*.pt")
        yield staging.path


def read(place: Place, ranks: Ranks) -> Stored:
    """Every rank must call this."""
    return _read_folder(place, ranks) if place.root else _read_file(place.path, ranks)


def _read_file(file: Path, ranks: Ranks) -> Stored:
    """Only the first rank reads, since only its disk may have the file."""
    outline, inside = None, list[Tensor]()
    with ranks.raise_on_all_ranks(f"resume from {file}"):
        if ranks.is_first:
            tensors.dtensor_api()  # which allows a DTensor to be unpickled
            with folders.reading(file):
                rest, inside = pickling.split(torch.load(file, "cpu", weights_only=True))
            if any(map(tensors.is_dtensor, inside)):
                raise FsdpFixError(
                    "The checkpoint holds only rank 0's shards of the adapter, as unpatched "
                    "accelerate wrote it. Start from its adapter_model.safetensors instead."
                )
            outline = rest, [each.to("meta") if each.ndim else each for each in inside]
    rest, metas = ranks.gather(outline)[0]
    values = dict(zip(map(id, metas), inside or metas, strict=True))

    def fetch(wanted: Wanted) -> list[LocalShard]:
        cut = (shard.cut(ranks.broadcast(values[id(meta)])) for meta, shard in wanted)
        return [
            dataclasses.replace(shard, local=local.to("cpu", copy=True).contiguous())
            for (_, shard), local in zip(wanted, cut, strict=True)
        ]

    return Stored(pickling.join(rest, metas), fetch)


def _read_folder(place: Place, ranks: Ranks) -> Stored:
    action, folder = f"resume from {place.path}", place.path

    def outline() -> tuple[dcp_shards.Contents, dict[str, Any], dict[str, Any]]:
        contents, paths = dcp_shards.contents(folder), dcp.paths(folder)
        flat = {
            key: torch.empty(size, dtype=d, device="meta") for key, (size, d) in contents.items()
        }
        small: dict[str, Any] = {key: None for key in paths if key not in flat}
        small |= {k: torch.empty_like(v, device="cpu") for k, v in flat.items() if not v.ndim}
        if small:
            dcp.load(small, folder)
        tree: dict[str, Any] = {}
        for key, value in (flat | small).items():
            dcp.put(tree, paths[key], value)
        return contents, flat, tree.get(str(place.root), {})

    def describe(found: Any) -> list[str]:
        return [f"a save with the checksum {dcp_shards.checksum(folder / '.metadata')}"]

    contents, flat, tree = consistency.agreed(ranks, action, outline, describe)
    keys = {id(meta): key for key, meta in flat.items()}

    def fetch(wanted: Wanted) -> list[LocalShard]:
        with ranks.raise_on_all_ranks(action):
            found = dcp_shards.read(folder, contents, {keys[id(m)]: shard for m, shard in wanted})
        return [found[keys[id(meta)]] for meta, _ in wanted]

    return Stored(tree, fetch)

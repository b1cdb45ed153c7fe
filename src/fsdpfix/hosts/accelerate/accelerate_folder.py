"""The files of accelerate's FSDP checkpoints: a state dict in one `torch.save` file or a DCP
folder.

Reading takes two stages. `read` returns the nested state dict (the "tree") with a meta tensor in
the place of every tensor but scalars. Each rank then fetches its slice of the tensors it needs.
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

# Pairs of a meta tensor of the tree, and the shard that says which slice of it this rank wants.
Wanted = Sequence[tuple[Tensor, LocalShard]]


@dataclass(frozen=True)
class Place:
    """Where a model's or an optimizer's state goes."""

    path: Path
    root: str | None  # the one key at the top of a DCP folder; None for a file


@dataclass(frozen=True)
class Stored:
    """A state dict that is opened for reading."""

    tree: dict[str, Any]
    fetch: Callable[[Wanted], list[LocalShard]]  # returns CPU slices; a collective

    def full(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The full values, on CPU, of some of the tree's tensors. Every rank must call this."""
        large = [(each, LocalShard.unsharded(each.shape)) for each in values if each.is_meta]
        fetched = iter(self.fetch(large))
        return [next(fetched).local if each.is_meta else each for each in values]


def write(
    place: Place, tree: dict[str, Any], shards: Mapping[Any, LocalShard], ranks: Ranks
) -> None:
    """Write the first rank's `tree`, and each of `shards` as a full tensor at its path in the tree.

    Every rank must call this. A single file is gathered on the first rank, and a DCP folder is not.
    """
    tree, values = tree if ranks.is_first else {}, dict[tuple[str, ...], Tensor]()
    if place.root:
        values = dcp_shards.to_write(shards, ranks)
    for batch in () if place.root else transfer.in_batches(shards, transfer.BATCH):
        full = transfer.all_gather(batch.values(), ranks, transfer.CPU)
        values |= {path: full[shard] for path, shard in batch.items() if ranks.is_first}
    for path, value in values.items():
        dcp.put(tree, path, value)
    with _saving(place, ranks, on_all=bool(place.root)) as folder:
        if place.root:
            dcp_shards.save({place.root: tree}, folder / place.path.name, ranks)
        elif ranks.is_first:
            torch.save(tree, folder / place.path.name)


def write_by_rank(place: Place, state: Any, ranks: Ranks) -> None:
    """Write each rank's `state` to a file of its own. A reader prefers these files to `place`."""
    with _saving(place, ranks, on_all=True) as folder:
        file = folder / rank_file(place, ranks).relative_to(place.path.parent)
        folders.make(file.parent)
        torch.save(state, file)


def rank_file(place: Place, ranks: Ranks) -> Path:
    return (
        place.path.with_name(f"{place.path.stem}_by_rank") / f"{ranks.position}-of-{ranks.size}.pt"
    )


@contextmanager
def _saving(place: Place, ranks: Ranks, on_all: bool) -> Iterator[Path]:
    """Yield a staging folder, which is committed when the block ends. Per-rank files from an
    earlier save are removed then, since a reader would prefer them."""
    action, folder = f"save to {place.path}", place.path.parent
    with commit.saving(folder, "state", ranks, action, writes=on_all or None) as staging:
        if staging.is_mine:
            staging.stale += rank_file(place, ranks).parent.glob("*.pt")
        with ranks.raise_on_all_ranks(action):
            yield staging.path


@contextmanager
def replacing_state(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield a staging folder for all the files of `save_state`. When the block ends, they replace
    those in `folder` together."""
    action = f"save to {folder}"
    with (
        commit.saving(folder, "state", ranks, action, writes=True) as staging,
        barriers.finishing_together(ranks, action),
    ):
        staging.stale += folder.glob("*_by_rank/*.pt")
        yield staging.path


def read(place: Place, ranks: Ranks) -> Stored:
    """Open the state dict at `place`. Every rank must call this."""
    return _read_folder(place, ranks) if place.root else _read_file(place.path, ranks)


def _read_file(file: Path, ranks: Ranks) -> Stored:
    """Only the first rank reads, since only its disk may have the file."""
    outline, stored = None, list[Tensor]()
    with ranks.raise_on_all_ranks(f"resume from {file}"):
        if ranks.is_first:
            tensors.dtensor_api()  # importing it lets `weights_only` unpickle a DTensor
            with folders.reading(file):
                rest, stored = pickling.split(torch.load(file, "cpu", weights_only=True))
            if any(map(tensors.is_dtensor, stored)):
                raise FsdpFixError(
                    "The checkpoint holds only rank 0's shards of the adapter, as unpatched "
                    "accelerate wrote it. Start from its adapter_model.safetensors instead."
                )
            outline = rest, [each.to("meta") if each.ndim else each for each in stored]
    rest, metas = ranks.gather(outline)[0]
    values = dict(zip(map(id, metas), stored or metas, strict=True))

    def fetch(wanted: Wanted) -> list[LocalShard]:
        slices = (shard.local_slice(ranks.broadcast(values[id(meta)])) for meta, shard in wanted)
        return [
            dataclasses.replace(shard, local=local.to("cpu", copy=True).contiguous())
            for (_, shard), local in zip(wanted, slices, strict=True)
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

    def describe(unused: Any) -> list[str]:
        return [f"a save with the checksum {dcp_shards.checksum(folder / '.metadata')}"]

    contents, flat, tree = consistency.agreed(ranks, action, outline, describe)
    keys = {id(meta): key for key, meta in flat.items()}

    def fetch(wanted: Wanted) -> list[LocalShard]:
        with ranks.raise_on_all_ranks(action):
            slices = dcp_shards.read(folder, contents, {keys[id(m)]: shard for m, shard in wanted})
        return [slices[keys[id(meta)]] for meta, _ in wanted]

    return Stored(tree, fetch)

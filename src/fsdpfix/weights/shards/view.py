"""A model's modules and local shards, under the names they had before sharding and wrapping."""

import functools
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...compat import meshes, modules, purge_fsdp, tensors, wrappers
from ...distributed.consistency import ALONE
from ...distributed.ranks import Ranks
from ...engine import materializing, rank_local
from ...engine.local_shards import LocalShard, Reader
from ...errors import FsdpFixError, listed
from ...fsdp2.runtime import ATTRIBUTE, runtimes_in
from ...planning import tree
from ...quantization import fp8
from ...unwrap import unwrap


class View:
    """A snapshot of a model's modules and of this rank's shard of each parameter.

    It is valid until the model next runs or changes. Making one runs no collective.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise FsdpFixError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
        rank_local.refresh()
        self.model = model
        self.shards: dict[str, LocalShard] = {}  # a shared parameter comes under each of its names
        self.modules: dict[str, nn.Module] = {}  # by prefix: "" or "a.b."
        self.own_shards: dict[nn.Module, dict[str, LocalShard]] = {}  # without its children's
        # Older saves name a parameter after the child that apply_fsdp1 moved it to. This maps each
        # such name to the one in `shards`.
        self.renamed: dict[str, str] = {}
        self._runtimes = runtimes_in(model)
        self._in_gathered = any(runtime.in_gathered for runtime in self._runtimes)
        self._reader = Reader(self._in_gathered)
        self._replicas: Any = None  # DDP's process group
        self._read(model, "")
        self.root = self.modules[""]
        self.is_fsdp1 = bool(self._reader.flat_groups)
        self.sharded = self.is_fsdp1 or any(
            tensors.is_dtensor(s.owner) for s in self.shards.values()
        )

    def _read(self, outer: nn.Module, prefix: str) -> None:
        for module in wrappers.layers(outer):
            self._reader.note_units(module)
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._replicas = module.process_group
        self.modules[prefix] = module
        self.own_shards[module] = own = self._reader.table(module, prefix)
        self.shards |= {prefix + key: shard for key, shard in own.items()}
        for key, child in modules.children(module):
            if not key.startswith(modules.HOLDER):
                self._read(child, f"{prefix}{key}.")
                continue
            held = vars(unwrap(child))["old_keys"].items()
            self.renamed |= {
                f"{prefix}{key}.{new}": prefix + modules.plain_name(old) for old, new in held
            }

    def ranks(self) -> Ranks:
        """The ranks that train this model; for an unwrapped one, all that there are."""
        if self._runtimes:
            return self._runtimes[0].ranks
        if groups := self._reader.flat_groups:
            return Ranks(tuple(groups), groups[-1], Ranks.of_group(groups[-1]).device)
        if self.meshes:  # the largest, since only tensor-parallel layers may span all ranks
            return Ranks.of_mesh(max(self.meshes, key=lambda mesh: mesh.mesh.numel()))
        grouped = dist.is_available() and dist.is_initialized()
        return Ranks.of_group(self._replicas) if grouped else ALONE

    @functools.cached_property
    def meshes(self) -> list[Any]:
        """The device meshes of the model's DTensors."""
        owners = filter(tensors.is_dtensor, (shard.owner for shard in self.shards.values()))
        return list({id(each.device_mesh): each.device_mesh for each in owners}.values())

    def batch_peers(self) -> tuple[int, ...]:
        """The other ranks that take this rank's batch, under tensor parallelism."""
        if self._runtimes:
            groups = getattr(self._runtimes[0].mesh_info.same_batch, "groups", ())
        else:
            groups = [mesh.get_group("tp") for mesh in self.meshes if "tp" in meshes.names(mesh)]
        peers = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
        return tuple(rank for rank in sorted(peers) if rank != dist.get_rank())

    def holders(self) -> Ranks:
        """The ranks that are needed to read the weights: this one alone if they are not sharded."""
        return self.ranks() if self.sharded else ALONE

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the first weight that is not quantised or a scale: usually the embedding."""
        for module, own in self.own_shards.items():
            for key, shard in own.items():
                if tensors.holds_values(shard.owner) and key not in fp8.parameter_names(module):
                    return shard.local.dtype
        return torch.get_default_dtype()

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that a state dict would have, by name."""
        return {
            prefix + key: buffer
            for prefix, module in self.modules.items()
            for key, buffer in modules.stored_buffers(module)
        }

    def names(self) -> dict[LocalShard, str]:
        """The first name of each parameter."""
        first: dict[LocalShard, str] = {}
        for name, shard in self.shards.items():
            first.setdefault(shard, name)
        return first

    def layout(self, skip: Container[LocalShard] = ()) -> int:
        """A checksum of which slice of each parameter, other than `skip`, this rank holds."""
        slices = [
            (
                *(name, shard.bounds, shard.dim, shard.span),
                *((group.size(), group.rank(), *rest) for group, *rest in shard.divisions),
            )
            for shard, name in self.names().items()
            if shard.group and shard not in skip
        ]
        return zlib.crc32(repr(slices).encode())

    def has_layout(self, saved: int | None) -> bool:
        """Whether a `saved` result of `layout` describes the present sharding.

        Older saves did not count 8-bit weights and FP8 scales, or integer weights at all, as
        sharded. Their checksums match too.
        """
        scaled = {
            shard
            for module, own in self.own_shards.items()
            for key, shard in own.items()
            if hasattr(shard.owner, "SCB") or ("scale" in key and fp8.scales_of_weights(module))
        }
        integers = {shard for shard in self.names() if not shard.local.is_floating_point()}
        return saved in (self.layout(), self.layout(scaled), self.layout(scaled | integers))

    @property
    def is_gathered(self) -> bool:
        """Inside `gathered` or `summon_full_params`."""
        return self._in_gathered or self._reader.summoned

    def peft_models(self) -> dict[str, Any]:
        """By prefix, the outermost modules that have a `peft_config`."""
        models: dict[str, nn.Module] = {}
        last = None
        for prefix, module in self.modules.items():
            if last is not None and prefix.startswith(last):
                continue
            if "peft_config" in vars(module) or hasattr(type(module), "peft_config"):
                last = prefix
                if module not in models.values():
                    models[prefix] = module
        return models

    def peft_model(self) -> Any:
        """The model's PEFT model. Refuse if it has none, or several."""
        models = self.peft_models()
        if not models:
            raise FsdpFixError(
                f"The {type(self.root).__name__} has no PEFT adapter. Add one before sharding, or "
                "use save_checkpoint and load_checkpoint, which take whatever is trainable."
            )
        if len(models) > 1:
            raise FsdpFixError(
                f"The model holds several PEFT models ({listed(key[:-1] for key in models)}). "
                "Pass the one that you mean."
            )
        return next(iter(models.values()))

    def peft_configs(self) -> dict[str, Any]:
        """Every adapter's config, under its PEFT model's prefix and its own name."""
        models = self.peft_models().items()
        return {at + name: config for at, m in models for name, config in m.peft_config.items()}

    def require_values(self, shards: Iterable[LocalShard]) -> None:
        if empty := [shard for shard in shards if shard.local.is_meta]:
            raise FsdpFixError(
                f"{self.names()[empty[0]]} is on the meta device, so it has no values. "
                "Load the model's weights first."
            )

    @functools.cached_property
    def unset(self) -> set[LocalShard]:
        """The adapters that nothing has filled since `to_empty`. An empty slice is never one."""
        tables = self.own_shards.items()
        return {own[k] for module, own in tables for k in materializing.unset(module) if k in own}

    def require_loaded(self, shards: Iterable[LocalShard]) -> None:
        """`require_values`, and also refuse those that are `unset`."""
        self.require_values(shards := list(shards))
        names = self.names() if self.unset else {}
        materializing.refuse([names[shard] for shard in shards if shard in self.unset])

    def require_writable(self) -> None:
        """Refuse if the model would not compute with what is written to the shards."""
        if self.is_gathered:
            raise FsdpFixError(
                "The model's weights are gathered, and what is loaded now could be lost. "
                "Load outside gathered() and summon_full_params()."
            )
        for prefix, module in self.modules.items():
            if tree.holds_adapters(module) and getattr(module, "merged", False):
                raise FsdpFixError(
                    f"{prefix[:-1]} has an adapter merged into its weight, which would stay there. "
                    "Call unmerge_adapter() first."
                )

    def write(self, values: list[tuple[Tensor, Tensor]]) -> None:
        """Copy each (target, value), where a target is a shard's `local` or a buffer."""
        # Unsharded copies would go stale, so free them. A model from apply_fsdp2 notices a write by
        # itself, and keeps the resident weights that were not written to.
        if ATTRIBUTE not in vars(self.root):
            purge_fsdp(self.model)
        with torch.no_grad():
            for target, value in values:
                target.copy_(value)


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A module's children without their wrappers, and without those that apply_fsdp1 added."""
    named = modules.children(module)
    return ((key, unwrap(child)) for key, child in named if not key.startswith(modules.HOLDER))

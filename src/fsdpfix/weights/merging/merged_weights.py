"""`iter_merged_weights` and `save_merged`: the base model with the active adapters merged in."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...compat import modules
from ...distributed import barriers
from ...distributed.consistency import agreed
from ...engine.local_shards import LocalShard
from ...errors import FsdpFixError, require_adapter, warn
from ...quantization import foreign, fp8, schemes
from .. import fingerprint, malloc
from ..checkpoint import rank_local_state
from ..formats import commit, folders, model_folder, tensor_files
from ..shards import base, transfer
from ..shards.clone import UnshardedClone
from ..shards.view import View, children
from .writer import Writer

_ACTION = "merge the adapters"
_BATCH = 2**22  # bytes per all-gather: small, since its buffers take several times as much
Block = dict[base.Layer, list[LocalShard]]  # layers that are unsharded together


@dataclass(frozen=True)
class Manifest:
    """What a merge will give, worked out without moving any weight."""

    adapter: str | None  # the one to merge, or None for the active ones
    blocks: list[Block]
    shapes: dict[str, Tensor]  # on meta; names that stay tied hold the same object
    untied: list[str]  # names that shared a weight, and no longer do
    buffers: set[str]  # the names in `shapes` that are not parameters
    names: dict[base.Layer, list[str]]  # of each layer's tensors

    def names_in(self, block: Block) -> list[str]:
        return [name for layer in block for name in self.names[layer]]

    def shards(self) -> list[LocalShard]:
        return [shard for block in self.blocks for shards in block.values() for shard in shards]


def iter_merged_weights(
    model: nn.Module, adapter_name: str | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield each (name, full tensor) of the base model, with the active adapters merged in.

    With `adapter_name`, that adapter alone is merged. Every rank must take the same number of
    items. One block is gathered at a time, onto the device that the ranks compute on. The tensors
    are copies: `model` is never written to.
    """
    view = View(model)
    yield from _merged(view, _agreed_manifest(view, adapter_name))


def merged_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of `iter_merged_weights` that the merged model's `named_parameters` would give."""
    view, seen = View(model), set()
    manifest = _agreed_manifest(view, None)
    for name, tensor in _merged(view, manifest):
        if name not in manifest.buffers and manifest.shapes[name] not in seen:
            seen.add(manifest.shapes[name])
            yield name, tensor


def _merged(view: View, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    configs = view.peft_configs().values()
    if manifest.untied and not any(getattr(c, "ensure_weight_tying", False) for c in configs):
        warn(
            f"{' and '.join(manifest.untied[:3])} are tied in the base model, but the adapter "
            "changes them differently. Load them into a model with tie_word_embeddings=False."
        )
    on_cpu = view.holders().device.type == "cpu"
    for block in manifest.blocks:
        merged = _merge_block(view, block, manifest.adapter)
        for name in list(merged):
            yield name, merged.pop(name)
        if on_cpu:
            malloc.trim()


def save_merged(
    model: nn.Module,
    path: folders.StrPath,
    adapter_name: str | None = None,
    *,
    max_shard_size: int | str | None = None,
) -> None:
    """Write the base model with the active adapters merged in. Every rank must call this.

    Rank 0 writes, one block at a time. `model` is not changed.

    Args:
        model: any module, sharded or wrapped in any way. A transformers or diffusers model gets
            its config too.
        path: a folder. A previous save there is replaced, and other files are left alone.
        adapter_name: merge this adapter alone, whichever are active.
        max_shard_size: bytes per file, or a size such as "5GB". By default, as in transformers.
    """
    view, action = View(model), f"save the merged model to {path}"
    ranks = view.ranks()
    barriers.wait_for_all(ranks, "save_merged()")
    with ranks.raise_on_all_ranks(action):
        folder = folders.as_path(path)
        # For a sharded model this runs collectives, which must stay outside this block.
        manifest = None if view.sharded else _agreed_manifest(view, adapter_name)
    manifest = manifest or _agreed_manifest(view, adapter_name)
    with ranks.raise_on_all_ranks(action):
        adapted = fingerprint.sums_of_adapted(view)
        if ranks.is_first:
            model_folder.require_fit_for_merged(folder, view, adapted)
    with commit.saving(folder, "model", ranks, action) as staging, ExitStack() as stack:
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                untied, names = bool(manifest.untied), map(manifest.names_in, manifest.blocks)
                writer = Writer(view, manifest.shapes, names, untied, staging.path, max_shard_size)
                stack.callback(writer.files.close)
                staging.stale += tensor_files.of_model(folder, writer.stem)
        for block in manifest.blocks:
            with ranks.raise_on_all_ranks(action):
                if ranks.is_first:
                    writer.put(_merge_block(view, block, adapter_name))
                elif view.sharded:
                    _merge_block(view, block, adapter_name)  # for its collectives
                malloc.trim()
        with ranks.raise_on_all_ranks(action):
            if ranks.is_first:
                writer.files.finish()


def _agreed_manifest(view: View, adapter: str | None) -> Manifest:
    """The manifest, once the ranks that hold the shards have checked that theirs are the same."""

    def describe(manifest: Manifest) -> list[str]:
        names = view.names()
        return [f"adapter_name={adapter!r}", *(names[shard] for shard in manifest.shards())]

    manifest = agreed(view.holders(), _ACTION, lambda: _manifest(view, adapter), describe)
    rank_local_state.require_alike(view, manifest.shards(), _ACTION)
    return manifest


def _manifest(view: View, adapter: str | None) -> Manifest:
    _require_mergeable(view, adapter)
    view.require_loaded(view.shards.values())
    layers: Block = {}
    shapes: dict[str, Tensor] = {}
    names_by_layer: dict[base.Layer, list[str]] = defaultdict(list)
    # For each shard or buffer, its names, each with the PEFT layer that will change it.
    users: dict[Any, dict[str, nn.Module | None]] = defaultdict(dict)
    for layer in base.layers(view.root, adapter=adapter) if adapter else base.layers_of(view):
        clone = UnshardedClone(view, layer.module, deep=layer.adapted)
        _activate(clone.module, adapter)
        sources: dict[Tensor, LocalShard] = {param: s for s, param in clone.params.items()}
        for name, tensor in base.named_tensors(clone.module, layer.prefix):
            layers[layer], shapes[name] = list(clone.params), tensor
            names_by_layer[layer].append(name)
            users[sources.get(tensor, tensor)][name] = layer.module if layer.adapted else None
    buffers = {name for name, tensor in shapes.items() if not isinstance(tensor, nn.Parameter)}
    untied: list[str] = []
    # A tied weight stays tied, unless different PEFT layers change it, or only some of its uses.
    for names in users.values():
        empty = torch.empty_like(shapes[next(iter(names))], device="meta")
        apart = len(set(names.values())) > 1
        shapes |= {name: empty.clone() if apart else empty for name in names}
        untied += names if apart else ()
    # `modules_to_save` also unties a weight, by training a copy of it.
    originals: dict[Any, list[str]] = defaultdict(list)
    for layer in layers:
        weight = view.own_shards[base.original(layer.module)].get("weight")
        originals[weight or layer].append(f"{layer.prefix}weight")
    for tied in originals.values():
        if len({shapes.get(name) for name in tied}) > 1:
            untied += [name for name in tied if name not in untied]
    blocks = groupby(layers.items(), lambda item: _block_of(item[0].prefix))
    return Manifest(
        adapter, [dict(block) for _, block in blocks], shapes, untied, buffers, names_by_layer
    )


def _block_of(prefix: str) -> str:
    """The block that a layer is in: its prefix up to the first index, as in "model.layers.3."."""
    match = re.search(r"(?<![^.])\d+\.", prefix)
    return prefix[: match.end()] if match else prefix


def _activate(clone: nn.Module, adapter: str | None) -> None:
    """Make `adapter` the only active one in the clone of a layer. None changes nothing."""
    for layer in filter(base.is_peft_layer, modules.walk(clone)) if adapter else ():
        has_copies = "modules_to_save" in modules.own_children(layer)
        lacks_copy = has_copies and adapter not in layer.modules_to_save  # type: ignore[operator]
        cast(Any, layer).set_adapter([] if lacks_copy else adapter)


def _require_mergeable(view: View, adapter: str | None) -> None:
    configs = list(view.peft_configs().values())
    if adapter is not None:
        named = [(key.rpartition(".")[2], each) for key, each in view.peft_configs().items()]
        require_adapter(adapter, dict(named))
        configs = [config for name, config in named if name == adapter]
        if base.adapted_shards(view, merged=True):
            raise FsdpFixError(
                "An adapter is already merged into the base's weights. Call unmerge_adapter() "
                "first, or leave out adapter_name."
            )
    for config in configs:
        kind = str(getattr(config.peft_type, "value", config.peft_type))
        if "num_virtual_tokens" in vars(config) or kind in ("ADAPTION_PROMPT", "XLORA"):
            raise FsdpFixError(
                f"A {kind} adapter is not a change of weights, so it cannot be merged. "
                "Use save_adapter or adapter_state_dict."
            )
    is_plain = all(map(fp8.is_plain_lora, configs))
    if fp8.adapted(view.root) and not (is_plain and fp8.adapts_only_outputs(view.root)):
        raise FsdpFixError(
            "Only plain LoRA on linear layers can be merged into an FP8 base: PEFT trains other "
            "adapters against the weights without their scales. Use save_adapter."
        )
    if method := foreign.name(view.root):
        raise FsdpFixError(
            f"The base is quantised with {method}, and only {', '.join(schemes.SUPPORTED)} can be "
            "decoded. Use save_adapter, and merge it into the unquantised base."
        )


def _merge_block(view: View, block: Block, adapter: str | None) -> dict[str, Tensor]:
    """All-gather one block, merge clones of its layers, and return the tensors by their names."""
    ranks = view.holders()
    uses = Counter(shard for shards in block.values() for shard in shards)
    full: dict[LocalShard, Tensor] = {}
    for batch in transfer.in_batches(dict(enumerate(uses)), _BATCH):
        full |= transfer.all_gather(batch.values(), ranks)
    merged: dict[str, Tensor] = {}
    with ranks.raise_on_all_ranks(_ACTION), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        for layer, shards in block.items():
            values = {}
            for shard in shards:  # a merge writes in place, so a shared weight is copied
                uses[shard] -= 1
                values[shard] = full[shard].clone() if uses[shard] else full.pop(shard)
            clone = UnshardedClone(
                view, layer.module, values, copy_buffers=True, deep=layer.adapted
            )
            _activate(clone.module, adapter)
            device = next((value.device for value in values.values()), ranks.device)
            with torch.autocast(device.type, enabled=False):
                plain = _merge_layer(clone.module, layer.prefix)
            merged |= {k: v.detach() for k, v in base.named_tensors(plain, layer.prefix)}
    return merged


def _merge_layer(clone: Any, prefix: str) -> nn.Module:
    """Do to one layer what `merge_and_unload` does to a model."""
    while base.is_peft_layer(clone):
        try:
            if hasattr(type(clone), "unload_and_optionally_merge_module"):
                plain = clone.unload_and_optionally_merge_module(True, False, None)
            else:
                if "modules_to_save" not in modules.own_children(clone):
                    clone.merge()
                plain = base.replacement(clone)
        except Exception as error:
            raise FsdpFixError(
                f"PEFT cannot merge {prefix[:-1]} ({type(error).__name__}: {error}). "
                "Use save_adapter or adapter_state_dict."
            ) from error
        if plain is None:
            return clone
        clone = plain
    for key, child in list(children(clone)):
        modules.own_children(clone)[key] = _merge_layer(child, f"{prefix}{key}.")
    return clone

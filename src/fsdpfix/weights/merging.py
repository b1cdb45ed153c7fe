"""`iter_merged_weights`: the base model's tensors with the active adapters folded in."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules
from ..distributed.consistency import agreed
from ..errors import FsdpFixError
from . import adapters, malloc
from .access import base, transfer
from .access.clone import UnshardedClone
from .access.local_shards import LocalShard
from .access.view import View, children

_ACTION = "merge the adapters"
_BATCH = 2**22  # bytes a collective, whose buffers take several times what it moves


@dataclass(frozen=True)
class Outline:
    """What a merge will give, worked out without moving any weight."""

    blocks: list[list[tuple[base.Layer, list[LocalShard]]]]
    tensors: dict[str, Tensor]  # on meta; names that stay tied hold the same object
    untied: list[str]  # names that shared a weight, and no longer do


def iter_merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each (name, whole tensor) of the base model, with the active adapters merged in.

    Every rank must take the same number of items. One block is gathered at a time, onto the device
    that the ranks compute on. The tensors are copies: `model` is never written to.
    """
    view = View(model)
    outline = make_outline(view)
    configs = [c for owner in adapters.owners(view).values() for c in _configs(owner)]
    if outline.untied and not any(getattr(c, "ensure_weight_tying", False) for c in configs):
        warnings.warn(
            f"{' and '.join(outline.untied[:3])} are tied in the base model, but the adapter "
            "changes them differently. Load them into a model with tie_word_embeddings=False.",
            stacklevel=2,
        )
    on_cpu = view.holders().device.type == "cpu"
    for block in outline.blocks:
        merged = merge_block(view, block)
        for name in list(merged):
            yield name, merged.pop(name)
        if on_cpu:
            malloc.trim()


def make_outline(view: View) -> Outline:
    def describe(outline: Outline) -> list[str]:
        names = view.names()
        return [names[part] for block in outline.blocks for _, parts in block for part in parts]

    return agreed(view.holders(), _ACTION, lambda: _outline(view), describe)


def _configs(owner: Any) -> list[Any]:
    return list(owner.peft_config.values())


def _outline(view: View) -> Outline:
    _require_mergeable(view)
    view.require_values(view.parts.values())
    whole = UnshardedClone(view, view.root)
    found = []
    shapes: dict[str, Tensor] = {}
    sharers: dict[Tensor, list[tuple[str, nn.Module | None]]] = {}
    for layer in base.layers(view.root):
        own = dict(base.weights(whole.copies[layer.module], layer.prefix, layer.adapted))
        shapes |= own
        for name, tensor in own.items():
            sharers.setdefault(tensor, []).append((name, layer.module if layer.adapted else None))
        held = UnshardedClone(view, layer.module).params if layer.adapted else None
        if own:
            found.append((layer, list(held or view.tables[layer.module].values())))
    untied = []
    for tensor, names in sharers.items():
        empty = torch.empty_like(tensor, device="meta")
        apart = len({adapter for _, adapter in names}) > 1
        shapes |= {name: empty.clone() if apart else empty for name, _ in names}
        untied += [name for name, _ in names if apart]
    # `modules_to_save` unties by making a copy.
    tables: dict[Any, list[str]] = {}
    for layer, _ in found:
        weight = view.tables[base.original(layer.module)].get("weight")
        tables.setdefault(weight or layer, []).append(f"{layer.prefix}weight")
    for tied in tables.values():
        if len({id(shapes.get(name)) for name in tied}) > 1:
            untied += [name for name in tied if name not in untied]
    blocks = [list(block) for _, block in groupby(found, lambda item: _block_of(item[0].prefix))]
    return Outline(blocks, shapes, untied)


def _block_of(prefix: str) -> str:
    match = re.search(r"(?<![^.])\d+\.", prefix)
    return prefix[: match.end()] if match else prefix


def _require_mergeable(view: View) -> None:
    for owner in adapters.owners(view).values():
        for config in _configs(owner):
            kind = str(getattr(config.peft_type, "value", config.peft_type))
            if "num_virtual_tokens" in vars(config) or kind in ("ADAPTION_PROMPT", "XLORA"):
                raise FsdpFixError(
                    f"A {kind} adapter is not a change of weights, so it cannot be merged. "
                    "Use save_adapter or adapter_state_dict."
                )
    scheme = getattr(getattr(base.pretrained(view), "config", None), "quantization_config", None)
    method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
    method = getattr(method, "quant_method", method)
    if isinstance(method, str) and method != "bitsandbytes":
        raise FsdpFixError(
            f"The base is quantised with {getattr(method, 'value', method)}, and only bitsandbytes "
            "can be decoded. Use save_adapter, and merge it into the unquantised base."
        )


def merge_block(view: View, block: list[tuple[base.Layer, list[LocalShard]]]) -> dict[str, Tensor]:
    ranks = view.holders()
    uses = Counter(part for _, parts in block for part in parts)
    wholes: dict[LocalShard, Tensor] = {}
    for batch in transfer.in_batches(dict(enumerate(uses)), _BATCH):
        wholes |= transfer.gather(batch.values(), ranks)
    merged: dict[str, Tensor] = {}
    with ranks.raise_on_all_ranks(_ACTION), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        for layer, parts in block:
            values = {}
            for part in parts:  # a merge writes in place, so a shared weight is copied
                uses[part] -= 1
                values[part] = wholes[part].clone() if uses[part] else wholes.pop(part)
            twin = UnshardedClone(
                view, layer.module, values, own_buffers=True, deep=layer.adapted
            ).module
            device = next((value.device for value in values.values()), ranks.device)
            with torch.autocast(device.type, enabled=False):
                twin = _fold(twin, layer.prefix)
            merged |= {k: v.detach() for k, v in base.weights(twin, layer.prefix, layer.adapted)}
    return merged


def _fold(twin: Any, prefix: str) -> nn.Module:
    """Do to one layer what `merge_and_unload` does to a model."""
    while base.is_peft_layer(twin):
        try:
            if hasattr(type(twin), "unload_and_optionally_merge_module"):
                plain = twin.unload_and_optionally_merge_module(True, False, None)
            else:
                if "modules_to_save" not in modules.own_children(twin):
                    twin.merge()
                plain = base.kept(twin)
        except Exception as error:
            raise FsdpFixError(
                f"PEFT cannot merge {prefix[:-1]} ({type(error).__name__}: {error}). "
                "Use save_adapter or adapter_state_dict."
            ) from error
        if plain is None:
            return twin
        twin = plain
    for key, child in list(children(twin)):
        modules.own_children(twin)[key] = _fold(child, f"{prefix}{key}.")
    return twin

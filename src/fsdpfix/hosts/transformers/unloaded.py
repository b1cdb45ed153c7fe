"""Refusing to run a model whose weights transformers has loaded on the first rank alone.

Under `cpu_ram_efficient_loading`, some versions give the other ranks empty weights, which
`prepare` fills in. A text encoder or a reward model that is never prepared computes with them.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ...compat import tensors
from ...errors import FsdpFixError
from ..edits import Edit, Original

_SAMPLES = 4  # layers to check; one is too few, as a real weight may be all zeros


@dataclass
class _Check:
    """A forward pre-hook on a few sampled layers.

    The first time one is called, it raises if all their weights are still empty. Otherwise it
    removes itself.
    """

    model: str
    weights: dict[nn.Module, Any]
    handles: list[RemovableHandle] = field(default_factory=list)

    def __call__(self, module: nn.Module, args: Any) -> None:
        if tensors.is_compiling() or module not in self.weights:
            return
        if all(_is_empty(layer, weight) for layer, weight in self.weights.items()):
            raise FsdpFixError(
                f"This rank has no weights for {self.model}: under cpu_ram_efficient_loading, "
                "transformers loaded them on the first rank alone, and nothing has sent them here. "
                "Pass the model to accelerator.prepare or fsdpfix.apply_fsdp2 before it runs, or "
                "launch with --fsdp_cpu_ram_efficient_loading false."
            )
        for handle in self.handles:
            handle.remove()

    def __deepcopy__(self, memo: Any) -> "_Check":
        # Copying one layer would otherwise copy the other sampled layers too. Nothing would fill
        # those copies in, so the check would raise wrongly.
        return self


def _is_empty(layer: nn.Module, weight: Any) -> bool:
    """Whether `layer` still has the zeroed `weight`. Once FSDP has replaced or flattened it, it
    counts as filled in."""
    is_own = any(each is weight for each in layer.parameters(recurse=False))
    return is_own and weight.ndim > 1 and not weight.is_meta and not weight.any()


def _materialize(host: Any, original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around the step in which transformers allocates the weights that this rank did not load. If
    it did so for the sampled layers, zero them and hook a `_Check` on them."""
    if not host.is_fsdp_enabled() or host.is_local_dist_rank_0():
        return original(model, *args, **kwargs)
    layers: list[Any] = [m for m in model.modules() if type(m) in (nn.Linear, nn.Embedding)]
    before = {m: m.weight for m in sorted(layers, key=lambda m: m.weight.numel())[:_SAMPLES]}
    result = original(model, *args, **kwargs)
    if before and all(layer.weight is not weight for layer, weight in before.items()):
        check = _Check(type(model).__name__, {layer: layer.weight for layer in before})
        for layer, weight in check.weights.items():
            weight.detach().zero_()  # transformers 4 leaves them uninitialised
            check.handles.append(layer.register_forward_pre_hook(check))
    return result


def edits(module: Any) -> list[Edit]:
    if not all(hasattr(module, name) for name in ("is_fsdp_enabled", "is_local_dist_rank_0")):
        return []
    name = "PreTrainedModel._move_missing_keys_from_meta_to_{}"
    function = functools.partial(_materialize, module)
    return [
        Edit(name.format(place), "self ...", function, optional=True) for place in ("cpu", "device")
    ]

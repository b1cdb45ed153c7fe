"""Guards on functions of other libraries, which may be handed FSDP2's shards without `patch()`.

They are process-wide patches, and last while a model from `apply_fsdp2` exists.

- PEFT's `get_peft_model_state_dict` all-gathers, so it hangs if only rank 0 calls it. The guard
  names the missing ranks, and raises.
- safetensors fails on a DTensor with an error about its storage. The guard says what to call.
- verl merges and collects only the adapters inside the units below the root, and so would skip
  those of a vision encoder or a tied head. The guard does that work for fsdpfix's models.
"""

import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ..compat import fsdp_version, tensors
from ..distributed import barriers
from ..distributed.ranks import Ranks
from ..engine.process import Patch
from ..errors import FsdpFixError
from ..fsdp2.runtime import runtimes_in


def install(model: nn.Module) -> None:
    """Keep the patches for as long as `model` exists. FSDP1's shards look like plain tensors."""
    if fsdp_version(model) != 2:
        return
    with suppress(ImportError):
        importlib.import_module("safetensors.torch")
    for (module, _), patch in _PATCHES.items():
        if module in sys.modules:
            patch.keep_for(model)


def _dtensor_keys(state: Mapping[str, Any]) -> list[str]:
    return [key for key, value in state.items() if tensors.is_dtensor(value)]


def _refuse_shards(original: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    if keys := _dtensor_keys(state_dict):
        raise FsdpFixError(
            f"safetensors was given {keys[0]}, of which this rank has only a shard. On every "
            "rank, call fsdpfix.adapter_state_dict(model) and save that, or call "
            "fsdpfix.save_adapter or fsdpfix.save_merged."
        )
    return original(state_dict, *args, **kwargs)


def _on_all_ranks(original: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    if keys := _dtensor_keys(state_dict):
        ranks = Ranks.of_mesh(state_dict[keys[0]].device_mesh).shards()
        barriers.require_all(ranks, "get_peft_model_state_dict()")
    return original(state_dict, *args, **kwargs)


def _merge(original: Any, module: nn.Module, do_merge: bool) -> None:
    from .merging import in_place

    (in_place.set_merged if runtimes_in(module) else original)(module, do_merge)


def _collect(original: Any, fsdp_module: nn.Module) -> Any:
    from .adapters.adapter_saving import adapter_state_dict

    collect = adapter_state_dict if runtimes_in(fsdp_module) else original
    return OrderedDict(collect(fsdp_module))


def _guard(module: str, name: str, guard: Any) -> Callable[[], bool | None]:
    """Make `module.name(...)` call `guard(original, ...)`. Return what undoes that."""
    table = vars(sys.modules[module])
    original = table.get(name)
    if original is None or original.__module__.startswith("fsdpfix."):  # as after `patch()`
        return lambda: None

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(original, *args, **kwargs)

    table[name] = guarded
    return lambda: table[name] is guarded and table.update({name: original})


_PATCHES = {
    (module, name): Patch(functools.partial(_guard, module, name, guard))
    for module, name, guard in [
        ("safetensors.torch", "_find_shared_tensors", _refuse_shards),  # each save begins there
        ("peft.utils.save_and_load", "_gather_state_dict_for_save", _on_all_ranks),
        ("verl.utils.fsdp_utils", "fsdp_merge_unmerge", _merge),
        ("verl.utils.fsdp_utils", "layered_summon_lora_params", _collect),
    ]
}

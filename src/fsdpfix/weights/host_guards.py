"""Checks before two private functions of other libraries, which may be handed FSDP2's shards.

Both are process-wide patches, and last while a model from `apply_fsdp2` exists.

- PEFT's `get_peft_model_state_dict` all-gathers, so it hangs if only rank 0 calls it. The check
  names the missing ranks, and raises.
- safetensors fails on a DTensor with an error about its storage. The check says what to call.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ..compat import fsdp_version, tensors
from ..distributed import barriers
from ..distributed.ranks import Ranks
from ..engine.process import Patch
from ..errors import FsdpFixError


def install(model: nn.Module) -> None:
    """Keep the patches for as long as `model` exists. FSDP1's shards look like plain tensors."""
    if fsdp_version(model) != 2:
        return
    with suppress(ImportError):
        importlib.import_module("safetensors.torch")
    for module, patch in _PATCHES.items():
        if module in sys.modules:
            patch.keep_for(model)


def _dtensor_keys(state: Mapping[str, Any]) -> list[str]:
    return [key for key, value in state.items() if tensors.is_dtensor(value)]


def _refuse_shards(state: Mapping[str, Any]) -> None:
    if keys := _dtensor_keys(state):
        raise FsdpFixError(
            f"safetensors was given {keys[0]}, of which this rank has only a shard. On every "
            "rank, call fsdpfix.adapter_state_dict(model) and save that, or call "
            "fsdpfix.save_adapter or fsdpfix.save_merged."
        )


def _require_all_ranks(state: Mapping[str, Any]) -> None:
    if keys := _dtensor_keys(state):
        ranks = Ranks.of_mesh(state[keys[0]].device_mesh).shards()
        barriers.require_all(ranks, "get_peft_model_state_dict()")


def _check_before(
    module: str, name: str, check: Callable[[Any], None]
) -> Callable[[], bool | None]:
    """Run `check` on the first argument of each call of `module.name`. Return what undoes that."""
    table = vars(sys.modules[module])
    if (original := table.get(name)) is None:
        return lambda: None

    @functools.wraps(original)
    def checked(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        check(state_dict)
        return original(state_dict, *args, **kwargs)

    table[name] = checked
    return lambda: table[name] is checked and table.update({name: original})


_PATCHES = {
    module: Patch(functools.partial(_check_before, module, name, check))
    for module, name, check in [
        ("safetensors.torch", "_find_shared_tensors", _refuse_shards),  # each save begins there
        ("peft.utils.save_and_load", "_gather_state_dict_for_save", _require_all_ranks),
    ]
}

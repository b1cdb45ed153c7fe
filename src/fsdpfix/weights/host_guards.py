"""Errors in place of a hang or an obscure failure, where another library is handed shards."""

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
    """They last as long as `model`. FSDP1's shards are plain tensors, which cannot be told."""
    if fsdp_version(model) != 2:
        return
    with suppress(ImportError):
        importlib.import_module("safetensors.torch")
    for module, patch in _PATCHES.items():
        if module in sys.modules:
            patch.keep_for(model)


def _shards(state: Mapping[str, Any]) -> list[str]:
    return [key for key, value in state.items() if tensors.is_dtensor(value)]


def _refuse_shards(state: Mapping[str, Any]) -> None:
    if found := _shards(state):
        raise FsdpFixError(
            f"safetensors was given {found[0]}, of which this rank has only a shard. On every "
            "rank, call fsdpfix.adapter_state_dict(model) and save that, or call "
            "fsdpfix.save_adapter or fsdpfix.save_merged."
        )


def _await_others(state: Mapping[str, Any]) -> None:
    if found := _shards(state):
        ranks = Ranks.of_mesh(state[found[0]].device_mesh).shards()
        barriers.require_all(ranks, "get_peft_model_state_dict()")


def _before(module: str, name: str, check: Callable[[Any], None]) -> Callable[[], bool | None]:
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
    module: Patch(functools.partial(_before, module, name, check))
    for module, name, check in [
        ("safetensors.torch", "_find_shared_tensors", _refuse_shards),  # each save begins there
        ("peft.utils.save_and_load", "_gather_state_dict_for_save", _await_others),
    ]
}

"""Making a sharded model's own `save_pretrained` gather the shards, even without `patch()`."""

import weakref
from functools import partial
from typing import Any

from torch import nn

from ..compat import modules
from ..engine import methods
from ..engine.arguments import Arguments
from . import host_guards

_NAMES = "save_pretrained", "save_lora_adapter"
# Only these packages' methods are wrapped. A subclass's override may run collectives of its own,
# so it must run on every rank, and not only on the one that writes.
_PACKAGES = "transformers", "peft", "diffusers"


def install(root: nn.Module) -> None:
    """Wrap the save methods below `root`, which is the model, or FSDP1's outermost wrapper."""
    for module in modules.walk(root):
        for name in _NAMES:
            defined_in = getattr(getattr(type(module), name, None), "__module__", None) or ""
            if defined_in.partition(".")[0] in _PACKAGES and name not in vars(module):
                methods.wrap(module, name, partial(_save, weakref.ref(root), name))
    host_guards.install(root)


def _save(root: Any, name: str, module: nn.Module, method: Any, call: Arguments) -> Any:
    from . import host_saving  # on first use: it imports most of `weights`

    function, outer = getattr(type(module), name), module if root() is None else root()
    return host_saving.save(outer, function, module, *call.args, **call.kwargs)

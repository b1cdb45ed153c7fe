"""Options for models that a host shards, since the host's own calls cannot carry them."""

import os
from typing import Any

from torch import nn

from ..planning import tree

chosen: dict[str, Any] = {}  # the arguments of `patch`


def resident() -> Any:
    return chosen.get("resident", os.environ.get("FSDPFIX_RESIDENT", False))


def replicate_adapters() -> Any:
    return chosen.get("replicate_adapters", os.environ.get("FSDPFIX_REPLICATE_ADAPTERS", False))


def for_model(model: nn.Module) -> dict[str, Any]:
    """Keywords of `apply_fsdp2`. A model without adapters, such as a critic, is all sharded."""
    adapted = isinstance(model, nn.Module) and bool(tree.adapter_ids(tree.build(model)))
    return {"resident": resident(), "replicate_adapters": adapted and replicate_adapters()}

"""`peft.get_peft_model_state_dict`, in linear time.

To drop the other adapters' entries, PEFT 0.22 compares every key with every module of every adapted
layer, which takes minutes on a mixture of experts. Here its filter gets one key at a time, with
only the modules on the way to that key. Nothing in `peft` is changed.
"""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from itertools import accumulate
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

_FILTER = "_filter_state_dict_for_adapter_name"
_FILTER_ARGUMENTS = ["state_dict", "unwanted_adapter_names", "model"]
State = dict[str, Tensor]


def peft_state(clone: nn.Module, name: str, embeddings: bool | str) -> State:
    """PEFT's state dict of the adapter `name`. Entries are the clone's parameters, not detached."""
    from peft import get_peft_model_state_dict as function

    takes = "save_embedding_layers" in inspect.signature(function).parameters
    options = {"save_embedding_layers": embeddings} if takes else {}
    return _with_linear_filter(function)(clone, clone.state_dict(keep_vars=True), name, **options)


def _with_linear_filter(function: Any) -> Callable[..., State]:
    """A copy of `function` that calls `_key_by_key`, or itself if this PEFT has no such filter."""
    scope = getattr(function, "__globals__", {})
    if (
        _FILTER not in scope
        or list(inspect.signature(scope[_FILTER]).parameters) != _FILTER_ARGUMENTS
    ):
        return function
    scope = scope | {_FILTER: partial(_key_by_key, scope[_FILTER])}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _key_by_key(
    keep: Callable[..., State],
    state_dict: State,
    unwanted_adapter_names: Collection[str],
    model: nn.Module,
) -> State:
    """Run PEFT's filter `keep` on one key at a time. The other arguments are the filter's own."""
    by_name, kept = dict(model.named_modules()), State()
    for key, value in state_dict.items():
        if not any(name in key for name in unwanted_adapter_names):
            kept[key] = value
            continue
        names = ["", *accumulate(key.split("."), "{}.{}".format)]
        path = [(name, by_name[name]) for name in names if name in by_name]
        try:
            kept |= keep(
                {key: value}, unwanted_adapter_names, SimpleNamespace(named_modules=path.copy)
            )
        except (AttributeError, TypeError):  # a later PEFT wants more of the model
            return keep(state_dict, unwanted_adapter_names, model)
    return kept

"""Rank-local parameters: those that the user passes to `apply_fsdp2` as `ignored_params`.

Each rank has values of its own for them. They are never sharded, broadcast or averaged.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..compat import modules
from ..errors import FsdpFixError

_MARK = "_fsdpfix_ignored"


@dataclass(frozen=True, eq=False)
class _Mark:
    ranks: Any  # the ranks that train the model

    def __reduce__(self) -> Any:
        return dict, ()  # a pickled or deep-copied parameter is not in that model


# By module and key, since `to_empty` and `load_state_dict(assign=True)` replace a parameter.
_PLACES: WeakKeyDictionary[nn.Module, dict[str, _Mark]] = WeakKeyDictionary()


def read(model: nn.Module, given: Any) -> set[nn.Parameter]:
    """Validate the `ignored_params` argument. As in torch, another model's parameters are
    dropped."""
    if given is None:
        return set()
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else None
    if listed is None or not all(isinstance(param, nn.Parameter) for param in listed):
        raise FsdpFixError(
            "ignored_params must be a collection of parameters, such as set(experts.parameters())."
        )
    return set(listed).intersection(model.parameters())


def with_buffers(model: nn.Module, params: set[nn.Parameter]) -> set[Tensor]:
    """`params`, and the buffers of each module whose parameters are all among them."""
    result: set[Tensor] = set(params)
    for module in model.modules() if params else ():
        if (inside := set(module.parameters())) and inside <= params:
            result.update(module.buffers())
    return result


def mark(model: nn.Module, params: set[nn.Parameter], ranks: Any) -> None:
    """Make `is_rank_local` true of `params`, and `ranks_of` return `ranks` for them."""
    for module in modules.walk(model) if params else ():
        if keys := [key for key, p in modules.own_parameters(module).items() if p in params]:
            _PLACES[module] = dict.fromkeys(keys, _Mark(ranks))
    refresh()


def refresh() -> None:
    """Mark the parameters that have replaced rank-local ones since `mark`."""
    for module, marks in _PLACES.items():
        for key, marker in marks.items():
            if (param := modules.own_parameters(module).get(key)) is not None:
                vars(param)[_MARK] = marker


def is_rank_local(param: Tensor) -> bool:
    return isinstance(vars(param).get(_MARK), _Mark)


def ranks_of(param: Tensor) -> Any:
    return vars(param)[_MARK].ranks

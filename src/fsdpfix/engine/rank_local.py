"""`ignored_params`: weights that are each rank's own, which fsdpfix leaves alone."""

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
    ranks: Any  # that train the model

    def __reduce__(self) -> Any:
        return dict, ()  # a copy is no part of that model


# By module and key, since `to_empty` and `load_state_dict(assign=True)` replace a parameter.
_PLACES: WeakKeyDictionary[nn.Module, dict[str, _Mark]] = WeakKeyDictionary()


def read(model: nn.Module, given: Any) -> set[nn.Parameter]:
    """As in torch, a parameter of another model does not count."""
    if given is None:
        return set()
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Tensor) else None
    if listed is None or not all(isinstance(each, nn.Parameter) for each in listed):
        raise FsdpFixError(
            "ignored_params must be a collection of parameters, such as set(experts.parameters())."
        )
    return set(listed).intersection(model.parameters())


def with_buffers(model: nn.Module, params: set[nn.Parameter]) -> set[Tensor]:
    """`params`, and the buffers of each module that has no other parameters."""
    found: set[Tensor] = set(params)
    for module in model.modules() if params else ():
        if (inside := set(module.parameters())) and inside <= params:
            found.update(module.buffers())
    return found


def mark(model: nn.Module, params: set[nn.Parameter], ranks: Any) -> None:
    for module in modules.walk(model) if params else ():
        if keys := [key for key, each in modules.own_parameters(module).items() if each in params]:
            _PLACES[module] = dict.fromkeys(keys, _Mark(ranks))
    refresh()


def refresh() -> None:
    """Make `is_rank_local` know the parameters that have taken the place of ignored ones."""
    for module, marks in _PLACES.items():
        for key, each in marks.items():
            if (param := modules.own_parameters(module).get(key)) is not None:
                vars(param)[_MARK] = each


def is_rank_local(param: Tensor) -> bool:
    return isinstance(vars(param).get(_MARK), _Mark)


def ranks_of(param: Tensor) -> Any:
    return vars(param)[_MARK].ranks

"""`ignored_params`: weights that are each rank's own, which fsdpfix leaves alone."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import FsdpFixError

_RANKS = WeakIdKeyDictionary()  # by parameter, those that train its model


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


def mark(params: Iterable[Tensor], ranks: Any) -> None:
    _RANKS.update(dict.fromkeys(params, ranks))


def is_ignored(param: Tensor) -> bool:
    return bool(_RANKS) and param in _RANKS


def ranks_of(param: Tensor) -> Any:
    return _RANKS[param]

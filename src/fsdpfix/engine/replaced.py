"""Finding the parameter that took another's place when the model was sharded.

A list or an optimizer that was made before sharding holds predecessors, which never get a gradient.
See Note [The module and the optimizer hold different tensors] in copies.py.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn

from ..compat import modules, tensors
from ..errors import FsdpFixError
from .local_shards import Reader

_LINK = "_fsdpfix_replaced"
# The predecessors, by module and key.
_BEFORE: WeakKeyDictionary[nn.Module, WeakValueDictionary[str, Tensor]] = WeakKeyDictionary()


@dataclass(eq=False)
class _Link:
    """Leads from an old parameter to the new one. It is an attribute of the old parameter, so that
    nothing here keeps that alive."""

    table: dict[str, Any] = field(default_factory=dict)  # where the new parameter is, under `key`
    key: str = ""
    members: int = 1  # how many old parameters the new one holds, if it is FSDP1's flat parameter

    def __reduce__(self) -> Any:
        return dict, ()  # pickling the old parameter must not pickle the model


class Tracker:
    """Links old parameters to new ones. Make it before sharding, and call `finish` afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self._links: dict[tuple[nn.Module, str], _Link] = {}
        made: dict[int, _Link] = {}
        for module in modules.walk(model):
            for key, param in modules.own_parameters(module).items():
                if param is not None and id(param) not in made:
                    made[id(param)] = _Link(modules.own_parameters(module), key)
                    vars(param)[_LINK] = self._links[module, key] = made[id(param)]

    def finish(self, sharded: nn.Module) -> None:
        reader, flats = Reader(in_gathered=False), defaultdict(list)
        for module in modules.walk(sharded):
            for param in filter(lambda p: p is not None, modules.own_parameters(module).values()):
                vars(param).pop(_LINK, None)  # it is still in the model
            reader.note_units(module)
            for key, shard in reader.flat_shards(module).items():
                if shard.span is not None and (link := self._links.get((module, key))):
                    link.table = {key: shard.owner}
                    flats[id(shard.owner)].append(link)
        for links in flats.values():
            for link in links:
                link.members = len(links)


def _link(param: Tensor) -> _Link | None:
    """The link of `param` if it has been replaced, or else None.

    An old parameter that has a gradient does not count: an unsharded model that shares it is still
    using it.
    """
    link = vars(param).get(_LINK)
    is_stale = isinstance(link, _Link) and link.table.get(link.key) is not param
    return link if is_stale and param.grad is None else None


def note_predecessors(model: nn.Module, leaving: Container[int]) -> None:
    """Remember, for `predecessor`, the parameters whose `id` is in `leaving`.

    Pass only those that are about to be replaced. They are held by weak references, and
    `torch.utils.swap_tensors` refuses a tensor that has one.
    """
    for module in modules.walk(model):
        params = modules.own_parameters(module).items()
        if old := {k: p for k, p in params if id(p) in leaving and tensors.holds_values(p)}:
            _BEFORE[module] = WeakValueDictionary(old)


def predecessor(module: nn.Module, key: str) -> Tensor | None:
    """The parameter that the module had before it was sharded, if anyone still holds it."""
    return _BEFORE[module].get(key) if module in _BEFORE else None


def current(params: Iterable[Tensor], user: str) -> list[Tensor]:
    """`params`, with each predecessor exchanged for what replaced it. `user` names who was given
    them, for the error if that cannot be done."""
    result, uses = [], defaultdict[int, set[_Link]](set)
    for param in params:
        if (link := _link(param)) is None:
            result.append(param)
        elif (new := link.table.get(link.key)) is None:
            raise _stale(user)
        else:
            result += [] if id(new) in uses else [new]
            uses[id(new)].add(link)
    # One of FSDP1's flat parameters can stand for its members only if all of them were given.
    if any(link.members > len(links) for links in uses.values() for link in links):
        raise _stale(user)
    return result


def refuse_stale(params: Sequence[Tensor], user: str) -> None:
    """Raise if any of `params` is a predecessor whose replacement has a gradient."""
    for link in filter(None, map(_link, params)):
        if getattr(link.table.get(link.key), "grad", None) is not None:
            raise _stale(user)


def _stale(user: str) -> FsdpFixError:
    return FsdpFixError(
        f"{user} was given parameters from before the model was sharded, which get no gradients. "
        "Take them from model.parameters() after sharding."
    )

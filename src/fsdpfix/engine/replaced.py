"""Finding what took a parameter's place when the model was sharded.

A list or an optimizer that was made before then holds parameters that never get a gradient.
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
_BEFORE: WeakKeyDictionary[nn.Module, WeakValueDictionary[str, Tensor]] = WeakKeyDictionary()


@dataclass(eq=False)
class _Link:
    """Kept on the old parameter, so that nothing here keeps that alive."""

    table: dict[str, Any] = field(default_factory=dict)  # a module's own, or one for a flat one
    key: str = ""
    members: int = 1  # how many parameters the new one stands for

    def __reduce__(self) -> Any:
        return dict, ()  # a saved parameter must not take the model along


class Tracker:
    """Make one before sharding, and call `finish` afterwards."""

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
                vars(param).pop(_LINK, None)  # it has stayed
            reader.note_units(module)
            for key, shard in reader.flat_shards(module).items():
                if shard.span is not None and (link := self._links.get((module, key))):
                    link.table = {key: shard.owner}
                    flats[id(shard.owner)].append(link)
        for links in flats.values():
            for link in links:
                link.members = len(links)


def _link(param: Tensor) -> _Link | None:
    """With a gradient of its own, it is still in use: by an unsharded model that shares it."""
    link = vars(param).get(_LINK)
    is_stale = isinstance(link, _Link) and link.table.get(link.key) is not param
    return link if is_stale and param.grad is None else None


def note_predecessors(model: nn.Module, leaving: Container[int]) -> None:
    """`leaving` has the `id` of each parameter that is about to be replaced. torch could no longer
    swap one that stayed, since it would be held weakly."""
    for module in modules.walk(model):
        own = modules.own_parameters(module).items()
        if found := {k: p for k, p in own if id(p) in leaving and tensors.holds_values(p)}:
            _BEFORE[module] = WeakValueDictionary(found)


def predecessor(module: nn.Module, key: str) -> Tensor | None:
    """The parameter that the module had before it was sharded, if anyone still holds it."""
    return _BEFORE[module].get(key) if module in _BEFORE else None


def current(params: Iterable[Tensor], user: str) -> list[Tensor]:
    """`params`, with what replaced each in its place."""
    found, uses = [], defaultdict[int, set[_Link]](set)
    for param in params:
        if (link := _link(param)) is None:
            found.append(param)
        elif (new := link.table.get(link.key)) is None:
            raise _stale(user)
        else:
            found += [] if id(new) in uses else [new]
            uses[id(new)].add(link)
    # A part of one of FSDP1's flat parameters cannot be told from the rest.
    if any(link.members > len(links) for links in uses.values() for link in links):
        raise _stale(user)
    return found


def refuse_stale(params: Sequence[Tensor], user: str) -> None:
    for link in filter(None, map(_link, params)):
        if getattr(link.table.get(link.key), "grad", None) is not None:
            raise _stale(user)


def _stale(user: str) -> FsdpFixError:
    return FsdpFixError(
        f"{user} was given parameters from before the model was sharded, which get no gradients. "
        "Take them from model.parameters() after sharding."
    )

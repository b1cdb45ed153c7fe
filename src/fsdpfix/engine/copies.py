"""Making a parameter and its copy act as the one tensor that they are in an unsharded model.

The optimizer holds a shard, while the module computes with a copy: the unsharded parameter, or a
cast of a replicated one. A list from before sharding holds yet another tensor. Freezing any of them
must freeze the rest at once, even in the middle of a call, and a write through a copy's `.data`
must reach the shard. torch has no hook for either, so those attributes are wrapped.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch import Tensor, nn

from ..compat import tensors
from . import forward_writes
from .process import Patch, replace

_FLAG: Any = Tensor.requires_grad
_DATA: Any = Tensor.data


class Twins(Protocol):
    @property
    def twins(self) -> Sequence[Tensor | None]:
        """The tensors that stand for one parameter now."""


# By the `id` of a tensor. An attribute would be pickled with it, and lost when it is moved.
_TWINS: WeakValueDictionary[int, Twins] = WeakValueDictionary()


def link(owner: Twins) -> None:
    """Call it again whenever one of the tensors is replaced."""
    _TWINS.update({id(each): owner for each in owner.twins if each is not None})


def _freeze_twins_alike(param: Tensor) -> None:
    twins = owner.twins if (owner := _TWINS.get(id(param))) else ()
    if any(each is param for each in twins):  # or its `id` was another tensor's
        for each in twins:
            if each is not None and each.requires_grad != param.requires_grad:
                _FLAG.__set__(each, param.requires_grad)


def follow_freezing(undo: ExitStack, cls: type) -> None:
    """Wrap both ways to set `requires_grad`, until `undo` is closed."""

    def assign(param: Tensor, flag: bool) -> None:
        _FLAG.__set__(param, flag)
        if not tensors.is_compiling():
            _freeze_twins_alike(param)

    def requires_grad_(param: Tensor, requires_grad: bool = True) -> Tensor:
        result = Tensor.requires_grad_(param, requires_grad)
        if not tensors.is_compiling():
            _freeze_twins_alike(param)
        return result

    replace(undo, cls, "requires_grad", property(_FLAG.__get__, assign))
    replace(undo, cls, "requires_grad_", requires_grad_)


def data_of(param: Tensor) -> Tensor:
    forward_writes.note_alias(param, alias := _DATA.__get__(param))
    return alias


def _set(param: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A parametrisation, as PEFT's `target_parameters` makes in every call, sets a weight to
    itself. That moves its version counter, and writes nothing."""
    result = Tensor.set_(param, *args, **kwargs)
    forward_writes.excuse_version(param)
    return result


def _install() -> Callable[[], None]:
    follow_freezing(undo := ExitStack(), nn.Parameter)
    replace(undo, nn.Parameter, "data", property(data_of, _DATA.__set__))
    replace(undo, nn.Parameter, "set_", _set)
    return undo.close


ATTRIBUTES = Patch(_install)

"""Keeping `requires_grad` equal on all the tensors that stand for one parameter.

Note [The module and the optimizer hold different tensors]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
In an unsharded model, a parameter is one tensor: the module computes with it, the optimizer steps
it, and whatever the user does to it reaches both. Once the model is sharded, up to three tensors
stand for that parameter:

- The *shard*, or the parameter itself if it is replicated. The optimizer and the state dict hold
  it, and only its values last from one step to the next.
- A *copy*, which the module computes with during a pass: the unsharded parameter, or a
  mixed-precision cast of a replicated one. It is freed or overwritten afterwards.
- The *predecessor*: the parameter from before sharding, which a list or an optimizer that was made
  earlier may still hold. It never gets a gradient.

Code that was written for one process may use any of the three. So whatever it does to one must
either reach the others or be refused:

- Setting `requires_grad` on one sets it on all, at once (this file).
- A write that a forward pass makes to a copy is repeated on the shard (`forward_writes.py`).
- `zero_grad()` on one reaches the gradient that another holds (`zero_grad.py`).
- A predecessor that is given to fsdpfix is exchanged for its shard, and an optimizer that steps
  predecessors is refused (`replaced.py`).

torch has no hook for `requires_grad` or `.data`, so `process_changes.py` wraps those attributes.
"""

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch import Tensor

_REQUIRES_GRAD: Any = Tensor.requires_grad  # torch's own descriptor, which does not call us back


class Twins(Protocol):
    """Whatever manages one parameter of a sharded model."""

    @property
    def twins(self) -> Sequence[Tensor | None]:
        """The tensors that stand for the parameter at present."""


# Keyed by the `id` of each tensor. An attribute on the tensor would be pickled with it, and would
# be lost when the tensor is moved.
_TWINS: WeakValueDictionary[int, Twins] = WeakValueDictionary()


def link(owner: Twins) -> None:
    """Keep `requires_grad` equal among `owner.twins`. Call it again when one is replaced."""
    _TWINS.update({id(twin): owner for twin in owner.twins if twin is not None})


def sync_requires_grad(param: Tensor) -> None:
    """Copy the flag of `param`, which may be any tensor, to the tensors that are linked with it."""
    twins = owner.twins if (owner := _TWINS.get(id(param))) else ()
    if any(twin is param for twin in twins):  # the entry may be that of a dead tensor with this id
        for twin in twins:
            if twin is not None and twin.requires_grad != param.requires_grad:
                _REQUIRES_GRAD.__set__(twin, param.requires_grad)

"""What autograd keeps on its nodes and on leaves."""

from typing import Any

import torch
from torch import Tensor

Hooks = dict[int, Any]

# Autograd numbers its nodes in each thread, in the order that it makes them. torch 2.0 has no way
# to read the numbers, so there every call seems to make no node.
next_number = getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)


def number(node: Any) -> int:
    return node._sequence_nr()


def base_node(tensor: Tensor) -> Any:
    """The node that made the tensor of which this is a view, or None."""
    return None if tensor._base is None else tensor._base.grad_fn


def multiplies_by_zero(node: Any) -> bool:
    """As in `0 * param.mean()`, with which a loss marks a parameter as used."""
    other = getattr(node, "_saved_other", None)
    return isinstance(other, Tensor) and other.is_cpu and not other.ndim and other.item() == 0


def grad_hooks(leaf: Tensor) -> Hooks | None:
    """The live table of `register_hook`."""
    return leaf._backward_hooks


def post_accumulate_hooks(leaf: Tensor) -> Hooks | None:
    """The live table of `register_post_accumulate_grad_hook`."""
    return getattr(leaf, "_post_accumulate_grad_hooks", None)


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or post_accumulate_hooks(leaf)) or steps_in_backward(leaf)


def steps_in_backward(leaf: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has hooked its node."""
    return hasattr(leaf, "_in_backward_optimizers")


def needs_engine(hook: Any) -> bool:
    """`register_multi_grad_hook` asks the running pass what it will compute. It changes nothing."""
    return "register_multi_grad_hook" in getattr(hook, "__qualname__", "")


def share_hooks(source: Any, target: Any) -> None:
    """The handles of hooks on `source` then remove them from `target` too."""
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if post_accumulate_hooks(source):
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks

"""Reading the private state of autograd's nodes and of leaf tensors."""

from typing import Any

import torch
from torch import Tensor

Hooks = dict[int, Any]  # by the id of each hook's handle

# The number that autograd will give to the next node that this thread makes. torch 2.0 has no way
# to read it, so there every call seems to make no node.
next_number = getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)


def number(node: Any) -> int:
    """The number that `node` was given when it was made: see `next_number`."""
    return node._sequence_nr()


def running_node() -> Any:
    """The node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def running_pass() -> int:
    """The id of the backward pass that this thread is in. A nested pass has its own."""
    return torch._C._current_graph_task_id()


def grad_scaler() -> Any:
    """The class `GradScaler`, which torch 2.3 moved out of `torch.cuda`."""
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def base_node(tensor: Tensor) -> Any:
    """The `grad_fn` of the tensor that `tensor` is a view of, or None."""
    return None if tensor._base is None else tensor._base.grad_fn


def multiplies_by_zero(node: Any) -> bool:
    """Whether the other factor of a `Mul` node is a constant 0, as in `0 * param.mean()`, with
    which a loss marks a parameter as used."""
    other = getattr(node, "_saved_other", None)
    return isinstance(other, Tensor) and other.is_cpu and not other.ndim and other.item() == 0


def grad_hooks(leaf: Tensor) -> Hooks | None:
    """The dict that `register_hook` adds to, and not a copy."""
    return leaf._backward_hooks


def post_accumulate_hooks(leaf: Tensor) -> Hooks | None:
    """The dict that `register_post_accumulate_grad_hook` adds to, and not a copy."""
    return getattr(leaf, "_post_accumulate_grad_hooks", None)


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or post_accumulate_hooks(leaf)) or steps_in_backward(leaf)


def steps_in_backward(leaf: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` was applied to `leaf`."""
    return hasattr(leaf, "_in_backward_optimizers")


def needs_engine(hook: Any) -> bool:
    """Whether `hook` can run only inside a backward pass. Those of `register_multi_grad_hook` ask
    the running pass what it will compute. They change no gradient."""
    return "register_multi_grad_hook" in getattr(hook, "__qualname__", "")


def share_hooks(source: Any, target: Any) -> None:
    """Give `target` the very dicts of hooks that `source` has, so that a handle removes its hook
    from both."""
    if source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if post_accumulate_hooks(source):
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks

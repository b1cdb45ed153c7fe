"""Logits that are computed only if someone reads them.

The head returns a `Logits`, a tensor subclass that holds a formula and no data. What models do
between the head and the loss (scaling, capping, casting, shifting, flattening) extends the formula,
and `F.cross_entropy` evaluates it chunk by chunk. Any other use computes the full tensor, with its
autograd graph, and goes on with that. So the model's own code still decides what the loss is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import compiler, subclasses, tensors, watching
from ..errors import FsdpFixError
from . import formulas, loss
from .formulas import Call, Formula, Rows
from .function import Compiler

# The operations that extend a formula.
_POINTWISE = """add sub mul div neg tanh sigmoid float bfloat16 half to contiguous __add__ __radd__
    __sub__ __mul__ __rmul__ __truediv__ __neg__"""
_RESHAPING = "view", "reshape", "flatten", "__getitem__"


@dataclass
class _State:
    """What one `Logits` stands for."""

    formula: Formula
    like: Tensor  # on the meta device, with the strides that the real tensor would have
    code: Compiler | None
    # If these logits are a view of others: those, and the function that takes the view.
    view_of: tuple["_State", Callable[[Tensor], Tensor]] | None = None
    computed: Tensor | None = None  # the real tensor, once someone has read it
    node: Any = None  # the `grad_fn` that `computed` began with
    bypassed: bool = False  # the formula was reused, so a gradient may not pass through this tensor

    def __post_init__(self) -> None:
        self.inputs = formulas.tensors_in(self.formula)
        self.versions = list(map(watching.version, self.inputs))
        self.saved_tensors_hook = compiler.saved_tensors_hook()
        self.requires_grad = torch.is_grad_enabled() and any(t.requires_grad for t in self.inputs)

    @property
    def is_pending(self) -> bool:
        """Whether the formula still describes the logits. Once they are computed, or the logits
        that they are a view of, they may have been changed in place."""
        return self.computed is None and (self.view_of is None or self.view_of[0].is_pending)

    @property
    def is_extensible(self) -> bool:
        """Whether an operation may extend the formula here. Under `no_grad` or inside another
        checkpoint, the longer formula would not get the gradients of the real operation."""
        loses_grad = self.requires_grad and not torch.is_grad_enabled()
        is_recomputed = compiler.saved_tensors_hook() is not self.saved_tensors_hook
        return self.is_pending and not (loses_grad or is_recomputed)

    def bypass(self) -> Formula:
        """Return the formula for use in another result, whose gradient will go to the inputs
        without passing through these logits."""
        self.require_same_inputs()
        self.bypassed = True
        if self.view_of is not None:
            self.view_of[0].bypass()
        return self.formula

    def require_same_inputs(self) -> None:
        if self.versions != list(map(watching.version, self.inputs)):
            raise FsdpFixError(
                "The logits were used after the head's input was changed in place, and `compile` "
                "computes them only when they are used. Take logits.clone() before the change."
            )

    def compute(self) -> Tensor:
        """The real tensor, which is computed on the first call."""
        if self.computed is not None:
            return self.computed
        self.require_same_inputs()
        with (
            torch.inference_mode(self.inputs[0].is_inference()),
            torch.set_grad_enabled(self.requires_grad),
            # Save tensors in the ordinary way. A checkpoint around the reader could not recompute
            # them, since the logits are computed only once.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            if self.view_of is None:
                self.computed = formulas.evaluate_plainly(self.formula)
            else:
                self.computed = self.view_of[1](self.view_of[0].compute())
        self.node = self.computed.grad_fn
        return self.computed


class Logits(Tensor):
    state: _State

    @classmethod
    @tensors.eager
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, subclasses.function_name(func)
        state = args[0].state if args and type(args[0]) is cls else None
        if state and state.is_pending and subclasses.reads_no_values(name):
            return subclasses.call_plainly(func, *args, **kwargs)
        is_extensible = state and state.is_extensible
        if is_extensible and (result := _without_computing(func, name, args, kwargs)) is not None:
            return result
        if any(type(arg) is cls and arg.state.bypassed for arg in _asked(func, args, kwargs)):
            raise FsdpFixError(
                "The gradient of the logits was asked for, and `compile` computes the loss in "
                "chunks without going through them. Call the model without labels, and compute the "
                "loss from its logits."
            )
        return func(*_computed(args), **_computed(kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by callers in C++, whose call autograd has recorded already."""
        with torch.no_grad():
            return func(*_computed(args), **_computed(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.state.compute().__reduce_ex__(protocol)

    def __hash__(self) -> int:
        return id(self)


class _Define(torch.autograd.Function):
    """Makes a `Logits` that has a `grad_fn`. Its backward runs only if the `Logits` was given to a
    custom autograd function, or to other code that bypasses `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, state: _State, *inputs: Tensor) -> Any:
        ctx.state, logits = state, compiler.without_data(Logits, state.like, inputs[0].device)
        logits.state = state
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        state = ctx.state
        if state.computed is not None and state.computed.grad_fn is not state.node:
            raise FsdpFixError(
                "The logits were changed in place and also given to a custom autograd function, "
                "which `compile` cannot follow. Use logits.clone() for both."
            )
        with torch.enable_grad():
            formula = formulas.mapped(state.formula, _as_leaf, weights=True)
            inputs = formulas.tensors_in(formula)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            grads = iter(torch.autograd.grad(formulas.evaluate_plainly(formula), wanted, grad))
        return None, *(next(grads) if tensor.requires_grad else None for tensor in inputs)


def _asked(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors whose own gradients this call asks for."""
    if func in (Tensor.register_hook, Tensor.retain_grad):
        return [args[0]]
    inputs = args[1] if func is torch.autograd.grad and len(args) > 1 else kwargs.get("inputs")
    return list(inputs) if isinstance(inputs, tuple | list) else [inputs]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _define(state: _State) -> Tensor:
    return _Define.apply(state, *state.inputs)


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_computed, value))
    if type(value) is dict:
        return {key: _computed(item) for key, item in value.items()}
    return value.state.compute() if type(value) is Logits else value


def of_linear(code: Compiler | None, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(hidden, weight, bias)` for a head, as a `Logits`."""
    formula: Formula
    if hidden.numel() <= weight.size(1) ** 2:  # the logits are no larger than the weight: keep them
        real = F.linear(hidden, weight, bias)
        formula, dtype = Call("clone", (Rows(real),)), real.dtype  # a reader may edit its clone
    else:  # the formula holds copies, since FSDP frees the weights and an optimizer changes them
        dtype = F.linear(
            hidden.new_empty(0, weight.size(1)), weight, bias
        ).dtype  # as autocast has it
        copies = (
            None if tensor is None else tensor.to(dtype, copy=True) for tensor in (weight, bias)
        )
        # The view adds a node inside the head's call. So backward enters that call on every rank,
        # whatever tokens the rank has.
        formula = Call("linear", (Rows(hidden.to(dtype).view_as(hidden)), *copies))
    like = torch.empty(*hidden.shape[:-1], len(weight), dtype=dtype, device="meta")
    return _define(_State(formula, like, code))


def _without_computing(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `func`, or None if it needs the real logits."""
    state: _State = args[0].state
    if func is F.cross_entropy:
        return _cross_entropy(state, *args[1:], **kwargs)
    if name == "to" and kwargs.keys() == {"dtype"}:
        args, kwargs = (*args, kwargs["dtype"]), {}
    if kwargs:
        return None
    if name in _RESHAPING:
        return _reshaped(state, func, args[1:])
    if name == "contiguous" and state.like.is_contiguous():
        return args[0]
    return _pointwise(func, name, args) if name in _POINTWISE.split() else None


def _pointwise(func: Any, name: str, args: Any) -> Tensor | None:
    """A `Logits` for an elementwise operation, or None if the formula cannot express it."""
    state: _State = args[0].state
    shape, operands = state.like.shape, list[Any]()
    for arg in args:
        if type(arg) is Logits:
            if not arg.state.is_extensible or arg.shape != shape:
                return None
            operands.append(arg.state.formula)
        elif isinstance(arg, Tensor):  # a scale or a bias: copy it, since FSDP may free it
            is_row = arg.shape == (1,) * (arg.ndim - 1) + shape[-1:] and arg.ndim <= len(shape)
            if name == "to" or not (is_row or arg.ndim == 0):
                return None
            operands.append(arg.reshape(arg.shape[-1:]).clone())
        else:
            operands.append(arg)
    # Run the operation on empty tensors, to learn the dtype and the device of its result.
    no_rows = [
        torch.empty(0, shape[-1], dtype=arg.dtype, device=arg.device)
        if type(arg) is Logits
        else operand
        for arg, operand in zip(args, operands, strict=True)
    ]
    result = func(*no_rows)
    if name != "contiguous" and result is no_rows[0]:
        return args[0]
    if result.device != args[0].device or not result.is_floating_point():
        return None
    like = torch.empty(shape, dtype=result.dtype, device="meta")
    for arg in filter(lambda arg: type(arg) is Logits, args):
        arg.state.bypass()
    return _define(_State(Call(name, tuple(operands)), like, state.code))


def _reshaped(state: _State, func: Any, args: Any) -> Tensor | None:
    """A `Logits` for a view, a reshape or an index, or None unless that keeps each token's row
    intact."""
    index = None
    if func.__name__ == "__getitem__":
        index = args[0] if isinstance(args[0], tuple) else args
        if not all(type(item) in (int, slice, type(...)) for item in index):
            return None
        reaches_rows = ... in index or len(index) == state.like.ndim
        if reaches_rows and index[-1] not in (..., slice(None)):
            return None
    like = func(state.like, *args)
    if like.ndim < 2 or like.size(-1) != state.like.size(-1) or like.dtype != state.like.dtype:
        return None

    def change(rows: Tensor) -> Tensor:
        return rows.reshape(*like.shape[:-1], rows.size(-1)) if index is None else rows[index]

    is_view = tensors.storage_key(like) == tensors.storage_key(state.like)
    view_of = (state, lambda full: func(full, *args)) if is_view else None
    state.require_same_inputs()
    formula = formulas.mapped(state.formula if is_view else state.bypass(), change, weights=False)
    return _define(_State(formula, like, state.code, view_of))


def _cross_entropy(
    state: _State,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """`F.cross_entropy` in chunks, or None for arguments that this does not support."""
    is_usual = reduction in ("mean", "sum", "none") and all(v is None for v in others.values())
    fits = target.shape == state.like.shape[:-1] and target.ndim == 1 and len(target) > 0
    if not (is_usual and fits and target.dtype == torch.int64):
        return None
    losses = loss.cross_entropy(state.code, state.bypass(), target, ignore_index, label_smoothing)
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses = losses / (target != ignore_index).sum()
    return losses if torch.is_autocast_enabled(target.device.type) else losses.to(state.like.dtype)

"""The ways into a sharded model.

FSDP2 gathers the root in a hook on the root. But `generate`, `forward_hydra`, `model.base_model()`
and `model.get_input_embeddings()(ids)` all go around that hook. So each of them is a door:
whichever is entered first begins the forward pass, and ends it on the way out.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..common.arguments import Arguments
from ..compat import modules, tensors
from ..distributed.order import refuse_sharded_draft
from ..errors import refuse_backward
from ..planning import Plan
from . import generation
from .group import Group
from .step import ATTRIBUTE, Step

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def install(step: Step, plan: Plan, *, reshards: bool) -> None:
    model = step.model
    spine, beside = modules.spine(model, [unit.name for unit in plan.units[1:]])
    units = {group.module: group for group in step.groups if group.module is not model}
    ends = _Ends(step, plan, reshards)
    for module in dict.fromkeys([*spine, *units, *beside]):
        _Door(step, ends, module, units.get(module), module in spine)
    for module in dict.fromkeys([*spine, *map(modules.peel, beside)]):
        for name in {*dir(type(module)), *vars(module)}:
            special = name == "generate" or (name.startswith("forward") and module in spine)
            if special and (name != "forward" or module is model):
                _wrap_method(step, ends, module, name)
    for module in spine:
        vars(module)[ATTRIBUTE] = step


class _Ends:
    """Keeps the embedding gathered until the first block, and the head after the last.

    Models read these weights without calling the layer (fused losses, a padding row), and call
    the embedding more often on some inputs than on others.
    """

    def __init__(self, step: Step, plan: Plan, reshards: bool) -> None:
        self._step, self._reshards = step, reshards
        kinds = [unit.kind for unit in plan.units]
        before_blocks = kinds[: kinds.index("block")] if "block" in kinds else []
        self._leading = step.by_kind["embedding"][: before_blocks.count("embedding")]

    def on_entry(self) -> None:
        for group in self._leading:
            self._step.show(group)

    def before_block(self) -> None:
        for group in self._step.by_kind["embedding"] if self._reshards else ():
            # transformers takes the first parameter's device for the model's.
            if not (group.offloaded and group in self._leading[:1]):
                group.reshard()

    def after_block(self, group: Group) -> None:
        if group is self._step.by_kind["block"][-1]:
            for head in self._step.by_kind["head"]:
                self._step.root.free_gather_buffer()
                self._step.show(head)


class _Door:
    """A pair of hooks on one module, which run FSDP2's own if the module is a unit."""

    def __init__(
        self, step: Step, ends: _Ends, module: nn.Module, group: Group | None, above_units: bool
    ) -> None:
        self._step, self._ends, self._group, self._above_units = step, ends, group, above_units
        self._block = step.block_numbers.get(module)
        self._depth = 0  # calls of this module inside the one that opened the pass
        self._calls: list[Arguments] = []
        before, after = tensors.eager(self._before), tensors.eager(self._after)
        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
        module.register_forward_hook(after, always_call=True)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        self._calls.append(call := Arguments(args, kwargs))
        if self._step.in_gathered:
            self._step.root.cast_inputs(module, call)
        else:
            self._enter(module, call)
        return call.args, call.kwargs

    def _enter(self, module: nn.Module, call: Arguments) -> None:
        step, group = self._step, self._group
        if step.opener is self:
            self._depth += 1
        elif not step.inside:
            self._depth = 0
            step.enter(self, call)
            if self._above_units:
                self._ends.on_entry()
        if self._block is not None:
            if step.opener is not None:
                self._ends.before_block()
            if self._block in step.anchors and torch.is_grad_enabled():
                call.args, call.kwargs = _anchor(call.args, call.kwargs)
        if group in step.direct:
            group.show()
            step.root.cast_inputs(module, call)
        elif group is not None:
            step.ran(group)
            step.root.begin_forward(module, call)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        step = self._step
        failed = output is None and sys.exc_info()[0] is not None
        if self._calls:  # or an earlier hook has raised
            self._calls.pop().write_back()
        if step.in_gathered:
            return step.root.cast_output(module, _forbid_backward(output))
        if self._group in step.direct:
            output = step.root.cast_output(module, output)
        elif self._group is not None and not failed:
            output = step.root.end_forward(module, output)
        if step.opener is not self:
            if self._group and self._block is not None and step.opener is not None and not failed:
                self._ends.after_block(self._group)
        elif self._depth:
            self._depth -= 1
        elif failed:
            step.abort()
        else:
            return step.leave(output)
        return output


def _anchor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Make a block's input require grad.

    Backward gathers each block that it reaches. Without this, a rank that used none of the
    block's adapters would stop short of it, and leave the others waiting.
    """
    floats: dict[Any, Tensor] = {
        key: value
        for key, value in (*enumerate(args), *kwargs.items())
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    if not floats or any(value.requires_grad for value in floats.values()):
        return args, kwargs
    key, value = next(iter(floats.items()))
    if value.is_inference():
        return args, kwargs
    # The clone lets the block change its input in place.
    value = value.detach().requires_grad_().clone()
    if isinstance(key, int):
        return (*args[:key], value, *args[key + 1 :]), kwargs
    return args, {**kwargs, key: value}


def _forbid_backward(output: Any) -> Any:
    values = output.values() if isinstance(output, dict) else output
    for value in values if isinstance(output, dict | list | tuple) else [output]:
        if isinstance(value, Tensor) and value.grad_fn is not None:
            value.register_hook(refuse_backward)
    return output


def _wrap_method(step: Step, ends: _Ends, module: nn.Module, name: str) -> None:
    own = vars(module).get(name)
    template = inspect.getattr_static(module, name)
    if not (
        inspect.isroutine(own) or isinstance(own, functools.partial) or inspect.isfunction(template)
    ):
        return

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, so that a later patch of the class still counts.
        target = own or functools.partial(getattr(type(self), name), self)
        if name == "generate":
            refuse_sharded_draft(kwargs, step.ranks)
        if step.inside and name != "generate":
            return _abort_if_interrupted(step, target, args, kwargs)
        if step.in_gathered:
            return _run_gathered(step, target, Arguments(args, kwargs))
        return run(self, target, Arguments(args, kwargs))

    @tensors.eager
    def begin(given: Arguments) -> None:
        step.enter(call, given, trains=name != "generate")
        ends.on_entry()

    def run(self: nn.Module, target: Callable[..., Any], given: Arguments) -> Any:
        opens = not step.inside
        try:
            if opens:
                begin(given)
            with (
                generation.in_step(step, self, given.kwargs, opens)
                if name == "generate"
                else nullcontext()
            ):
                output = target(*given.args, **given.kwargs)
        except BaseException:
            if opens:
                step.abort()
            raise
        finally:
            given.write_back()
        return tensors.eager(step.leave)(output) if opens else output

    if own is None or hasattr(own, "__func__"):
        # Trainer and generate read the signature.
        functools.update_wrapper(call, getattr(template, "__func__", template))
        vars(module)[name] = MethodType(call, module)
    else:
        vars(module)[name] = functools.update_wrapper(functools.partial(call, module), own)


def _run_gathered(step: Step, target: Callable[..., Any], given: Arguments) -> Any:
    check, step.check_copies = step.check_copies, None
    try:
        if check:  # the outermost call
            check()
            if any(group.offloaded for group in step.groups):
                given.move(step.ranks.device)  # outside the block, `model.device` is the CPU
        return target(*given.args, **given.kwargs)
    finally:
        step.check_copies = check
        given.write_back()


def _abort_if_interrupted(step: Step, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return target(*args, **kwargs)
    except (KeyboardInterrupt, SystemExit):  # torch runs no hook for these
        if step.opener is not None:
            step.abort()
        raise

"""The forward hooks and wrapped methods that begin and end a forward pass.

FSDP2 unshards the root in a hook on the root. But `generate`, `forward_hydra`,
`model.base_model()` and `model.get_input_embeddings()(ids)` all go around that hook. So each is
hooked too. Whichever is called first is the forward root: it begins the pass, and ends it.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import autograd, modules, tensors
from ..distributed.order import refuse_sharded_draft
from ..engine import backward, calls, generating, methods
from ..engine.arguments import Arguments
from ..planning import Plan
from . import gathering, generation
from .param_group import ParamGroup
from .phases import Phase
from .requests import MADE_TO_REQUIRE_GRAD
from .runtime import ATTRIBUTE, Runtime

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def install(step: Runtime, plan: Plan, *, reshards: bool) -> None:
    model = step.model
    above, beside = modules.above_and_beside(model, [unit.name for unit in plan.units[1:]])
    ends = _EmbeddingAndHead(step, plan, reshards)
    for module in dict.fromkeys([*above, *step.by_module, *beside]):
        _ForwardHooks(step, ends, module, module in above)
    for module in dict.fromkeys([*above, *map(modules.peel, beside)]):
        for name in {*dir(type(module)), *vars(module)}:
            special = name in generating.METHODS or (name.startswith("forward") and module in above)
            if special and (name != "forward" or module is model):
                methods.wrap(module, name, partial(_call_method, step, ends, name))
    hooks = _ForwardHooks.pre_hook, _ForwardHooks.hook, _ForwardHooks.needs_nothing
    for function in *hooks, _call_method, Arguments.run, vars(model).get("forward"):
        if hasattr(function, "__code__"):  # each would be one more graph break
            tensors.never_compile(function)
    for module in above:
        vars(module)[ATTRIBUTE] = step


class _EmbeddingAndHead:
    """Keeps the embedding unsharded until the first block, and the head after the last.

    Models read these weights without calling the layer (fused losses, a padding row), and call
    the embedding more often on some inputs than on others.
    """

    def __init__(self, step: Runtime, plan: Plan, reshards: bool) -> None:
        self._step, self._reshards = step, reshards
        kinds = [unit.kind for unit in plan.units]
        before_blocks = kinds[: kinds.index("block")] if "block" in kinds else []
        self._leading = step.by_kind["embedding"][: before_blocks.count("embedding")]
        names = [unit.name for unit in plan.units if unit.kind == "head"]
        above = (modules.above(step.model, [name]) for name in names)
        self._above = dict(zip(step.by_kind["head"], above, strict=True))
        self._ahead: dict[nn.Module, list[ParamGroup]] = {}  # the heads, by forward root
        self._root = step.model
        self.own_hooks: set[int] = set()

    def begin_forward(self, root: nn.Module) -> None:
        """`root` is the module that is called, and has blocks in it."""
        self._root = root
        if root not in self._ahead:
            heads = [head for head, above in self._above.items() if root in above]
            may_read_all = len(heads) < len(self._above) and self._any_rank_has_hooks(root)
            self._ahead[root] = list(self._above) if may_read_all else heads
        for group in self._leading:
            self._step.unshard(group)

    def _any_rank_has_hooks(self, root: nn.Module) -> bool:
        """A call of the backbone alone could read the head only from a hook after the blocks."""
        blocks = self._step.block_numbers
        later = [*modules.walk(root, skipping=blocks), *list(blocks)[-1:]]
        found = any(modules.forward_hooks(module) - self.own_hooks for module in later)
        return bool(self._step.ranks.shards().maximum([found])[0])

    def before_block(self) -> None:
        for group in self._step.by_kind["embedding"] if self._reshards else ():
            if group.is_sharded:
                continue
            stays = (
                group.in_compiled or group.stays_after_forward or not group.reshards_after_backward
            )
            # transformers takes the first parameter's device for the model's.
            if not (stays or (group.offloaded and group in self._leading[:1])):
                group.reshard()

    def prefetch_heads(self, group: ParamGroup | None) -> None:
        order = self._step.order
        if group is self._step.by_kind["block"][-1] and not (order.is_joining or order.debug):
            for head in self._ahead.get(self._root, self._above):
                head.prefetch()

    def after_block(self, group: ParamGroup | None) -> None:
        if group is self._step.by_kind["block"][-1]:
            for head in self._ahead.get(self._root, self._above):
                self._step.root_state.free_all_gather_buffer()
                self._step.unshard(head)


class _ForwardHooks:
    """A pair of hooks on one module, which run FSDP2's own if the module is a unit."""

    def __init__(
        self, step: Runtime, ends: _EmbeddingAndHead, module: nn.Module, above: bool
    ) -> None:
        self._step, self._ends, self._above_units = step, ends, above
        self._group = None if module is step.model else step.by_module.get(module)
        self._block = step.block_numbers.get(module)
        self._depth = 0  # calls of this module inside the one that began the pass
        self._calls: list[tuple[Arguments, int, int]] = []  # see `_end_call`
        before, after = tensors.eager(self._before), tensors.eager(self._after)
        self._eager_before, self._eager_after = before, after
        always = module is step.model or self._block is not None
        pre_hook, hook = (before, after) if always else (self.pre_hook, self.hook)
        first = module.register_forward_pre_hook(pre_hook, prepend=True, with_kwargs=True)
        ends.own_hooks |= {first.id, module.register_forward_hook(hook, always_call=True).id}
        if self._group is not None or module is step.model:
            step.root_state.around_forward_methods(module, self._before_method, after)

    def __deepcopy__(self, memo: Any) -> "_ForwardHooks":
        return self  # as `Runtime` does

    # torch.compile traces these two, so a call that they leave alone is no graph break.

    def pre_hook(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:
        if self._step.is_nested and not self._calls and self.needs_nothing(args, kwargs):
            return None
        return self._eager_before(module, args, kwargs)

    def hook(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._eager_after(module, args, output) if self._calls else None

    def needs_nothing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A compiled model uses the embedding and the head as it does when it only reads them."""
        if self._group is None:
            return True
        if not tensors.is_compiling():
            return False
        casts = self._step.root_state.casts_any((*args, *kwargs.values()))
        if casts or not self._group.is_unsharded:
            return False
        self._group.in_compiled = True  # for good: another rank may run this call eagerly
        return True

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        self._calls.append((call := Arguments(args, kwargs), first := autograd.next_number(), 0))
        if self._step.in_gathered:
            self._step.replicated.use_casts(fresh=True)
            self._step.root_state.cast_inputs(module, call)
        else:
            self._enter(module, call)
            self._calls[-1] = call, first, self._step.calls.begin(call)
        return call.args, call.kwargs

    def _before_method(self, *arguments: Any) -> Inputs:
        """For `register_fsdp_forward_method`, whose wrapper calls nothing if the method raises."""
        begins = not self._step.in_pass
        inputs = tensors.eager(self._before)(*arguments)
        if begins and self._step.forward and (frame := inspect.currentframe()):
            self._step.forward.frame, self._step.is_nested = frame.f_back, False
        return inputs

    def _enter(self, module: nn.Module, call: Arguments) -> None:
        step, group = self._step, self._group
        if not step.in_pass:
            self._depth = 0
            del self._calls[:-1]
            is_part = not self._above_units and self._block is None
            step.begin_forward(self, call, part=module if is_part else None)
            if self._above_units:
                self._ends.begin_forward(module)
        elif step.forward and step.forward.root is self:
            self._depth += 1
        else:
            step.enter(module)
        if self._block is not None:
            if step.forward:
                self._ends.before_block()
            if self._block in step.require_input_grad and torch.is_grad_enabled():
                call.args, call.kwargs = _require_input_grad(call.args, call.kwargs)
        if group is not None:
            step.schedule.before_forward(group, call)
        if self._block is not None and step.forward:
            self._ends.prefetch_heads(group)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        step = self._step
        failed = output is None and sys.exc_info()[0] is not None
        if self._calls:  # or an earlier hook has raised
            call, first, start = self._calls.pop()
            call.write_back()
            if step.in_gathered:
                step.replicated.restore()
            elif self._group is not None and not failed:
                output = self._end_call(self._group, call, first, start, output)
        if step.in_gathered:
            backward.forbid(output)
            return step.root_state.cast_output(module, output)
        if step.forward is None:
            return output
        if step.forward.root is not self:
            if self._block is not None and not failed:
                self._ends.after_block(self._group)
        elif self._depth:
            self._depth -= 1
        elif failed:
            step.abort_forward()
        else:
            return step.end_forward(output)
        return output

    def _end_call(
        self, group: ParamGroup, call: Arguments, first: int, start: int, output: Any
    ) -> Any:
        """The number of autograd's next node was `first` before the inputs were hooked, and
        `start` after. A unit may return a hooked input as it is."""
        step = self._step
        if step.phase is Phase.FORWARD:
            kind = "end" if self._block is None else "block"
            hidden = calls.hides_tensors(output, call)
            step.calls.add(kind, start, step.schedule.backward_hook(group), hidden)
        return step.schedule.after_forward(group, output, first)


def _require_input_grad(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Make a block's input require grad.

    Backward all-gathers each block that it reaches. Without this, a rank that used none of the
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
    leaf = value.detach().requires_grad_()
    vars(leaf)[MADE_TO_REQUIRE_GRAD] = True
    value = leaf.clone()
    if isinstance(key, int):
        return (*args[:key], value, *args[key + 1 :]), kwargs
    return args, {**kwargs, key: value}


def _call_method(
    step: Runtime,
    ends: _EmbeddingAndHead,
    name: str,
    module: nn.Module,
    method: Callable[..., Any],
    call: Arguments,
) -> Any:
    if generates := name in generating.METHODS:
        refuse_sharded_draft(call.kwargs, step.ranks)
    if step.in_gathered:
        if name == "generate" and step.layout.exchanges_tokens:
            generation.sync_ranks(step, module, call.kwargs)
        return gathering.run(step, method, call)
    is_root = not step.in_pass
    try:
        if is_root:
            tensors.eager(_begin_forward)(step, ends, module, call, generates)
        with generation.in_step(step, module, name, call, is_root) if generates else nullcontext():
            output = call.run(method)
    except BaseException as error:
        # torch runs no forward hook for a KeyboardInterrupt or a SystemExit.
        if is_root or (step.forward and not generates and not isinstance(error, Exception)):
            step.abort_forward()
        raise
    return tensors.eager(step.end_forward)(output) if is_root else output


def _begin_forward(
    step: Runtime, ends: _EmbeddingAndHead, module: nn.Module, call: Arguments, generates: bool
) -> None:
    step.begin_forward(call, call, trains=not generates)
    ends.begin_forward(step.model if generates else module)

"""The forward hooks and wrapped methods that begin and end a forward pass.

FSDP2 unshards the root in a hook on the root. But `generate`, `forward_hydra`,
`model.base_model()` and `model.get_input_embeddings()(ids)` all go around that hook. So each is
hooked too. Whichever is called first is the forward root: it begins the pass, and ends it.
"""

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
from .group import ParamGroup
from .listener import MADE_TO_REQUIRE_GRAD
from .phases import Phase
from .runtime import ATTRIBUTE, Runtime

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def install(runtime: Runtime, plan: Plan, *, reshards: bool) -> None:
    """Hook each unit, each module `above` the units, and their other children, `beside`."""
    model = runtime.units.model
    above, beside = modules.above_and_beside(model, [unit.name for unit in plan.units[1:]])
    ends = _EmbeddingAndHead(runtime, plan, reshards)
    for module in dict.fromkeys([*above, *runtime.units.by_module, *beside]):
        _ForwardHooks(runtime, ends, module, module in above)
    for module in dict.fromkeys([*above, *map(modules.peel, beside)]):
        for name in {*dir(type(module)), *vars(module)}:
            special = name in generating.METHODS or (name.startswith("forward") and module in above)
            if special and (name != "forward" or module is model):
                methods.wrap(module, name, partial(_call_method, runtime, ends, name))
    hooks = _ForwardHooks.pre_hook, _ForwardHooks.hook, _ForwardHooks.needs_nothing
    for function in *hooks, _call_method, Arguments.run, vars(model).get("forward"):
        if hasattr(function, "__code__"):  # each would be one more graph break
            tensors.never_compile(function)
    for module in dict.fromkeys([model, *above]):
        vars(module)[ATTRIBUTE] = runtime


class _EmbeddingAndHead:
    """Keeps the embedding unsharded until the first block, and the head after the last.

    Models read these weights without calling the layer (fused losses, a padding row), and call
    the embedding more often on some inputs than on others.
    """

    def __init__(self, runtime: Runtime, plan: Plan, reshards: bool) -> None:
        self._runtime, self._units, self._reshards = runtime, runtime.units, reshards
        kinds = [unit.kind for unit in plan.units]
        before_blocks = kinds[: kinds.index("block")] if "block" in kinds else []
        # The embeddings that come before the first block, and the modules above each head.
        self._leading = runtime.units.embeddings[: before_blocks.count("embedding")]
        names = [unit.name for unit in plan.units if unit.kind == "head"]
        above = (modules.above(runtime.units.model, [name]) for name in names)
        self._above = dict(zip(runtime.units.heads, above, strict=True))
        self._ahead: dict[nn.Module, list[ParamGroup]] = {}  # heads to unshard, by forward root
        self._root = runtime.units.model
        self.own_hooks: set[int] = set()

    def begin_forward(self, root: nn.Module) -> None:
        """`root` is the module that is called, and has blocks in it."""
        self._root = root
        if root not in self._ahead:
            heads = [head for head, above in self._above.items() if root in above]
            may_read_all = len(heads) < len(self._above) and self._any_rank_has_hooks(root)
            self._ahead[root] = list(self._above) if may_read_all else heads
        for group in self._leading:
            self._runtime.forward.unshard_uncalled(group)

    def _any_rank_has_hooks(self, root: nn.Module) -> bool:
        """Whether a call of the backbone alone could read a head, from a hook after the blocks."""
        blocks = self._units.block_numbers
        later = [*modules.walk(root, skipping=blocks), *list(blocks)[-1:]]
        found = any(modules.forward_hooks(module) - self.own_hooks for module in later)
        return bool(self._runtime.ranks.shards().maximum([found])[0])

    def before_block(self) -> None:
        for group in self._units.embeddings if self._reshards else ():
            if group.is_sharded:
                continue
            holds = group.holds
            stays = holds.compiled or holds.user_after_forward or not group.reshards_after_backward
            # transformers takes the first parameter's device for the model's.
            stays |= group.offloaded and group in self._leading[:1]
            if not (stays or self._runtime.generation_weights.keeps(group)):
                group.reshard()

    def prefetch_heads(self, group: ParamGroup | None) -> None:
        order = self._units.order
        if group is self._units.blocks[-1] and not (order.is_joining or order.debug):
            for head in self._ahead.get(self._root, self._above):
                head.prefetch()

    def after_block(self, group: ParamGroup | None) -> None:
        if group is self._units.blocks[-1]:
            for head in self._ahead.get(self._root, self._above):
                self._runtime.root_state.free_all_gather_buffer()
                self._runtime.forward.unshard_uncalled(head)


class _ForwardHooks:
    """A pair of hooks on one module, which run FSDP2's own if the module is a unit."""

    def __init__(
        self, runtime: Runtime, ends: _EmbeddingAndHead, module: nn.Module, above: bool
    ) -> None:
        self._runtime, self._units, self._state = runtime, runtime.units, runtime.state
        self._ends, self._above_units = ends, above
        self._group = None if module is runtime.units.model else runtime.units.by_module.get(module)
        self._block = runtime.units.block_numbers.get(module)
        self._depth = 0  # calls of this module inside the one that began the pass
        self._calls: list[tuple[Arguments, int, int]] = []  # those running; see `_end_call`
        before, after = tensors.eager(self._before), tensors.eager(self._after)
        self._eager_before, self._eager_after = before, after
        always = module is runtime.units.model or self._block is not None
        pre_hook, hook = (before, after) if always else (self.pre_hook, self.hook)
        first = module.register_forward_pre_hook(pre_hook, prepend=True, with_kwargs=True)
        ends.own_hooks |= {first.id, module.register_forward_hook(hook, always_call=True).id}
        if self._group is not None or module is runtime.units.model:
            runtime.root_state.around_forward_methods(module, self._before_method, after)

    def __deepcopy__(self, memo: Any) -> "_ForwardHooks":
        return self  # as `Runtime` does

    # torch.compile traces these two, so a call that they leave alone is no graph break.

    def pre_hook(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:
        if self._state.root_is_unsharded and not self._calls and self.needs_nothing(args, kwargs):
            return None
        return self._eager_before(module, args, kwargs)

    def hook(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._eager_after(module, args, output) if self._calls else None

    def needs_nothing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a call inside a pass can skip the hooks. Under `torch.compile`, so can that of an
        embedding or a head that is already unsharded, which then stays so through backward."""
        if self._group is None:
            return True
        if not tensors.is_compiling():
            return False
        casts = self._runtime.root_state.casts_any((*args, *kwargs.values()))
        if casts or not self._group.is_unsharded:
            return False
        self._group.holds.compiled = True  # never cleared: ranks may compile unevenly
        return True

    def _before(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        generates: bool = False,
    ) -> Inputs:
        self._calls.append((call := Arguments(args, kwargs), first := autograd.next_number(), 0))
        if self._state.in_gathered:
            self._units.replicated.use_casts(fresh=True)
            self._runtime.root_state.require_values()
            self._runtime.root_state.cast_inputs(module, call)
        else:
            self._enter(module, call, generates)
            self._calls[-1] = call, first, self._runtime.forward.calls.begin(call)
        return call.args, call.kwargs

    def _before_method(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs:
        """For `register_fsdp_forward_method`, which Trainer applies to `generate`.

        torch's wrapper does not say which method it wraps, and calls nothing if that raises. Its
        frame tells both.
        """
        begins, wrapper = not self._state.in_pass, sys._getframe(1)  # noqa: SLF001
        name = getattr(wrapper.f_locals.get("orig_method"), "__name__", None)
        inputs = tensors.eager(self._before)(module, args, kwargs, name in generating.METHODS)
        if begins and self._state.forward:
            self._state.forward.unguarded = wrapper, self._runtime.forward.abort
            self._state.root_is_unsharded = False  # so that every hook looks at `in_pass`
        return inputs

    def _enter(self, module: nn.Module, call: Arguments, generates: bool) -> None:
        runtime, group = self._runtime, self._group
        if not self._state.in_pass:
            self._depth = 0
            del self._calls[:-1]
            has_blocks = self._above_units or self._block is not None
            runtime.forward.begin(
                self, call, generates=generates, submodule=None if has_blocks else module
            )
            if self._above_units:
                self._ends.begin_forward(module)
        elif self._state.forward and self._state.forward.root is self:
            self._depth += 1
        else:
            runtime.forward.enter(module)
        if self._block is not None:
            if self._state.forward:
                runtime.generation_weights.before_block(self._units.blocks[self._block])
                self._ends.before_block()
            if self._block in runtime.forward.require_input_grad and torch.is_grad_enabled():
                call.args, call.kwargs = _require_input_grad(call.args, call.kwargs)
        if group is not None:
            runtime.unit_calls.before_forward(group, call)
        if self._block is not None and self._state.forward:
            self._ends.prefetch_heads(group)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        runtime = self._runtime
        failed = output is None and sys.exc_info()[0] is not None
        if self._calls:  # it is empty if an earlier pre-hook raised
            call, first, start = self._calls.pop()
            call.write_back()
            if self._state.in_gathered:
                self._units.replicated.restore()
            elif self._group is not None and not failed:
                output = self._end_call(self._group, call, first, start, output)
        if self._state.in_gathered:
            backward.forbid(output)
            return runtime.root_state.cast_output(module, output)
        if self._state.forward is None:
            return output
        if self._state.forward.root is not self:
            if self._block is not None and not failed:
                self._ends.after_block(self._group)
        elif self._depth:
            self._depth -= 1
        elif failed:
            runtime.forward.abort()
        else:
            return runtime.forward.end(output)
        return output

    def _end_call(
        self, group: ParamGroup, call: Arguments, first: int, start: int, output: Any
    ) -> Any:
        """The number of autograd's next node was `first` before the inputs were hooked, and
        `start` after. A unit may return a hooked input as it is."""
        runtime = self._runtime
        if self._state.phase is Phase.FORWARD:
            kind = "end" if self._block is None else "block"
            hidden = calls.hides_tensors(output, call)
            runtime.forward.calls.add(kind, start, runtime.unit_calls.backward_hook(group), hidden)
        return runtime.unit_calls.after_forward(group, output, first)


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
    runtime: Runtime,
    ends: _EmbeddingAndHead,
    name: str,
    module: nn.Module,
    method: Callable[..., Any],
    call: Arguments,
) -> Any:
    if generates := name in generating.METHODS:
        refuse_sharded_draft(call.kwargs, runtime.ranks)
    if runtime.state.in_gathered:
        if name == "generate" and runtime.mesh_info.exchanges_tokens:
            generation.sync_ranks(runtime.units, module, call.kwargs)
        return gathering.run(runtime, method, call)
    is_root = not runtime.state.in_pass
    try:
        if is_root:
            tensors.eager(_begin_forward)(runtime, ends, module, call, generates)
        if generates:
            output = _generate(runtime, name, module, method, call, is_root)
        else:
            output = call.run(method)
    except BaseException as error:
        # torch runs no forward hook for a KeyboardInterrupt or a SystemExit.
        if is_root or (
            runtime.state.forward and not generates and not isinstance(error, Exception)
        ):
            runtime.forward.abort()
        raise
    return tensors.eager(runtime.forward.end)(output) if is_root else output


def _generate(
    runtime: Runtime, name: str, module: nn.Module, method: Any, call: Arguments, is_root: bool
) -> Any:
    # `generate_batch` gives nearly all the free memory to its cache.
    forward = runtime.state.forward if name != generating.IN_THREAD else None
    with (
        runtime.auto.unmeasured() if runtime.auto else nullcontext(),
        runtime.generation_weights.during_call(module, call, forward.generates)
        if forward
        else nullcontext(),
        generation.in_step(runtime.units, module, name, call, is_root),
    ):
        return call.run(method)


def _begin_forward(
    runtime: Runtime, ends: _EmbeddingAndHead, module: nn.Module, call: Arguments, generates: bool
) -> None:
    runtime.forward.begin(call, call, trains=not generates, generates=generates)
    ends.begin_forward(runtime.units.model if generates else module)

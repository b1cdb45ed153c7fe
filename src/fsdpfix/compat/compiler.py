"""`torch.compile` with the settings that FSDP's modules need, across torch versions."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..errors import FsdpFixError

_C: Any = torch._C

_DYNAMO = {
    # By default dynamo notices neither a hook that is added later nor a change to FSDP's modules.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    # transformers' attention sets a context variable, which no checkpoint could otherwise hold.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "specialize_float": True,  # or each would be a tensor on the CPU
    "suppress_errors": False,
    "recompile_limit": 32,
    "cache_size_limit": 32,  # its name in torch 2.6
}
_AUTOGRAD = {
    "donated_buffer": False,  # it rules out `retain_graph=True`
    "force_non_lazy_backward_lowering": True,  # so that it fails while eager can still take over
}


def require() -> None:
    if not hasattr(torch.compiler, "set_stance"):
        raise FsdpFixError(
            f"compile needs torch 2.6 or later, and this is {torch.__version__}. Upgrade torch, or "
            "leave it out."
        )


def _settings(module: str, wanted: dict[str, Any]) -> AbstractContextManager[Any]:
    config = importlib.import_module(module)
    return config.patch({key: value for key, value in wanted.items() if hasattr(config, key)})


def backend_for(device: torch.device, cuda_graphs: bool) -> Callable[..., Any]:
    """Inductor, or on a device that it has no code for, the traced graphs as they are."""
    codegen = importlib.import_module("torch._inductor.codegen.common")
    codegen.init_backend_registration()
    if codegen.get_scheduling_for_device(device.type) is None:
        return importlib.import_module("torch._dynamo").lookup_backend("aot_eager")
    return torch._TorchCompileInductorWrapper(
        "reduce-overhead" if cuda_graphs else None, None, None
    )


class NotCompiled(Exception):
    """dynamo had no code for a call, and was not allowed to make any."""


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise NotCompiled
    return function(*args, **kwargs)


def compiled_call(
    device: torch.device, dynamic: bool, cuda_graphs: bool, wrap: Callable[..., Any]
) -> Callable[..., Any]:
    """A compiled `_call`, with a cache of its own. Before it has run anything, it raises one of
    `failures()` if the function does not fit in one graph, or `NotCompiled` if dynamo is off.

    `wrap` is given each of dynamo's graphs, its inputs and a function that compiles it, and
    returns what is to run.
    """
    backend = backend_for(device, cuda_graphs)

    def compile_graph(graph: Any, inputs: Any) -> Any:
        _refuse_hidden_writes(graph, inputs)
        with _settings("torch._functorch.config", _AUTOGRAD):
            return wrap(graph, inputs, lambda: backend(graph, inputs))

    own = FunctionType(_call.__code__.replace(), globals())  # dynamo caches by the code object
    compiling = torch.compile(own, backend=compile_graph, dynamic=dynamic, fullgraph=True)
    from_cache = importlib.import_module("torch._dynamo").run(own)

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with suppress(NotCompiled):  # changing the settings takes longer than a small block
            return from_cache(function, args, kwargs)
        with _settings("torch._dynamo.config", _DYNAMO):
            return compiling(function, args, kwargs)

    return call


def _refuse_hidden_writes(graph: Any, inputs: Any) -> None:
    """FSDP must carry a write to a weight over to its shard, and would not notice a compiled one.

    Reading a frozen weight's `.data` is common, as in bitsandbytes.
    """
    fakes = importlib.import_module("torch._subclasses")
    for node, real in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(weight := node.meta.get("example_value"), nn.Parameter):
            uses = {getattr(user.target, "__name__", user.target) for user in node.users}
            aliases = [user.meta["example_value"] for user in node.users if _takes_data(user)]
            # Making a fake of a slice of a storage counts as a write too.
            before = weight._version and fakes.FakeTensorMode().from_tensor(real)._version
            if weight._version > before or "set_" in uses or any(a._version for a in aliases):
                raise NotImplementedError("it writes to a weight")
            if weight.requires_grad and aliases:
                raise NotImplementedError("it may write to a trained weight through `.data`")


def _takes_data(node: Any) -> bool:
    return getattr(node.target, "__name__", None) == "_get_data_attr"


@functools.cache
def failures() -> tuple[type[BaseException], ...]:
    errors = importlib.import_module("torch._dynamo.exc")
    return errors.TorchDynamoException, getattr(
        errors, "FailOnRecompileLimitHit", errors.Unsupported
    )


def is_checkpoint(node: Any) -> bool:
    """Whether a node of dynamo's graph calls a subgraph that backward recomputes."""
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def as_computed(output: Tensor) -> Any:
    """What a graph's own node made, of which torch may have taken this view; or None."""
    found = (each for each in (output, output._base) if each is not None)
    return next((each for each in found if hasattr(each.grad_fn, "_forward_cls")), None)


def detach_in_place(tensor: Tensor) -> None:
    if tensor._base is None:  # a view cannot be
        tensor.detach_()


def permit_retaining(node: Any) -> None:
    """torch takes code that was compiled without donated buffers for code that has some."""
    facts = getattr(node._forward_cls, "metadata", None)
    if getattr(facts, "bw_donated_idxs", ()) is None:
        cast(Any, facts).bw_donated_idxs = []


def is_observed() -> bool:
    """Whether a dispatch mode or `torch.func` must see each operator, which rules out compiling."""
    return _C._len_torch_dispatch_stack() > 0 or _C._are_functorch_transforms_active()


def saved_tensors_hook() -> Any:
    """That of a checkpoint around the caller, for example. None also if torch cannot tell."""
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks[0] if top and (hooks := top(True)) else None


def retains_graph() -> bool:
    """Whether the running backward pass does."""
    return _C._autograd._get_current_graph_task_keep_graph()


def without_data(cls: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass, with the shape, strides and dtype of `like`."""
    make: Any = cls._make_wrapper_subclass
    return make(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device)

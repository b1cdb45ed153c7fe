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
from . import tensors

_C: Any = torch._C

_DYNAMO = {
    # By default dynamo notices neither a hook that is added later nor a change to FSDP's modules.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    # transformers' attention sets a context variable. By default dynamo refuses such a side effect
    # inside an activation checkpoint.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "specialize_float": True,  # or dynamo would pass each Python float as a CPU tensor
    "suppress_errors": False,
    "recompile_limit": 32,
    "cache_size_limit": 32,  # the name of `recompile_limit` in torch 2.6
}
_AUTOGRAD = {
    "donated_buffer": False,  # donated buffers rule out `retain_graph=True`
    # Compile backward together with forward, so that a failure can still fall back to eager.
    "force_non_lazy_backward_lowering": True,
}


def require() -> None:
    """Raise if this torch is too old for `compile=`."""
    if not hasattr(torch.compiler, "set_stance"):
        raise FsdpFixError(
            f"compile needs torch 2.6 or later, and this is {torch.__version__}. Upgrade torch, or "
            "leave it out."
        )


def _settings(module: str, wanted: dict[str, Any]) -> AbstractContextManager[Any]:
    """A context that applies those of the `wanted` settings that this torch's config has."""
    config = importlib.import_module(module)
    return config.patch({key: value for key, value in wanted.items() if hasattr(config, key)})


def backend_for(device: torch.device, cuda_graphs: bool) -> Callable[..., Any]:
    """Inductor, or `aot_eager` on a device that Inductor generates no code for."""
    codegen = importlib.import_module("torch._inductor.codegen.common")
    codegen.init_backend_registration()
    if codegen.get_scheduling_for_device(device.type) is None:
        return importlib.import_module("torch._dynamo").lookup_backend("aot_eager")
    return torch._TorchCompileInductorWrapper(
        "reduce-overhead" if cuda_graphs else None, None, None
    )


class NotCompiled(Exception):
    """A call was about to run eagerly: dynamo had no code for it, and was not allowed to
    compile."""


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise NotCompiled
    return function(*args, **kwargs)


def compiled_call(
    device: torch.device, dynamic: bool, cuda_graphs: bool, wrap: Callable[..., Any]
) -> Callable[..., Any]:
    """Return `call(function, args, kwargs)`, which runs `function` compiled, with its own cache.

    If `function` does not fit in one graph, `call` raises one of `failures()`. If dynamo is off, it
    raises `NotCompiled`. Nothing has run in either case, so the caller can run `function` eagerly.

    `wrap(graph, inputs, compile)` is called for each graph that dynamo traces, and returns the
    function to run for it.
    """
    backend = backend_for(device, cuda_graphs)

    def compile_graph(graph: Any, inputs: Any) -> Any:
        _refuse_hidden_writes(graph, inputs)
        with _settings("torch._functorch.config", _AUTOGRAD):
            return wrap(graph, inputs, lambda: backend(graph, inputs))

    fresh = FunctionType(_call.__code__.replace(), globals())  # dynamo caches by code object
    compiling = torch.compile(fresh, backend=compile_graph, dynamic=dynamic, fullgraph=True)
    from_cache = importlib.import_module("torch._dynamo").run(fresh)

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Try dynamo's cache first: changing its settings takes longer than running a small block.
        with suppress(NotCompiled):
            return from_cache(function, args, kwargs)
        with _settings("torch._dynamo.config", _DYNAMO):
            return compiling(function, args, kwargs)

    return call


def _refuse_hidden_writes(graph: Any, inputs: Any) -> None:
    """Refuse to compile a graph that writes to a weight.

    Such a write must be repeated on the shard, and `engine/forward_writes.py` would not notice one
    in compiled code. Taking a frozen weight's `.data` only to read it is allowed, since
    bitsandbytes does so.
    """
    fakes = importlib.import_module("torch._subclasses")
    for node, real in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(weight := node.meta.get("example_value"), nn.Parameter):
            uses = {getattr(user.target, "__name__", user.target) for user in node.users}
            aliases = [user.meta["example_value"] for user in node.users if _takes_data(user)]
            # `weight` is a fake tensor, whose version counts the traced writes. Making a fake of a
            # slice of a storage moves the version too, so compare with a new fake.
            before = weight._version and fakes.FakeTensorMode().from_tensor(real)._version
            if weight._version > before or "set_" in uses or any(a._version for a in aliases):
                raise NotImplementedError("it writes to a weight")
            if weight.requires_grad and aliases:
                raise NotImplementedError("it may write to a trained weight through `.data`")


def _takes_data(node: Any) -> bool:
    return getattr(node.target, "__name__", None) == "_get_data_attr"


@functools.cache
def failures() -> tuple[type[BaseException], ...]:
    """The exceptions with which dynamo gives up on a function."""
    errors = importlib.import_module("torch._dynamo.exc")
    return errors.TorchDynamoException, getattr(
        errors, "FailOnRecompileLimitHit", errors.Unsupported
    )


def is_checkpoint(node: Any) -> bool:
    """Whether a node of dynamo's graph calls a subgraph that backward recomputes."""
    return getattr(node.target, "__name__", None) == "tag_activation_checkpoint"


def as_computed(output: Tensor) -> Any:
    """The tensor that a compiled graph's autograd node made: `output`, or its base if torch
    returned a view. None if it is neither."""
    candidates = (tensor for tensor in (output, output._base) if tensor is not None)
    return next((tensor for tensor in candidates if hasattr(tensor.grad_fn, "_forward_cls")), None)


def detach_in_place(tensor: Tensor) -> None:
    if tensor._base is None:  # torch cannot detach a view in place
        tensor.detach_()


def permit_retaining(node: Any) -> None:
    """Let the node of a compiled graph run with `retain_graph=True`. Without this, torch treats
    code that was compiled with donated buffers off as if it had some, and refuses."""
    metadata = getattr(node._forward_cls, "metadata", None)
    if getattr(metadata, "bw_donated_idxs", ()) is None:
        cast(Any, metadata).bw_donated_idxs = []


def is_observed() -> bool:
    """Whether a dispatch mode or `torch.func` must see each operator, which rules out compiling."""
    return _C._len_torch_dispatch_stack() > 0 or tensors.in_functorch()


def saved_tensors_hook() -> Any:
    """The pack hook that is in force, such as that of a checkpoint around the caller. None if there
    is none, or this torch cannot tell."""
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks[0] if top and (hooks := top(True)) else None


def has_saved_tensors_hooks() -> bool:
    """Whether saved-tensor hooks are in force, which rules out `torch.func`. Unlike
    `saved_tensors_hook`, this works on older torch too."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def without_data(cls: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of the wrapper subclass `cls`, with the shape, strides and dtype of `like` and no
    memory."""
    make: Any = cls._make_wrapper_subclass
    return make(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device)

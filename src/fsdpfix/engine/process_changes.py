"""Every change that fsdpfix makes to torch for the whole process.

Importing fsdpfix changes nothing. The assignments in the first three functions are made when the
first model that needs them is sharded, and undone when the last such model is garbage collected.
The rest of the file holds the functions that they assign.

These reach beyond a model too, and are made elsewhere:

- `optimizer_hook.HOOK` is a global hook before `optimizer.step()`, registered through torch's
  public API. `keep_for` keeps it for as long as the assignments.
- `weights/host_guards.py` puts a check before one function of safetensors and one of PEFT, so that
  shards get an error in place of a hang or an obscure failure, and answers two of verl's helpers
  for fsdpfix's models. That lasts as long as an FSDP2 model.
- `compiling/dora.py` gives dynamo a traceable substitute for one function of PEFT's, the first time
  that `compile=` is used. It is never undone, and changes no eager call.
- `fsdpfix.patch()` changes the frameworks in `hosts/` until `unpatch()`.
- `compat.fsdp2.shard` and `compat.meshes.without_accelerator` each replace one global of torch's,
  and restore it before they end. Loading a model or adding an adapter likewise holds one of
  `nn.Module`'s global registration hooks, and a quantised load turns off transformers' allocator
  warm-up, only while the call runs.
"""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial, partialmethod, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from ..compat import autograd, fsdp1, tensors, watching
from . import backward, copies, forward_writes, optimizer_hook, zero_grad
from .process import Patch

# torch's own descriptors, which the replacements call. `Tensor` itself is never changed.
_REQUIRES_GRAD: Any = Tensor.requires_grad
_DATA: Any = Tensor.data


def _change_for_any_model() -> Callable[[], None]:
    """Make the changes that both FSDP1 and FSDP2 need. Return a function that undoes them."""
    assign = partial(_assign, undo := ExitStack())

    # Autograd has no hook for the start of a backward pass, or for its failure.
    engine = backward.Engine(Variable._execution_engine, _FOR_ANY_MODEL.owners)
    assign(Variable, "_execution_engine", engine)

    # Freezing a parameter must freeze its copies at once, even in the middle of a forward pass. See
    # Note [The module and the optimizer hold different tensors] in copies.py.
    assign(nn.Parameter, "requires_grad", property(_REQUIRES_GRAD.__get__, _set_requires_grad))
    assign(nn.Parameter, "requires_grad_", _requires_grad_)

    # What a forward pass writes to a copy must reach the shard. The copy's version counter misses a
    # write through `.data`, and counts a `set_` that writes nothing.
    assign(nn.Parameter, "data", property(_get_data, _DATA.__set__))
    assign(nn.Parameter, "set_", _set_)

    # The kernels of `zero_grad(set_to_none=False)` and of `GradScaler.unscale_` leave no trace of
    # their writes on CUDA: see Note [How writes are noticed] in compat/watching.py. They also fail
    # on a list that mixes DTensors with plain tensors.
    for name in "_foreach_zero_", "_amp_foreach_non_finite_check_and_unscale_":
        assign(torch, name, _wrap_foreach(getattr(torch, name)))

    # A rank finds an overflow only in its own shards. Under FSDP1, the plain `GradScaler` would
    # skip the step and lower the scale on that rank alone.
    scaler = autograd.grad_scaler()
    assign(scaler, "_unscale_grads_", partialmethod(_unscale_together, scaler._unscale_grads_))
    return undo.close


def _change_for_dtensors() -> Callable[[], None]:
    """Make the changes that only FSDP2 needs. Return a function that undoes them."""
    assign = partial(_assign, undo := ExitStack())
    cls = tensors.dtensor_api().DTensor

    # As for `nn.Parameter`, from which a DTensor parameter does not inherit.
    assign(cls, "requires_grad", property(_REQUIRES_GRAD.__get__, _set_requires_grad))
    assign(cls, "requires_grad_", _requires_grad_)

    # On a DTensor, `shard.data = other` silently keeps the old values, and EMA swaps are often
    # written so. Other EMAs run `foreach` kernels on `shard.data` or on a state dict's
    # `shard.detach()`. On CUDA only a local tensor's version counter shows such a write, so those
    # aliases must share the shard's counter.
    if not vars(cls).keys() & {"data", "detach"}:  # leave torch's own, or another library's
        assign(cls, "data", property(_sharing_version(_get_data), _set_dtensor_data))
        assign(cls, "detach", _sharing_version(Tensor.detach))

    # DTensor does not implement `_foreach_copy_`, which EMAs use.
    handlers, copy = cls._op_dispatcher._custom_op_handlers, torch.ops.aten._foreach_copy_.default
    if copy not in handlers:
        handlers[copy] = _foreach_copy_
        undo.callback(handlers.pop, copy, None)

    # Muon multiplies matrices in bfloat16, where products of shards round differently from products
    # of full matrices. Its update would differ from one process's by 1 to 2%.
    with suppress(ImportError, AttributeError):  # older torch has no Muon
        muon = importlib.import_module("torch.optim._muon")
        assign(muon, "_zeropower_via_newtonschulz", _on_full(muon._zeropower_via_newtonschulz))
    return undo.close


def _change_for_flat_shards() -> Callable[[], None]:
    """Make the changes that only FSDP1 needs. Return a function that undoes them."""
    assign = partial(_assign, undo := ExitStack())

    # Code that gives weight decay to parameters with `ndim > 1` finds none. If it then drops the
    # empty group, only its read of the shape shows the mistake.
    for name in "ndim", "shape":
        assign(nn.Parameter, name, property(_noting_reader(getattr(Tensor, name).__get__)))
    for name in "dim", "size":
        assign(nn.Parameter, name, _noting_reader(getattr(Tensor, name)))

    # `FSDP.optim_state_dict` gathers each moment into one buffer, and copies it out with `.cpu()`.
    # On CPU ranks that copies nothing, so the last moment overwrites the others.
    utils = importlib.import_module("torch.distributed.fsdp._optim_utils")
    if unflatten := getattr(utils, "_unflatten_orig_param_states", None):  # from torch 2.1
        assign(utils, "_unflatten_orig_param_states", partial(_unflatten_copies, unflatten))
    return undo.close


_FOR_ANY_MODEL = Patch(_change_for_any_model)
_FOR_DTENSORS = Patch(_change_for_dtensors)
_FOR_FLAT_SHARDS = Patch(_change_for_flat_shards)


def keep_for(listener: object, *, dtensors: bool) -> None:
    """Make the changes, and keep them until `listener` is garbage collected.

    `listener` stands for one sharded model, and must be both a `backward.Listener` and an
    `optimizer_hook.Trained`. `dtensors` says whether that model's shards are DTensors.
    """
    _FOR_ANY_MODEL.keep_for(listener)
    optimizer_hook.HOOK.keep_for(listener)
    (_FOR_DTENSORS if dtensors else _FOR_FLAT_SHARDS).keep_for(listener)


def _assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a class or a module until `undo` is closed."""
    before = vars(owner).get(name)  # None if it is inherited

    def restore() -> None:
        if vars(owner).get(name) is value:  # if another library has replaced ours, leave theirs
            delattr(owner, name) if before is None else setattr(owner, name, before)

    undo.callback(restore)
    setattr(owner, name, value)


def _set_requires_grad(param: Tensor, flag: bool) -> None:
    _REQUIRES_GRAD.__set__(param, flag)
    if not tensors.is_compiling():
        copies.sync_requires_grad(param)


def _requires_grad_(param: Tensor, requires_grad: bool = True) -> Tensor:
    result = Tensor.requires_grad_(param, requires_grad)
    if not tensors.is_compiling():
        copies.sync_requires_grad(param)
    return result


def _get_data(param: Tensor) -> Tensor:
    if tensors.is_compiling():  # dynamo would resolve `_DATA` to this very function again
        return Tensor.detach(param)
    forward_writes.note_alias(param, alias := _DATA.__get__(param))
    return alias


def _set_(param: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Registering a parametrisation, as PEFT's `target_parameters` does in every forward pass, sets
    a weight to itself. That moves its version counter, and writes nothing."""
    result = Tensor.set_(param, *args, **kwargs)
    forward_writes.ignore_version_step(param)
    return result


def _noting_reader(read: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `read`, a getter of a tensor's shape, so that it marks an FSDP1 shard when the user's
    code calls it. The listed libraries read shapes too, but group parameters by name."""

    def run(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not tensors.is_compiling() and fsdp1.is_flattened(param):
            caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            if caller not in ("torch", "fsdpfix", "accelerate", "transformers", "peft"):
                vars(param)[fsdp1.WAS_ASKED_NDIM] = True
        return read(param, *args, **kwargs)

    return run


def _unflatten_copies(unflatten: Any, info: Any, states: Any, name: str, *args: Any) -> None:
    for state in states.values():
        if isinstance(value := state.get(name), Tensor) and value.is_cpu:
            state[name] = value.clone()
    unflatten(info, states, name, *args)


def _wrap_foreach(kernel: Any) -> Any:
    @wraps(kernel)
    def run(self: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:  # `self` is torch's keyword
        call = kernel if tensors.is_compiling() or not self else partial(_call_foreach, kernel)
        call(self, *args, **kwargs)

    return run


def _call_foreach(kernel: Any, batch: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    """Call `kernel` for the plain tensors, and for each layout of DTensor. Then leave the traces of
    a write on every tensor."""
    by_layout = defaultdict(list)
    for tensor in batch:
        layout = tensors.is_dtensor(tensor) and tensors.placement_and_local(tensor)[0]
        by_layout[layout].append(tensor)
    for alike in by_layout.values():
        kernel(alike, *args, **kwargs)
    for tensor in batch:
        watching.note_write(tensors.local(tensor))


def _unscale_together(
    scaler: Any, unscale: Any, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, *args: Any
) -> dict[torch.device, Tensor]:
    """Return, by device, 1 if any rank has found a gradient that is not finite, or else 0."""
    by_device = unscale(scaler, optimizer, inv_scale, found_inf, *args)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    here = sum((each.to(found_inf.device) for each in by_device.values()), found_inf)
    mean = optimizer_hook.mean_over_ranks(here, params)
    return by_device if mean is here else {found_inf.device: (mean > 0).to(found_inf)}


def _set_dtensor_data(dtensor: Any, value: Any) -> None:
    if tensors.is_our_shard(dtensor) and tensors.is_dtensor(value):
        value = value.detach().redistribute(dtensor.device_mesh, dtensor.placements)
        dtensor._local_tensor, dtensor._spec = value._local_tensor.contiguous(), value._spec
    _DATA.__set__(dtensor, value)


def _sharing_version(make_alias: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def alias(dtensor: Any) -> Any:
        if not tensors.is_compiling() and zero_grad.IS_EMPTY in vars(dtensor):
            return Tensor.detach(dtensor)  # so that `grad.data.zero_()` moves the counter
        result = make_alias(dtensor)
        if not tensors.is_compiling() and tensors.is_our_shard(dtensor):
            result._local_tensor = dtensor._local_tensor.detach()  # shares the version counter
        return result

    return alias


def _foreach_copy_(op: Any, args: Any, kwargs: Any) -> None:
    for target, source in zip(args[0], args[1], strict=True):
        target.copy_(source, *args[2:], **kwargs)


def _on_full(orthogonalise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make `orthogonalise` all-gather a sharded matrix, and keep this rank's shard of the
    result."""

    def run(update: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not tensors.is_dtensor(update) or any(p.is_partial() for p in update.placements):
            return orthogonalise(update, *args, **kwargs)
        full = orthogonalise(tensors.full_tensor(update), *args, **kwargs)
        return tensors.shard_like(full, update)

    return run

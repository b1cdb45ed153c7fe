"""Running a host's own `save_pretrained` on an unsharded clone of a sharded model."""

import inspect
import shutil
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..compat import modules, tensors
from ..distributed import barriers
from ..distributed.consistency import ALONE, agreed
from ..distributed.ranks import Ranks
from ..engine.local_shards import LocalShard
from ..errors import FsdpFixError, warn
from . import trained
from .adapters import adapter_folder, adapter_saving
from .checkpoint import rank_local_state
from .formats import commit
from .shards import transfer
from .shards.clone import UnshardedClone
from .shards.view import View


def is_peft_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def saves_adapters_alone(model: nn.Module) -> bool:
    """Whether its `save_pretrained` leaves out the base. In diffusers it never does."""
    has_injected = vars(model).get("_hf_peft_config_loaded") and not hasattr(
        model, "save_lora_adapter"
    )
    return is_peft_model(model) or bool(has_injected)


def save(
    root: nn.Module, write: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `write(model, *args, **kwargs)`, a host's save method, with a clone in `model`'s place.

    `root` is `model` or a module that holds it. If the model is not sharded, the host gathers it
    itself, or the caller gives a full state dict of the entire model, no clone is made.
    """
    bound = inspect.signature(write).bind(model, *args, **kwargs)
    given, call = {**kwargs, **bound.arguments}, f"{write.__name__}()"
    adapters_only = saves_adapters_alone(model) or "adapter" in write.__name__
    config = None if is_peft_model(model) else vars(model).get("config")
    parallel, state = getattr(config, "distributed_config", None), given.get("state_dict")
    host_gathers = parallel and (not adapters_only or getattr(parallel, "pp_size", 1) > 1)
    is_gathered = (
        not adapters_only and state is not None and not any(map(tensors.is_dtensor, state.values()))
    )
    needs_no_clone = host_gathers or is_gathered or given.get("distributed_checkpoint")
    view = None if needs_no_clone else sharded_view(root)
    if view is None or model not in view.own_shards:
        return write(model, *args, **kwargs)
    prefix = _prefix(view, model)
    if adapters_only and given.get("path_initial_model_for_weight_conversion") is None:
        names = wanted(view, given.get("save_embedding_layers", "auto"), model)
    else:
        names = [name for name in view.shards if name.startswith(prefix)]
    if not adapters_only and (
        packed := [n for n in names if tensors.is_packed(view.shards[n].owner)]
    ):
        raise FsdpFixError(
            f"{call} cannot write {packed[0]}, which is quantised, from a sharded model. Use "
            "fsdpfix.save_adapter, or fsdpfix.save_merged for dequantised weights."
        )
    # `write` is skipped where this is False, or transformers 4 would write the entire base there.
    is_main = given.get("is_main_process", True)

    folder = given.get("save_directory", "")
    is_staged = (
        adapters_only and "save_directory" in bound.arguments and not given.get("push_to_hub")
    )

    def run(values: Mapping[LocalShard, Tensor], ranks: Ranks = ALONE) -> Any:
        """Write a clone that holds `values`. `ranks` are those that make this call together."""
        clone = UnshardedClone(view, model, values, copy_buffers=True).module
        with ExitStack() as stack:
            writes = is_main
            # Ranks that write without any collective cannot agree on which of them commits. In that
            # case only the first goes through `commit`.
            if is_staged and (ranks.size > 1 or (is_main and view.ranks().is_first)):
                saving = commit.saving(
                    Path(folder), adapter_folder.KIND, ranks, f"run {call}", writes=is_main
                )
                staging = stack.enter_context(saving)
                writes, bound.arguments["save_directory"] = staging.is_mine, str(staging.path)
                if writes and (card := Path(folder, "README.md")).is_file():  # PEFT adds to it
                    shutil.copyfile(card, staging.path / card.name)
            if ranks.size > 1:
                stack.enter_context(ranks.raise_on_all_ranks(f"run {call}"))
            return write(clone, *bound.args[1:], **bound.kwargs) if writes else None

    full = _full_parameters(view)
    # Use the state dict that was given, or else full weights that this rank has, or else gather.
    if state is not None and not state and not view.ranks().is_first:
        result = None  # the first rank has the weights, and this one would write an empty file
    elif state is not None:
        shards = {name.removeprefix(prefix): view.shards[name] for name in names}
        state = _gathered_state_dict(view, state, shards, call)
        unset = (key for key in state if shards.get(key) in view.unset)
        view.require_loaded(shards[key] for key in unset if state[key].isnan().all())
        arguments = bound.arguments
        (arguments if "state_dict" in arguments else arguments["kwargs"])["state_dict"] = state
        result = run(_on_cpu(view, {prefix + key: value for key, value in state.items()}, names))
    elif full.keys() >= set(names):
        view.require_loaded(view.shards[name] for name in names)
        _warn_of_casts(view, full, names, call)
        result = run(_on_cpu(view, full, names))
    elif view.is_fsdp1 and view.is_gathered and not view.ranks().is_first:
        result = None  # under `summon_full_params(rank0_only=True)`
    else:
        barriers.require_all(ranks := view.ranks(), call)
        # One writer for a folder on each machine, or each rank would hold all of it in memory.
        place = (socket.gethostname(), str(folder)) if is_main else None
        writer = ranks.gather(place).index(place)
        is_main = is_main and (ranks.simulated or writer == ranks.position)
        result = run(_gather(view, names, keep=is_main), ranks)
    if parallel and (barrier := getattr(model, "barrier_after_gathered_checkpoint_save", None)):
        barrier(parallel)
    return result


def sharded_view(root: nn.Module) -> View | None:
    """A view of `root`, or None if it is not sharded or its shards cannot be read."""
    try:
        view = View(root)
    except FsdpFixError:
        return None
    return view if view.sharded else None


def _prefix(view: View, model: nn.Module) -> str:
    return next(at for at, module in view.modules.items() if module is model)


def wanted(view: View, embeddings: bool | str = "auto", model: Any = None) -> list[str]:
    """The names of the parameters that a save of adapters may read, or that are trainable."""
    model = view.root if model is None else model
    configs = getattr(model, "peft_config", ())
    keys = [adapter_saving.cached_keys(view, model, name, embeddings) for name in configs]
    prefix = _prefix(view, model)
    names = [*trained.required(view), *(name for adapter in keys for name in adapter.needed)]
    return [name for name in names if name.startswith(prefix)]


def gathered_clone(view: View, names: list[str], call: str | None) -> nn.Module:
    """An unsharded clone that holds the parameters `names` on CPU.

    If any of them is sharded, every rank must call this. `call` names the user's call, for the
    error when a rank is missing.
    """
    if (full := _full_parameters(view)).keys() >= set(names):
        view.require_loaded(view.shards[name] for name in names)
        values = _on_cpu(view, full, names)
    else:
        if call:
            barriers.require_all(view.ranks(), call)
        values = _gather(view, names, keep=True)
    return UnshardedClone(view, view.root, values, copy_buffers=True).module


def _gather(view: View, names: list[str], *, keep: bool) -> dict[LocalShard, Tensor]:
    """All-gather the parameters `names` to CPU. A rank without `keep` takes part, and gets none."""
    shards = dict.fromkeys(view.shards[name] for name in names)
    agreed(view.ranks(), "save", partial(view.require_loaded, shards), lambda _: names)
    rank_local_state.require_alike(view, shards, "save")
    full: dict[LocalShard, Tensor] = {}
    for batch in transfer.in_batches(dict(enumerate(shards)), transfer.BATCH):
        gathered = transfer.all_gather(batch.values(), view.ranks(), transfer.CPU if keep else None)
        full |= {shard: _compact(value) for shard, value in gathered.items() if keep}
        del gathered  # or the device holds two batches
    return full


def _full_parameters(view: View) -> dict[str, Tensor]:
    """The parameters that this rank has in full: they are not sharded, or are gathered now."""
    full = {}
    for prefix, module in view.modules.items():
        for key, shard in view.own_shards[module].items():
            if shard.is_rank_local:  # only a collective can tell whether the ranks agree on it
                continue
            if shard.group is None:
                is_flat = shard.local.shape != shard.shape
                full[prefix + key] = shard.local.view(shard.shape) if is_flat else shard.local
            elif view.is_gathered and not tensors.is_dtensor(value := getattr(module, key)):
                full |= {prefix + key: value} if value.shape == shard.shape else {}
    return full


def _warn_of_casts(view: View, full: Mapping[str, Tensor], names: list[str], call: str) -> None:
    for name in names:
        if tensors.holds_values(full[name]) and full[name].dtype != view.shards[name].local.dtype:
            message = (
                f"Inside gathered(), {call} writes {name} in the mixed-precision policy's "
                f"{full[name].dtype}. For the exact weights, call it outside, on every rank."
            )
            return warn(message)


def _gathered_state_dict(
    view: View, state: Mapping[str, Any], shards: Mapping[str, LocalShard], call: str
) -> dict[str, Any]:
    """The user's state dict without wrappers' prefixes, and with full tensors for `shards`."""
    state = {modules.plain_name(key): value for key, value in state.items()}
    if sharded := {key: s for key, s in shards.items() if tensors.is_dtensor(state.get(key))}:
        barriers.require_all(view.ranks(), call)
        once = {shard: state[key] for key, shard in sharded.items()}  # tied weights stay tied
        full = {shard: tensors.full_tensor(value, transfer.CPU) for shard, value in once.items()}
        state |= {key: full[shard] for key, shard in sharded.items()}
    return state


def _on_cpu(
    view: View, state: Mapping[str, Tensor], names: Iterable[str]
) -> dict[LocalShard, Tensor]:
    values = {view.shards[name]: state[name] for name in names if name in state}
    return {s: _compact(v) for s, v in values.items() if v.shape == s.shape and not v.is_meta}


def _compact(value: Tensor) -> Tensor:
    """`value` on CPU, in a storage of its own size: hosts measure and pickle entire storages."""
    value = value.detach().cpu()
    size = value.numel() * value.element_size()
    return (
        value.clone()
        if type(value) is Tensor and value.untyped_storage().nbytes() > size
        else value
    )

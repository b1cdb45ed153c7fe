"""Every private name of torch's that fsdpfix uses, and the checks that this torch has them.

The checks run before a model is changed. Code that runs after them may read a name with a default,
since the name is then absent only in the versions or states in which that is expected.
tests/compat/test_private_names.py compares these lists with the source.
"""

import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..errors import FsdpFixError, warn
from . import autograd

NEWEST_TESTED = (2, 16)

# The names without which a torch is refused, by the object that has them. "name>=2.8" is needed
# from that version on, and "name<2.5" only before it.
NEEDED = {
    "torch": """_foreach_norm _foreach_mul _foreach_mul_ _foreach_add_ _foreach_copy_>=2.1 _utils
        _TorchCompileInductorWrapper>=2.6 _foreach_neg_ _foreach_zero_
        _amp_foreach_non_finite_check_and_unscale_""",
    "torch._utils": "_flatten_dense_tensors",
    "torch._C": """_is_alias_of _current_graph_task_id _ImperativeEngine _autograd
        _current_autograd_node>=2.4
        _are_functorch_transforms_active>=2.4 _len_torch_dispatch_stack""",
    "torch.autograd": "_profiler_enabled",
    "torch.autograd.Variable": "_execution_engine",
    "torch.Tensor": """_base _version _has_grad_dtype_override>=2.15 _backward_hooks
        _post_accumulate_grad_hooks>=2.1 _make_wrapper_subclass""",
    "torch._C._autograd": "_get_sequence_nr>=2.1 _get_current_graph_task_keep_graph>=2.6",
    "torch.UntypedStorage": "_cdata",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.distributed.ProcessGroup": "_get_backend",
    "torch.distributed.distributed_c10d": "_get_default_store",
    "torch.distributed._composable_state": "_module_state_mapping",
    "a node of autograd": "_sequence_nr>=2.1 _saved_other",
    "GradScaler": "_unscale_grads_",
    "RNN": "_flat_weights _flat_weights_names",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "Module": """_parameters _buffers _modules _non_persistent_buffers_set _apply
        _forward_hooks _forward_pre_hooks _backward_pre_hooks
        _compiled_call_impl>=2.1 _register_load_state_dict_pre_hook<2.5
        _register_state_dict_hook<2.5""",
    # FSDP2
    "DTensor": "_local_tensor _spec _op_dispatcher",
    "OpDispatcher": "_custom_op_handlers",
    "FSDPModule": "_get_fsdp_state _is_fsdp_managed_module _fsdp_use_orig_params",
    "FSDPState": """_comm_ctx _device _fsdp_param_group<2.12 _fsdp_param_groups>=2.12 _is_root
        _lazy_init _mp_policy _post_forward _post_forward_hook_handle _pre_backward _pre_forward
        _pre_forward_hook_handle _root_post_backward_final_callback _state_ctx _training_state
        _register_pre_backward_hook _states_to_forward_prefetch>=2.5
        _states_to_backward_prefetch>=2.5""",
    "FSDPStateContext": "iter_forward_root post_backward_final_callback_queued",
    "FSDPCommContext": """all_gather_copy_in_stream all_gather_state all_gather_stream
        all_reduce_stream lazy_init post_forward_order reduce_scatter_stream""",
    "AllGatherState": "event",
    "FSDPParamGroup": """_all_gather_result _init_mp_dtypes _init_reduce_scatter_param_order>=2.15
        _orig_dtype<2.15 _partial_reduce_output _use_post_forward_mesh _record_post_forward
        _reduce_dtype _register_post_backward_hook _sharded_state _to_sharded
        _to_sharded_post_forward _training_state all_reduce_grads comm_ctx device finalize_backward
        force_sum_reduction_for_comms>=2.9 fsdp_params is_sharded is_sharded_post_forward
        is_unsharded post_backward reduce_grads reduce_scatter_unused_params>=2.13
        mesh_info post_forward_mesh_info _module_to_pre_save_state_dict_hook_handle
        _module_to_pre_load_state_dict_hook_handle reshard_after_backward unshard use_training_state
        wait_for_unshard""",
    "FSDPParam": """_module_info _post_load_hook_handle _setattr_on_modules _sharded_param_data
        _unsharded_param all_gather_inputs all_gather_outputs alloc_all_gather_outputs device
        free_unsharded_param init_all_gather_outputs init_unsharded_param offload_to_cpu orig_dtype
        keep_unsharded_storage>=2.16
        padded_sharded_param_size param_dtype reduce_dtype reset_sharded_param sharded_param
        sharded_size sharded_state _orig_size fsdp_placement>=2.6 is_dtensor mesh_info pin_memory
        unsharded_accumulated_grad<2.15""",
    "FSDPParam's annotations": """_sharded_post_forward_param _sharded_post_forward_param_data
        _unsharded_inner_tensors""",
    "ParamModuleInfo": "module param_name shared_modules shared_param_names",
    "FSDP2's TrainingState": "IDLE FORWARD PRE_BACKWARD POST_BACKWARD",
    "ShardedState": "SHARDED SHARDED_POST_FORWARD UNSHARDED",
    # FSDP1
    "_runtime_utils": "_cast_forward_inputs _lazy_init _reshard _root_pre_forward",
    "MixedPrecision": "_module_classes_to_ignore>=2.1",
    "ShardingStrategy": "_HYBRID_SHARD_ZERO2",
    "FullyShardedDataParallel": """_flat_param _fsdp_wrapped_module _handle>=2.1 _handles<2.1
        _is_root _sync_gradients compute_device process_group rank training_state world_size""",
    "a hybrid FullyShardedDataParallel": "_inter_node_pg",
    "FSDP1's TrainingState": "FORWARD_BACKWARD SUMMON_FULL_PARAMS",
    "FlatParamHandle": """_skipped_use_sharded_views>=2.1 _training_state _use_orig_params
        _use_sharded_views _writeback_orig_params flat_param flat_param_to
        init_flat_param_attributes needs_unshard param_module_names>=2.1 parameter_module_names<2.1
        process_group rank shared_param_module_names>=2.1 shared_parameter_module_names<2.1
        uses_sharded_strategy world_size""",
    "HandleTrainingState": "SUMMON_FULL_PARAMS",
    "FlatParameter": """_fqns _fsdp_flattened _is_grad_none<2.1 _is_grad_none_mask>=2.1
        _is_padding_mask>=2.1 _numels _numels_with_padding>=2.1 _param_infos _params _shapes
        _sharded_size _shared_param_infos""",
    "FlatParameter's annotations": """_full_param_padded>=2.1 _full_prec_full_param_padded>=2.1
        _local_shard>=2.1""",
}
# The names that fsdpfix can do without, or that only some versions or objects have.
OPTIONAL = " ".join(
    [
        "_lazy_clone _is_cow_tensor",  # without them, checksums find the writes to a tensor
        "_schema _clear_sharding_prop_cache",  # for the simulation in `fsdpfix plan`
        "_timeout",  # without it, waits are longer
        "_set_default_timeout",  # without it, a mesh's axes keep torch's default timeout
        "_orig_mod",  # without it, a compiled module is planned like any other
        "_zeropower_via_newtonschulz",  # without it, Muon rounds as it does under plain FSDP2
        "_unflatten_orig_param_states",  # without it, `FSDP.optim_state_dict` is left as it is
        "_init_group",  # without it, Adam steps DTensors
        "_swap_data_ptr_",  # without it, blocks have fixed addresses only for CUDA graphs
        "_in_backward_optimizers",  # only `_apply_optimizer_in_backward` sets it
        "_get_layout _StorageInfo",  # a checkpoint's pickles may name them
        # How the user's settings reach an all-gather. None of them changes its result.
        "_all_gather_comm _all_gather_output_fn allocate_memory_from_process_group",
        "unshard_in_backward unshard_async_op",
        # What `compile=` looks for in dynamo's graphs, autograd's nodes and saved-tensor hooks.
        "_get_data_attr _forward_cls _top_saved_tensors_default_hooks",
        # Versions differ in which of these they have. Only a model that is already sharded or
        # tensor-parallel needs them, and they are read before that model is changed.
        "_tp_spec _unsharded_dtensor_spec _StridedShard _get_root_mesh _mesh_resources",
        "gradient_divide_factor reduce_scatter_reduce_op _all_reduce_hook _get_accelerator",
    ]
)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


@functools.cache
def needed(owner: str) -> list[str]:
    """The names of `owner` that this torch must have. A pre-release may lack what its version
    adds."""
    entries = re.findall(r"(\w+)(?:>=([\d.]+))?(?:<([\d.]+))?", NEEDED[owner])
    version = torch.__version__
    return [
        name
        for name, since, until in entries
        if version >= (since or "0") and _release(version) < _release(until or "99")
    ]


def _lacks(what: str) -> FsdpFixError:
    return FsdpFixError(
        f"torch {torch.__version__} lacks a private name that fsdpfix needs: {what}. "
        "Upgrade fsdpfix, or use a torch that its docs list."
    )


def _require(owner: str, instance: Any) -> None:
    for name in needed(owner):
        if not (
            hasattr(type(instance), name) or hasattr(instance, name)
        ):  # so as not to run a property
            raise _lacks(f"{owner} has no `{name}`")


@functools.cache
def _require_global(version: str) -> None:
    """Check the names that need no sharded module. The cache makes it run once in a process."""
    checkpoint = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
    _require("CheckpointWrapper", importlib.import_module(checkpoint).checkpoint_wrapper(nn.ReLU()))
    _require("Module", nn.Module())
    _require("GradScaler", autograd.grad_scaler())
    _require("RNN", nn.RNN(1, 1, device="meta"))
    with torch.inference_mode(False), torch.enable_grad():
        _require(
            "a node of autograd", torch.ones(1, device="cpu", requires_grad=True).mul(2).grad_fn
        )
    for path in NEEDED:
        if path.startswith("torch"):
            _require(path, pkgutil.resolve_name(path))
    if _release(version) > NEWEST_TESTED:
        warn(
            f"torch {version} is newer than {'.'.join(map(str, NEWEST_TESTED))}, the newest that "
            "this fsdpfix was tested with. Upgrade fsdpfix, or run `fsdpfix check` on your model."
        )


def require_fsdp1(unit: Any, handles: Iterable[Any]) -> None:
    _require_global(torch.__version__)
    fsdp = importlib.import_module("torch.distributed.fsdp")
    for name in "_runtime_utils", "MixedPrecision", "ShardingStrategy":
        _require(name, getattr(fsdp, name, None))
    _require("FullyShardedDataParallel", unit)
    _require("FSDP1's TrainingState", type(unit.training_state))
    require_hybrid(unit, unit.sharding_strategy)
    for handle in handles:
        _require("FlatParamHandle", handle)
        _require("HandleTrainingState", type(handle._training_state))
        _require("FlatParameter", handle.flat_param)
        declared = inspect.get_annotations(fsdp.FlatParameter)
        _require("FlatParameter's annotations", SimpleNamespace(**declared))


def require_hybrid(unit: Any, strategy: Any) -> None:
    if "HYBRID" in str(strategy):
        _require("a hybrid FullyShardedDataParallel", unit)


def require_fsdp2(probe: Any) -> None:
    """Check FSDP2's names on `probe`, a throwaway unit with one weight on meta.

    Some attributes are set only on first use, so this runs as much of FSDP2's setup as needs no
    collective.
    """
    _require_global(torch.__version__)
    _require("FSDPModule", probe)
    _require("FSDPState", state := probe._get_fsdp_state())
    _require("FSDPStateContext", state._state_ctx)
    _require("FSDP2's TrainingState", type(state._training_state))
    try:
        (group,) = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        group._init_mp_dtypes()
        (param,) = group.fsdp_params
        param.init_all_gather_outputs([1], [torch.float32], 1, torch.device("meta"))
        param.init_unsharded_param()
        if torch.__version__ >= "2.7":  # earlier versions need CUDA for this
            state._comm_ctx.lazy_init(torch.device("cpu"))
            _require("FSDPCommContext", state._comm_ctx)
        _require("AllGatherState", sys.modules[group.__module__].AllGatherState)
    except AttributeError as error:
        raise _lacks(str(error)) from error
    _require("FSDPParamGroup", group)
    _require("ShardedState", type(group._sharded_state))
    _require("FSDPParam", param)
    _require("FSDPParam's annotations", SimpleNamespace(**inspect.get_annotations(type(param))))
    _require("ParamModuleInfo", param._module_info)
    _require("DTensor", param.sharded_param)
    _require("OpDispatcher", param.sharded_param._op_dispatcher)

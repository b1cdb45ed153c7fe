"""`from_pretrained`: from a model's files to a sharded model that is ready to train."""

import copy
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...compat import fsdp2
from ...distributed import checks, consistency
from ...distributed.ranks import Ranks, require_process_group
from ...errors import FsdpFixError, listed, warn
from ...fsdp2.model_parallel import mesh_info
from ...planning.sizes import parse_budget, parse_compile, parse_replicate
from ...quantization import foreign_loading, fp8, schemes
from ...wrap import apply_fsdp2
from ..adapters import adapter_folder, components
from ..adapters.adapter_loading import load_adapter
from ..checkpoint import random_state
from ..formats import folders, model_folder
from . import diffusers_source, fp8_loading, model_parallel, quantized
from .mmap import mapped_parameters

_ACTION = "load the model"
_HUB = ("cache_dir", "token", "local_files_only")
_LOCATION = (*_HUB, "revision", "subfolder", "force_download", "proxies", "trust_remote_code")
_ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # its threads would cast the entire model ahead of time
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "False",  # it would leave all ranks but the first empty
}


def from_pretrained(
    source: folders.StrPath,
    *,
    adapter: Any = None,
    fsdp_kwargs: Mapping[str, Any] | None = None,
    config: Any = None,
    resident: bool | int | str = False,
    replicate_adapters: bool | None = None,
    compile: bool | str = False,
    model_class: Any = None,
    check_base: bool = True,
    distributed_config: Any = None,
    **hf_kwargs: Any,
) -> Any:
    """Load a transformers or diffusers model, add an adapter and shard it with FSDP2.

    Every rank must call this.

    Args:
        source: a hub name or a folder, with safetensors weights. A pipeline means its denoiser.
        adapter: a PEFT config, or the folder or hub name of a saved adapter to train further.
        fsdp_kwargs, config, resident, replicate_adapters, compile: as for `apply_fsdp2`. A
            transformers config may be given as `config` instead, and goes to transformers.
        model_class: such as `AutoModelForSequenceClassification`. By default, the source's.
        check_base: as for `load_adapter`.
        distributed_config: transformers' `DistributedConfig`, or a dict of its arguments, for
            tensor or expert parallelism. transformers then shards the model while it loads.
        hf_kwargs: for the library's own `from_pretrained`. `dtype` is the source's by default.
            `adapter_kwargs` holds the adapter's own `revision` or `token`.

    Returns:
        The model in training mode: a `PeftModel` if there is an adapter.
    """
    fsdp2.keywords()
    require_process_group("from_pretrained")
    has_sizes = model_parallel.has_sizes(distributed_config)
    mesh = mesh_info.find(None, None if has_sizes else fsdp_kwargs).mesh
    ranks = Ranks.of_mesh(mesh)
    if hasattr(config, "model_type") and hasattr(config, "save_pretrained"):
        hf_kwargs["config"], config = config, None
    if hf_kwargs.get("trust_remote_code"):
        _cache_remote_code(source, hf_kwargs, ranks)
    with ranks.raise_on_all_ranks(_ACTION):
        adapter_options = {key: hf_kwargs[key] for key in _HUB if key in hf_kwargs}
        adapter_options |= hf_kwargs.pop("adapter_kwargs", None) or {}
        parse_budget(resident)
        parse_replicate(replicate_adapters)
        parse_compile(compile)
        sizes = model_parallel.read(distributed_config, fsdp_kwargs)
        fsdp_kwargs = {**checks.as_keywords(fsdp_kwargs), "mesh": None if sizes else mesh}
        request = _read_request(source, model_class, hf_kwargs, ranks, adapter is not None)
        peft_config, saved = _read_adapter(adapter, adapter_options, request)
        if sizes and request.is_diffusers:
            raise FsdpFixError("distributed_config is for transformers' models. Leave it out.")
        if sizes:
            model_parallel.require_unquantized(request.method)
    lines = quantized.describe(request.method, peft_config, bool(sizes))
    consistency.require_same([*lines, f"distributed_config={sizes and vars(sizes)}"], ranks)
    if sizes:
        model = _build_distributed(request, peft_config, sizes, ranks)
    else:
        model = _build(request, peft_config, fsdp_kwargs)
    apply_fsdp2(
        model,
        fsdp_kwargs,
        config,
        resident=resident,
        replicate_adapters=replicate_adapters,
        compile=compile,
    )
    if saved is not None:
        name = _component(request)
        load_adapter({name: model} if name else model, saved, check_base=check_base)
    return model.train()


@dataclass(frozen=True)
class _Request:
    name: str
    cls: Any
    options: dict[str, Any]  # for `cls.from_pretrained`
    may_add_head: bool
    method: str | None  # of the quantisation
    is_diffusers: bool = False


def _cache_remote_code(source: Any, given: dict[str, Any], ranks: Ranks) -> None:
    """transformers copies a model's code to its cache in place, where another rank would import
    half a file. So the first rank copies it, and then one on each machine."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    hosts = ranks.gather(socket.gethostname())
    where = {key: given[key] for key in (*_HUB, "revision", "code_revision") if key in given}
    for is_turn in ranks.is_first, hosts.index(socket.gethostname()) == ranks.position:
        with ranks.raise_on_all_ranks(_ACTION), suppress(Exception):  # the loader names the fault
            name = os.path.expanduser(source)
            config = _stored_config(name, given) if is_turn else {}
            entries = config if isinstance(config, dict) else vars(config)
            for auto, reference in entries.get("auto_map", {}).items():
                if auto.startswith(("AutoConfig", "AutoModel")):
                    with suppress(Exception):  # a class that the load does not need may not import
                        get_class_from_dynamic_module(reference, name, **where)


def _build_distributed(request: _Request, adapter: Any, sizes: Any, ranks: Ranks) -> Any:
    """Each rank reads only its own shards."""
    options = request.options | {"distributed_config": sizes}
    with ranks.raise_on_all_ranks(_ACTION), _loader_settings(quiet=not ranks.is_first):
        model = _load(replace(request, options=options))
    with ranks.raise_on_all_ranks(_ACTION):
        if adapter is not None:
            model = model_parallel.add_adapter(model, copy.deepcopy(adapter), ranks)
    return model


def _build(request: _Request, adapter: Any, fsdp_kwargs: Mapping[str, Any]) -> Any:
    """The model with its adapter. An FP8 one that cannot stay so is loaded a second time."""
    if request.method != "fp8":
        return _attempt(request, adapter, fsdp_kwargs, None)
    ranks = Ranks.of_mesh(fsdp_kwargs["mesh"])
    if fp8.is_plain_lora(adapter):
        start, keeping = random_state.read(ranks.device), fp8_loading.Keeping(True)
        try:
            model = _attempt(request, adapter, fsdp_kwargs, keeping)
            if not keeping.overruled or fp8.adapts_only_outputs(model):
                return model
            del model
        except FsdpFixError:  # FP4 experts, or scales that transformers cannot fuse
            if not ranks.maximum([keeping.overruled])[0]:
                raise
        random_state.restore(start)
    return _attempt(request, adapter, fsdp_kwargs, fp8_loading.Keeping(False))


def _attempt(
    request: _Request,
    adapter: Any,
    fsdp_kwargs: Mapping[str, Any],
    keeping: fp8_loading.Keeping | None,
) -> Any:
    """No rank holds the weights in its own memory."""
    mesh, ranks = fsdp_kwargs["mesh"], Ranks.of_mesh(fsdp_kwargs["mesh"])
    offloads = hasattr(fsdp_kwargs.get("offload_policy"), "pin_memory")
    action = f"{_ACTION}, which is quantised with {request.method}" if request.method else _ACTION
    load_id, lines = ranks.gather(os.urandom(8).hex())[0], list[str]()
    with ExitStack() as outer:
        with ranks.raise_on_all_ranks(action), ExitStack() as stack:
            stack.enter_context(_loader_settings(quiet=not ranks.is_first))
            if keeping:
                stack.enter_context(keeping.while_loading())
            if request.method in schemes.SUPPORTED:
                home = torch.device("cpu") if offloads else ranks.device
                lines = stack.enter_context(quantized.cutting(mesh, home))
            to_file = outer.enter_context(mapped_parameters(load_id))  # its hook must come second
            if request.is_diffusers:
                stack.enter_context(diffusers_source.calling(to_file))
            model = _load(request)
        if request.method in schemes.SUPPORTED:
            quantized.require_same_weights([*lines, str(keeping)], ranks)
            quantized.warn_if_whole(model)
        foreign_loading.warn_if_dequantized(model, request.method, request.options)
        with ranks.raise_on_all_ranks(action):
            if keeping and keeping.overruled:
                fp8_loading.dequantize_in_calls(model)
            if adapter is not None:
                model = quantized.add_adapter(model, copy.deepcopy(adapter), ranks)
    return model


def _read_adapter(
    adapter: Any, hub_options: dict[str, Any], request: _Request
) -> tuple[Any, Path | None]:
    if isinstance(adapter, str | os.PathLike):
        folder = adapter_folder.find(adapter, "default", **hub_options)
        # A bad file is refused before the long load.
        config = components.read(folder, _component(request)).config
        config.inference_mode = False
        return config, folder
    if adapter is not None and not hasattr(adapter, "peft_type"):
        raise FsdpFixError(
            f"adapter is a {type(adapter).__name__}. Pass a PEFT config such as peft.LoraConfig, "
            "or the folder of a saved adapter."
        )
    return adapter, None


def _component(request: _Request) -> str | None:
    """What a pipeline's LoRA file calls this model."""
    if request.is_diffusers:
        return components.name_of(request.cls)
    last = Path(request.name, request.options.get("subfolder") or "").name
    return last if re.fullmatch(r"text_encoder(_\d)?", last) else None


@contextmanager
def _loader_settings(quiet: bool) -> Iterator[None]:
    from transformers.utils import logging

    with ExitStack() as undo:
        for key, value in _ENVIRONMENT.items():
            if key in os.environ:
                undo.callback(os.environ.__setitem__, key, os.environ[key])
            else:
                undo.callback(os.environ.pop, key, None)
            os.environ[key] = value
        if quiet and logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield


def _read_request(
    source: folders.StrPath, model_class: Any, given: dict[str, Any], ranks: Ranks, adapts: bool
) -> _Request:
    import transformers

    folders.require_no_file(folder := folders.as_path(source))
    local = folder.is_dir() or not isinstance(source, str) or source.startswith(("/", ".", "~"))
    name = str(folder) if local else str(source)
    if local:
        folders.require_folder(folder)  # or the hub would be asked for it
    if found := diffusers_source.find(name, given):
        return _read_diffusers_request(found, model_class, given)
    if local:
        model_folder.require_loadable(folder / given.get("subfolder", ""))
    options = _options(given)
    cls = model_class or _class_of(name, options)
    cls = getattr(transformers, cls) if isinstance(cls, str) else cls
    # As in transformers, a checkpoint's own scheme comes before the one that is asked for.
    asked = schemes.method(options.get("quantization_config") or options)
    if method := schemes.method_of(stored := _stored_config(name, options)) or asked:
        options |= foreign_loading.placement(stored, options, ranks.device, adapts)
    return _Request(name, cls, options, bool(model_class), method)


def _read_diffusers_request(
    source: diffusers_source.Source, model_class: Any, given: dict[str, Any]
) -> _Request:
    cls = diffusers_source.model_class(source, model_class)
    options = diffusers_source.options(source, _options(given))
    if (options | source.entries("config.json")).get("quantization_config"):
        warn(
            "diffusers quantises a model whole, so each rank holds all of this one until it is "
            "sharded."
        )
    return _Request(source.name, cls, options, False, None, is_diffusers=True)


def _stored_config(name: str, options: dict[str, Any]) -> Any:
    """Its entries, whatever its class."""
    import transformers

    if hasattr(given := options.get("config"), "model_type"):
        return given
    where = {key: options[key] for key in _LOCATION if key in options}
    return transformers.PretrainedConfig.get_config_dict(given or name, **where)[0]


def _load(request: _Request) -> Any:
    model, report = request.cls.from_pretrained(request.name, **request.options)
    # A class of the user's choice may bring a new head, but no block is ever left to chance.
    missing = [k for k in report["missing_keys"] if not request.may_add_head or _in_block(model, k)]
    if missing:
        raise FsdpFixError(
            f"The source lacks {listed(missing)}, which would start from random values. "
            "Restore its files; for a model with a new head, pass model_class."
        )
    return model


def _in_block(model: Any, key: str) -> bool:
    return key.startswith(f"{model.base_model_prefix}.") and bool(re.search(r"\.\d+\.", key))


def _options(given: dict[str, Any]) -> dict[str, Any]:
    import transformers

    options = dict(given)
    if options.get("use_safetensors") is False or options.get("weights_only") is False:
        raise FsdpFixError(
            "Only safetensors files are read, since a pickle can run code. To read one that you "
            "trust, load the model with transformers and call apply_fsdp2."
        )
    for key in ("tp_plan", "tp_size", "device_mesh"):
        if options.get(key) is not None:
            raise FsdpFixError(f"{key} does not apply. Ask for that with distributed_config.")
    for key in ("device_map", "output_loading_info"):
        if options.get(key):
            raise FsdpFixError(f"{key} does not apply: FSDP places the weights. Leave it out.")
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    renamed = hasattr(transformers.PretrainedConfig(), "dtype")  # in transformers 4.56
    options["dtype" if renamed else "torch_dtype"] = dtypes[0] or dtypes[1] or "auto"
    return options | {
        "use_safetensors": True,
        "low_cpu_mem_usage": True,
        "output_loading_info": True,
    }


def _class_of(name: str, options: dict[str, Any]) -> Any:
    import transformers

    where = {key: options[key] for key in _LOCATION if key in options}
    config = options.get("config") or transformers.AutoConfig.from_pretrained(name, **where)
    for architecture in config.architectures or ():
        for auto, target in (getattr(config, "auto_map", None) or {}).items():
            if options.get("trust_remote_code") and str(target).endswith(f".{architecture}"):
                return getattr(transformers, auto)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    raise FsdpFixError(
        f"Its config names the model class {config.architectures}, which transformers does not "
        "have. Pass one, as in model_class=transformers.AutoModelForCausalLM."
    )

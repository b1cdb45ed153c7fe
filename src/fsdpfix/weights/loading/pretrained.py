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
from ...planning.sizes import parse_compile, parse_replicate, parse_resident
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
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # transformers' threads would cast all weights ahead of time
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "False",  # or only the first rank would get weights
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
        parse_resident(resident)
        parse_replicate(replicate_adapters)
        parse_compile(compile)
        sizes = model_parallel.read(distributed_config, fsdp_kwargs)
        fsdp_kwargs = {**checks.as_keywords(fsdp_kwargs), "mesh": None if sizes else mesh}
        load = _load_options(source, model_class, hf_kwargs, ranks, adapter is not None)
        peft_config, saved = _read_adapter(adapter, adapter_options, load)
        if sizes and load.is_diffusers:
            raise FsdpFixError("distributed_config is for transformers' models. Leave it out.")
        if sizes:
            model_parallel.require_unquantized(load.method)
    lines = quantized.describe(load.method, peft_config, bool(sizes))
    consistency.require_same([*lines, f"distributed_config={sizes and vars(sizes)}"], ranks)
    if sizes:
        model = _build_distributed(load, peft_config, sizes, ranks)
    else:
        model = _build(load, peft_config, fsdp_kwargs)
    apply_fsdp2(
        model,
        fsdp_kwargs,
        config,
        resident=resident,
        replicate_adapters=replicate_adapters,
        compile=compile,
    )
    if saved is not None:
        name = _component(load)
        load_adapter({name: model} if name else model, saved, check_base=check_base)
    return model.train()


@dataclass(frozen=True)
class _LoadOptions:
    """The arguments of `from_pretrained` that say what to load, once they are checked."""

    name: str
    cls: Any
    options: dict[str, Any]  # for `cls.from_pretrained`
    may_add_head: bool  # the user chose the class, so the files may lack its head
    method: str | None  # the quantisation method
    is_diffusers: bool = False


def _cache_remote_code(source: Any, given: dict[str, Any], ranks: Ranks) -> None:
    """Have the first rank, and then one rank on each machine, cache the model's remote code.

    transformers copies those files in place, so another rank could import one that is half written.
    """
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    machines = ranks.gather(socket.gethostname())
    where = {key: given[key] for key in (*_HUB, "revision", "code_revision") if key in given}
    for is_turn in ranks.is_first, machines.index(socket.gethostname()) == ranks.position:
        with ranks.raise_on_all_ranks(_ACTION), suppress(Exception):  # the load reports any error
            name = os.path.expanduser(source)
            config = _stored_config(name, given) if is_turn else {}
            entries = config if isinstance(config, dict) else vars(config)
            for auto, reference in entries.get("auto_map", {}).items():
                if auto.startswith(("AutoConfig", "AutoModel")):
                    with suppress(Exception):  # a class that the load does not need may not import
                        get_class_from_dynamic_module(reference, name, **where)


def _build_distributed(load: _LoadOptions, adapter: Any, sizes: Any, ranks: Ranks) -> Any:
    """The model with its adapter, sharded by transformers. Each rank reads only its own shards."""
    options = load.options | {"distributed_config": sizes}
    with ranks.raise_on_all_ranks(_ACTION), _loader_settings(quiet=not ranks.is_first):
        model = _load(replace(load, options=options))
    with ranks.raise_on_all_ranks(_ACTION):
        if adapter is not None:
            model = model_parallel.add_adapter(model, copy.deepcopy(adapter), ranks)
    return model


def _build(load: _LoadOptions, adapter: Any, fsdp_kwargs: Mapping[str, Any]) -> Any:
    """The model with its adapter. An FP8 one that cannot stay in FP8 is loaded a second time."""
    if load.method != "fp8":
        return _load_and_adapt(load, adapter, fsdp_kwargs, None)
    ranks = Ranks.of_mesh(fsdp_kwargs["mesh"])
    if fp8.is_plain_lora(adapter):
        start, keeping = random_state.collect(ranks.device), fp8_loading.Keeping(True)
        try:
            model = _load_and_adapt(load, adapter, fsdp_kwargs, keeping)
            if not keeping.overruled or fp8.adapts_only_outputs(model):
                return model
            del model
        except FsdpFixError:  # FP4 experts, or scales that transformers cannot fuse
            if not ranks.maximum([keeping.overruled])[0]:
                raise
        random_state.restore(start)
    return _load_and_adapt(load, adapter, fsdp_kwargs, fp8_loading.Keeping(False))


def _load_and_adapt(
    load: _LoadOptions,
    adapter: Any,
    fsdp_kwargs: Mapping[str, Any],
    keeping: fp8_loading.Keeping | None,
) -> Any:
    """Load the model and add the adapter, without any rank holding all weights in its own memory.

    Quantised weights are sharded as they arrive, and the others are mapped from files.
    """
    mesh, ranks = fsdp_kwargs["mesh"], Ranks.of_mesh(fsdp_kwargs["mesh"])
    offloads = hasattr(fsdp_kwargs.get("offload_policy"), "pin_memory")
    action = f"{_ACTION}, which is quantised with {load.method}" if load.method else _ACTION
    load_id, lines = ranks.gather(os.urandom(8).hex())[0], list[str]()
    with ExitStack() as outer:
        with ranks.raise_on_all_ranks(action), ExitStack() as stack:
            stack.enter_context(_loader_settings(quiet=not ranks.is_first))
            if keeping:
                stack.enter_context(keeping.while_loading())
            if load.method in schemes.SUPPORTED:
                device = torch.device("cpu") if offloads else ranks.device
                lines = stack.enter_context(quantized.sharding_on_arrival(mesh, device))
            # This hook must run after the one above, which moves unquantised weights to the CPU.
            to_file = outer.enter_context(mapped_parameters(load_id))
            if load.is_diffusers:
                stack.enter_context(diffusers_source.calling_on_each_parameter(to_file))
            model = _load(load)
        if load.method in schemes.SUPPORTED:
            quantized.require_same_weights([*lines, str(keeping)], ranks)
            quantized.warn_if_unsharded(model)
        foreign_loading.warn_if_dequantized(model, load.method, load.options)
        with ranks.raise_on_all_ranks(action):
            if keeping and keeping.overruled:
                fp8_loading.dequantize_in_calls(model)
            if adapter is not None:
                model = quantized.add_adapter(model, copy.deepcopy(adapter), ranks)
    return model


def _read_adapter(
    adapter: Any, hub_options: dict[str, Any], load: _LoadOptions
) -> tuple[Any, Path | None]:
    """The PEFT config to add, and the path of the saved weights to load into it, if any."""
    if isinstance(adapter, str | os.PathLike):
        folder = adapter_folder.find(adapter, "default", **hub_options)
        # A bad file is refused before the long load.
        config = components.read(folder, _component(load)).config
        config.inference_mode = False
        return config, folder
    if adapter is not None and not hasattr(adapter, "peft_type"):
        raise FsdpFixError(
            f"adapter is a {type(adapter).__name__}. Pass a PEFT config such as peft.LoraConfig, "
            "or the folder of a saved adapter."
        )
    return adapter, None


def _component(load: _LoadOptions) -> str | None:
    """What a pipeline's LoRA file calls this model."""
    if load.is_diffusers:
        return components.name_of(load.cls)
    last = Path(load.name, load.options.get("subfolder") or "").name
    return last if re.fullmatch(r"text_encoder(_\d)?", last) else None


@contextmanager
def _loader_settings(quiet: bool) -> Iterator[None]:
    """Inside, transformers loads one weight at a time, on every rank. `quiet` hides its bars."""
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


def _load_options(
    source: folders.StrPath, model_class: Any, given: dict[str, Any], ranks: Ranks, adapts: bool
) -> _LoadOptions:
    import transformers

    folders.require_no_file(folder := folders.as_path(source))
    local = folder.is_dir() or not isinstance(source, str) or source.startswith(("/", ".", "~"))
    name = str(folder) if local else str(source)
    if local:
        folders.require_folder(folder)  # or the hub would be asked for it
    if diffusers_model := diffusers_source.find(name, given):
        return _diffusers_load_options(diffusers_model, model_class, given)
    if local:
        model_folder.require_loadable(folder / given.get("subfolder", ""))
    options = _loader_kwargs(given)
    cls = model_class or _class_of(name, options)
    cls = getattr(transformers, cls) if isinstance(cls, str) else cls
    # As in transformers, a checkpoint's own scheme comes before the one that is asked for.
    asked = schemes.method(options.get("quantization_config") or options)
    if method := schemes.method_of(stored := _stored_config(name, options)) or asked:
        options |= foreign_loading.placement(stored, options, ranks.device, adapts)
    return _LoadOptions(name, cls, options, bool(model_class), method)


def _diffusers_load_options(
    source: diffusers_source.Source, model_class: Any, given: dict[str, Any]
) -> _LoadOptions:
    cls = diffusers_source.model_class(source, model_class)
    options = diffusers_source.options(source, _loader_kwargs(given))
    if (options | source.entries("config.json")).get("quantization_config"):
        warn(
            "diffusers quantises a model before it can be sharded, so until then each rank holds "
            "all of this one."
        )
    return _LoadOptions(source.name, cls, options, False, None, is_diffusers=True)


def _stored_config(name: str, options: dict[str, Any]) -> Any:
    """The config that was passed, or else the entries of `config.json`, which need no class."""
    import transformers

    if hasattr(given := options.get("config"), "model_type"):
        return given
    where = {key: options[key] for key in _LOCATION if key in options}
    return transformers.PretrainedConfig.get_config_dict(given or name, **where)[0]


def _load(load: _LoadOptions) -> Any:
    """Call the library's `from_pretrained`, and refuse files that lack some of the weights."""
    model, report = load.cls.from_pretrained(load.name, **load.options)
    # A class that the user chose may bring a new head, but a block must never start at random.
    missing = [k for k in report["missing_keys"] if not load.may_add_head or _in_block(model, k)]
    if missing:
        raise FsdpFixError(
            f"The source lacks {listed(missing)}, which would start from random values. "
            "Restore its files; for a model with a new head, pass model_class."
        )
    return model


def _in_block(model: Any, key: str) -> bool:
    return key.startswith(f"{model.base_model_prefix}.") and bool(re.search(r"\.\d+\.", key))


def _loader_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the library's `from_pretrained`. Refuse those that do not apply."""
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
    """The transformers class that the model's config names."""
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

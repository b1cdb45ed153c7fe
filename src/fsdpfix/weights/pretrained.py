"""`from_pretrained`: from transformers' files to a sharded model that is ready to train."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..compat import fsdp2
from ..distributed.ranks import Ranks, require_process_group
from ..errors import FsdpFixError, listed
from ..planning.sizes import parse_budget, parse_replicate
from ..wrap import apply_fsdp2
from .adapter_loading import load_adapter
from .formats import adapter_folder, folders, model_folder
from .mmap import mapped_parameters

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
    replicate_adapters: bool = False,
    model_class: Any = None,
    check_base: bool = True,
    **hf_kwargs: Any,
) -> Any:
    """Load a transformers model, add an adapter and shard it with FSDP2. Every rank must call this.

    Args:
        source: a hub name or a folder, with safetensors weights.
        adapter: a PEFT config, or the folder or hub name of a saved adapter to train further.
        fsdp_kwargs, config, resident, replicate_adapters: as for `apply_fsdp2`. A transformers
            config may be given as `config` instead, and goes to transformers.
        model_class: such as `AutoModelForSequenceClassification`. By default, the source's.
        check_base: as for `load_adapter`.
        hf_kwargs: for transformers' `from_pretrained`. `dtype` is the source's by default.

    Returns:
        The model in training mode: a `PeftModel` if there is an adapter.
    """
    fsdp2.keywords()
    require_process_group("from_pretrained")
    mesh = fsdp_kwargs.get("mesh") if isinstance(fsdp_kwargs, Mapping) else None
    ranks = Ranks.of_mesh(mesh) if hasattr(mesh, "get_group") else Ranks.of_group()
    if hasattr(config, "model_type") and hasattr(config, "save_pretrained"):
        hf_kwargs["config"], config = config, None
    load_id = ranks.gather(os.urandom(8).hex())[0]
    with mapped_parameters(load_id), ranks.raise_on_all_ranks("load the model"):
        parse_budget(resident)
        parse_replicate(replicate_adapters)
        peft_config, saved = _read_adapter(adapter, hf_kwargs)
        with _loader_settings(quiet=not ranks.is_first):
            model = _load(source, model_class, hf_kwargs, ranks)
        if peft_config is not None:
            import peft

            model = peft.get_peft_model(model, peft_config)
    apply_fsdp2(
        model, fsdp_kwargs, config, resident=resident, replicate_adapters=replicate_adapters
    )
    if saved is not None:
        load_adapter(model, saved, check_base=check_base)
    return model.train()


def _read_adapter(adapter: Any, hf_kwargs: dict[str, Any]) -> tuple[Any, Path | None]:
    if isinstance(adapter, str | os.PathLike):
        options = {key: hf_kwargs[key] for key in _HUB if key in hf_kwargs}
        folder = adapter_folder.find(adapter, "default", **options)
        config = adapter_folder.read(folder).config  # a bad file is refused before the long load
        config.inference_mode = False
        return config, folder
    if adapter is not None and not hasattr(adapter, "peft_type"):
        raise FsdpFixError(
            f"adapter is a {type(adapter).__name__}. Pass a PEFT config such as peft.LoraConfig, "
            "or the folder of a saved adapter."
        )
    return copy.deepcopy(adapter), None  # PEFT writes to it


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


def _load(source: folders.StrPath, model_class: Any, given: dict[str, Any], ranks: Ranks) -> Any:
    import transformers

    folder = folders.as_path(source)
    local = folder.is_dir() or not isinstance(source, str) or source.startswith(("/", ".", "~"))
    name = str(folder) if local else str(source)
    if local:
        model_folder.require_loadable(folder / given.get("subfolder", ""))
    options = _options(given, ranks)
    cls = model_class or _class_of(name, options)
    cls = getattr(transformers, cls) if isinstance(cls, str) else cls
    model, report = cls.from_pretrained(name, **options)
    # A class of the user's choice may bring a new head, but no block is ever left to chance.
    missing = [k for k in report["missing_keys"] if not model_class or _in_block(model, k)]
    if missing:
        raise FsdpFixError(
            f"The source lacks {listed(missing)}, which would start from random values. "
            "Restore its files; for a model with a new head, pass model_class."
        )
    return model


def _in_block(model: Any, key: str) -> bool:
    return key.startswith(f"{model.base_model_prefix}.") and bool(re.search(r"\.\d+\.", key))


def _options(given: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    import transformers

    options = dict(given)
    if options.get("use_safetensors") is False or options.get("weights_only") is False:
        raise FsdpFixError(
            "Only safetensors files are read, since a pickle can run code. To read one that you "
            "trust, load the model with transformers and call apply_fsdp2."
        )
    for key in ("device_map", "tp_plan", "distributed_config", "output_loading_info"):
        if options.get(key):
            raise FsdpFixError(f"{key} does not apply: FSDP places the weights. Leave it out.")
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    renamed = hasattr(transformers.PretrainedConfig(), "dtype")  # in transformers 4.56
    options["dtype" if renamed else "torch_dtype"] = dtypes[0] or dtypes[1] or "auto"
    if options.get("quantization_config") is not None:
        options["device_map"] = {"": ranks.device}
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

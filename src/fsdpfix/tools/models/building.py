"""Building a model and its adapter from configs, with random weights or none."""

import copy
import itertools
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import FsdpFixError
from ...weights.adapters import adapter_folder
from ...weights.adapters.adapter_folder import LORA
from ..files import read_json
from . import diffusion, sources

MOST_MODULES = 300_000  # 61 blocks of 384 separate experts make 120,000
ALL_LINEAR = "all-linear"
# A config that names no architecture is built by the first of these that supports it.
_AUTO_CLASSES = [
    "AutoModelForImageTextToText",
    "AutoModelForVision2Seq",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModelForMultimodalLM",
    "AutoModelForCTC",
    "AutoModelForZeroShotImageClassification",
    "AutoModelForImageClassification",
    "AutoModelForAudioClassification",
    "AutoModel",
]


@dataclass(frozen=True)
class Recipe:
    """Everything that is needed to build a model and its adapter."""

    config: Any
    dtype: torch.dtype
    adapter: Any = None  # a PEFT config
    trust_remote_code: bool = False
    first_blocks: tuple[str, int] | None = None  # a list of blocks, and how many of them to keep

    @property
    def is_diffusers(self) -> bool:
        return isinstance(self.config, diffusion.Config)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.config.notes if self.is_diffusers else ()

    def base(self) -> nn.Module:
        """The model without its adapter, with random weights, on the default device."""
        modules, before = itertools.count(1), torch.get_default_dtype()

        def count_module(*unused: Any) -> None:
            # Counts that are each within their limit may still multiply to far too many.
            if next(modules) > MOST_MODULES:
                raise FsdpFixError(f"The model is over the limit of {MOST_MODULES:,} modules.")

        torch.set_default_dtype(self.dtype)
        try:
            with nn.modules.module.register_module_module_registration_hook(count_module):
                model = _instantiate(copy.deepcopy(self.config), self.dtype, self.trust_remote_code)
        except FsdpFixError:
            raise
        except Exception as error:
            raise FsdpFixError(
                f"Cannot build a model from this config. {type(error).__name__}: {error}"
            ) from error
        finally:
            torch.set_default_dtype(before)
        if self.first_blocks:
            blocks: Any = model.get_submodule(self.first_blocks[0])
            del blocks[self.first_blocks[1] :]
        return model

    def adapter_for(self, base: nn.Module) -> Any:
        """A copy of the adapter's config, with "all-linear" expanded to the layers of `base`. Call
        it before `base` is quantised, which changes the layers' types."""
        adapter = copy.deepcopy(self.adapter)
        if getattr(adapter, "target_modules", None) == ALL_LINEAR and not _left_to_peft(base):
            adapter.target_modules = _linear_layers(base)
        return adapter

    def build(self) -> nn.Module:
        base = self.base()
        return with_adapter(base, self.adapter_for(base))

    def on_meta(self) -> nn.Module:
        with torch.device("meta"):
            return self.build()


def with_adapter(base: nn.Module, adapter: Any) -> nn.Module:
    if adapter is None:
        return base
    try:
        return sources.require("peft").get_peft_model(base, adapter)
    except Exception as error:
        raise FsdpFixError(f"PEFT cannot add the adapter: {str(error)[:400]}") from error


def lora(rank: int, targets: Any) -> Any:
    """A LoRA config. `targets` is "all-linear", names with commas, a list, or a pattern."""
    if rank == 0:
        return None
    parts = [targets] if isinstance(targets, str) else targets
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise FsdpFixError(f"The targets are {targets!r}. Give layer names, or {ALL_LINEAR}.")
    if len(parts) == 1 and (parts[0] == ALL_LINEAR or set(parts[0]) & set("*|(\\")):
        names: Any = parts[0]
    else:
        names = [name for part in parts for name in part.replace(",", " ").split()]
    if not names:
        raise FsdpFixError(f"The targets are empty. Give layer names, or {ALL_LINEAR}.")
    return sources.require("peft").LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names)


def saved_adapter(source: str) -> Any:
    """The config of a saved adapter, ready for training."""
    given = Path(source).expanduser()
    weights = given if given.is_file() else given / LORA
    if weights.suffix == ".safetensors" and weights.is_file():
        if not weights.with_name("adapter_config.json").exists():
            raise FsdpFixError(
                f"{weights} has no adapter_config.json beside it, and --adapter reads only that. "
                "Give the adapter's --rank and --targets."
            )
        source = str(weights.parent)
    path = sources.locate(source, "adapter_config.json")
    raw = read_json(path)
    if "peft_type" not in raw:
        raise FsdpFixError(f"{path} has no peft_type. Is it an adapter's config?")
    raw["inference_mode"] = False
    if isinstance(raw.get("init_lora_weights"), str):
        raw["init_lora_weights"] = (
            True  # PiSSA and the like need real weights; the shapes are equal
        )
    sources.require("peft")
    cls = adapter_folder.config_class(path, raw)
    try:
        with tempfile.TemporaryDirectory() as folder:  # PEFT reads only strict JSON
            Path(folder, "adapter_config.json").write_text(json.dumps(raw))
            return cls.from_pretrained(folder)
    except Exception as error:
        raise FsdpFixError(f"PEFT rejects {path}. {type(error).__name__}: {error}") from error


def describe_adapter(adapter: Any) -> str:
    if adapter is None:
        return "none (every weight is trained)"
    kind = str(getattr(adapter.peft_type, "value", adapter.peft_type))
    rank, targets = getattr(adapter, "r", None), getattr(adapter, "target_modules", None) or ()
    names = [targets] if isinstance(targets, str) else sorted(targets)
    where = ", ".join(names) if len(names) <= 8 else f"{len(names)} layers"
    return kind.replace("LORA", "LoRA") + f" r={rank}" * bool(rank) + f" on {where}" * bool(names)


def _instantiate(config: Any, dtype: torch.dtype, trusted: bool) -> nn.Module:
    if isinstance(config, diffusion.Config):
        return diffusion.instantiate(config, dtype)
    hf = sources.require("transformers")
    remote = [name for name in getattr(config, "auto_map", None) or () if name in _AUTO_CLASSES]
    if trusted and remote:
        auto = getattr(hf, min(remote, key=_AUTO_CLASSES.index))
        return auto.from_config(config, trust_remote_code=True).to(dtype)
    for each in sources.all_configs(config):
        vars(each).update({key: dtype for key in ("dtype", "torch_dtype") if key in vars(each)})
    config.architectures = config.architectures or []
    for name in config.architectures:
        cls = getattr(hf, str(name), None)
        if isinstance(cls, type) and isinstance(config, getattr(cls, "config_class", None) or ()):
            return cls(config)
    for auto in filter(None, (getattr(hf, name, None) for name in _AUTO_CLASSES)):
        try:
            return auto.from_config(config, trust_remote_code=False)
        except ValueError as error:
            if not re.search("Unrecognized configuration class|custom code", str(error)):
                raise
    raise FsdpFixError(f"transformers has no model class for {type(config).__name__}.")


def dtype_of(config: Any) -> torch.dtype:
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def _is_mixer(module: nn.Module) -> bool:
    """A state-space layer, which hands its `out_proj` to a fused kernel."""
    return hasattr(module, "A_log") and hasattr(module, "D")


def _left_to_peft(model: nn.Module) -> bool:
    """Whether to let PEFT expand "all-linear" itself. Only PEFT's expansion reaches fused experts,
    which are parameters and not layers."""
    fused = any(p.ndim == 3 and ".experts." in name for name, p in model.named_parameters())
    # But PEFT would also adapt a router that subclasses Linear and returns a tuple, and a mixer.
    odd = (isinstance(each, nn.Linear) and type(each) is not nn.Linear for each in model.modules())
    return fused and not any(odd) and not any(map(_is_mixer, model.modules()))


def _linear_layers(model: Any) -> list[str]:
    """The layers that PEFT's "all-linear" means, found here so that it works on any PEFT version,
    without those that PEFT refuses or that the model never calls."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    names = [
        f"{path}.{key}".lstrip(".")
        for path, parent in model.named_modules()
        if not isinstance(parent, nn.MultiheadAttention)
        for key, layer in parent.named_children()
        if type(layer).__name__.endswith(("Conv1D", "Linear"))
        and (isinstance(layer, nn.Linear) or hasattr(layer, "nf"))
        and not (layer is head or key == "lm_head" or (key == "out_proj" and _is_mixer(parent)))
    ]
    if not names:
        raise FsdpFixError("The model has no linear layers. Name others with --targets.")
    return names

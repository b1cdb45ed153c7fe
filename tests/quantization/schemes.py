"""Each supported scheme, as a folder and the keywords that load it."""

import contextlib
import copy

import peft
import pytest
import torch
import transformers as hf
from harness import device, is_installed, run_alone
from harness.layouts import seeded
from scenarios import models

import fsdpfix
from fsdpfix.compat import subclasses
from fsdpfix.quantization import bnb

with contextlib.suppress(ImportError):  # once, so that forked ranks find it loaded
    import torchao.quantization  # noqa: F401


def llama(**sizes):
    """The least size that every scheme divides into its blocks."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4} | sizes
    return models.llama(**sizes)


def mixtral():
    sizes = {**models.SIZES, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(**sizes, num_local_experts=4, num_key_value_heads=4)
    )


def _four_bit(**options):
    return hf.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)


def _torchao(name):
    from torchao import quantization
    from torchao.prototype import _nf4tensor_api

    return hf.TorchAoConfig(getattr(_nf4tensor_api if "NF4" in name else quantization, name)())


CONFIGS = {
    "nf4": _four_bit,
    "fp4-nested-bf16": lambda: _four_bit(
        bnb_4bit_quant_type="fp4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=torch.bfloat16,
    ),
    "int8": lambda: hf.BitsAndBytesConfig(load_in_8bit=True),
    "torchao-nf4": lambda: _torchao("NF4WeightOnlyConfig"),
    "torchao-int8": lambda: _torchao("Int8WeightOnlyConfig"),
    "torchao-float8": lambda: _torchao("Float8WeightOnlyConfig"),
}
STORED = ["nf4-stored", "int8-stored", "torchao-int8-stored", "fp8"]
NAMES = [*CONFIGS, *STORED]


def each(quick=(), slow=(), names=NAMES):
    """Test parameters. Those that are neither `quick` nor `slow` are left to the nightly tier."""

    def marks(name):
        library = "torchao" if "torchao" in name else "bitsandbytes"
        yield pytest.mark.skipif(not is_installed(library), reason=f"no {library}")
        yield from [pytest.mark.slow] * (name not in quick)
        yield from [pytest.mark.extra] * (name not in (*quick, *slow))

    return [pytest.param(name, marks=list(marks(name))) for name in names]


def save_as_fp8(model, folder, block=(32, 32)):
    """As DeepSeek's and Qwen's checkpoints are. transformers makes one only on a GPU."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name, weight in list(weights.items()):
        if ".layers." in name and weight.ndim == 2 and not name.endswith("gate.weight"):
            blocks = weight.float().unflatten(0, (-1, block[0])).unflatten(2, (-1, block[1]))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            weights[name] = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    model.config.quantization_config = scheme
    model.config.save_pretrained(folder)


class Source:
    def __init__(self, name, folder, build=llama):
        self.name, self.folder = name, folder / "base"
        run_alone(lambda: self._save(build), timeout=600)

    def _save(self, build):
        if self.name == "fp8":
            return save_as_fp8(seeded(build), self.folder)
        plain = self.folder.with_name("plain") if self.name in STORED else self.folder
        seeded(build).save_pretrained(plain)
        if self.name in STORED:
            config = CONFIGS[self.name.removesuffix("-stored")]()
            where = {"": device()}
            hf.AutoModelForCausalLM.from_pretrained(
                plain, quantization_config=config, device_map=where
            ).save_pretrained(self.folder)

    def keywords(self):
        return {} if self.name in STORED else {"quantization_config": CONFIGS[self.name]()}

    def whole(self, adapter=None, **options):
        """As one process loads it. Without a GPU, that dequantises FP8."""
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_pretrained(
            self.folder, device_map={"": device()}, **self.keywords(), **{"dtype": "auto"} | options
        )
        for layer in model.modules():  # some CPUs would evaluate with other kernels
            vars(layer).update({k: False for k in vars(layer) if k.startswith("support_avx")})
        return peft.get_peft_model(model, copy.deepcopy(adapter or lora())).train()

    def in_shards(self, adapter=None, **options):
        torch.manual_seed(0)
        return fsdpfix.from_pretrained(
            self.folder, adapter=adapter or lora(), **self.keywords(), **options
        )


def lora(**options):
    targets = {"target_modules": models.LLAMA_LINEARS, "init_lora_weights": False}
    return peft.LoraConfig(**{"r": 2, **targets, **options})


def bits(model):
    """Each parameter's class, with all the bytes that it takes to decode it."""

    def read(module, param):
        parts = [*subclasses.leaves(param), *bnb.scales(param)]
        if hasattr(param, "SCB") and param.SCB is None:
            parts.append(module.state.SCB)
        flat = (
            part.data.as_subclass(torch.Tensor)
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            for part in parts
        )
        return type(param).__name__, [part.view(torch.uint8).numpy().tobytes() for part in flat]

    return {
        f"{prefix}.{key}": read(module, param)
        for prefix, module in model.named_modules()
        for key, param in module.named_parameters(recurse=False)
    }

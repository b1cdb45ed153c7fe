"""`--quantize`, and the scheme in a checkpoint's config."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

from fsdpfix.compat import subclasses, tensors
from fsdpfix.tools.check import command as check
from fsdpfix.tools.models.schemes import NAMED

from .test_commands import (  # noqa: F401
    LLAMA_70B,
    SMALL,
    assert_refused,
    cli,
    planned,
    runs_on_cpu,
    write,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(hf.__version__.startswith("4."), reason="needs transformers 5"),
]
extra = pytest.mark.extra
LLAMA = {**SMALL, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
MIXTRAL = {"model_type": "mixtral", "architectures": None, "num_local_experts": 4}
BNB, FP8 = {"quant_method": "bitsandbytes"}, {"quant_method": "fp8"}
NF4 = {**BNB, "load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
GPTQ = {"quant_method": "gptq", "bits": 4}


def torchao(kind, **fields):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": kind, "_data": fields}}}


@pytest.fixture
def run(request):
    command = request.getfixturevalue("cli")
    configure()
    return command


def configure(saved=None, **changes):
    write("model/config.json", json.dumps({**LLAMA, "quantization_config": saved, **changes}))


def needs(scheme):
    pytest.importorskip(NAMED[scheme].library)


@pytest.mark.parametrize(
    ("scheme", "saved"),
    [
        ("nf4", NF4 | {"bnb_4bit_quant_storage": None, "llm_int8_skip_modules": None}),
        ("nf4", NF4 | {"bnb_4bit_quant_storage": "torch.uint8", "load_in_8bit": None}),
        ("fp4", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
        ("int8", {"load_in_8bit": True, "llm_int8_threshold": 6}),
        ("fp8", FP8),
        ("fp8", FP8 | {"fmt": "e4m3", "scale_fmt": None, "ignored_layers": ["lm_head"]}),
        ("torchao-int8", torchao("Int8WeightOnlyConfig", group_size=None)),
        ("torchao-int8", {"quant_method": "torchao", "quant_type": "int8_weight_only"}),
        ("torchao-float8", torchao("Float8WeightOnlyConfig")),
        ("torchao-nf4", torchao("NF4WeightOnlyConfig")),
    ],
)
def test_a_config_gives_the_plan_of_its_flag(run, scheme, saved):
    want = planned(run, "--quantize", scheme)
    configure(saved)
    assert planned(run) == planned(run, "--quantize", scheme) == want
    assert want["quantization"] == scheme


def test_the_config_of_a_text_model_counts(run):
    parts = {"model_type": "llava", "vision_config": {"num_hidden_layers": 2}}
    write(
        "model/config.json",
        json.dumps(parts | {"text_config": LLAMA | {"quantization_config": NF4}}),
    )
    assert planned(run)["quantization"] == "nf4"


def test_load_in_4bit_takes_either_kind(run):
    assert planned(run, "--load-in-4bit") == planned(run, "--quantize", "NF4")
    configure({"load_in_4bit": True})
    assert planned(run, "--load-in-4bit")["quantization"] == "fp4"
    configure(GPTQ)
    assert planned(run, "--load-in-4bit")["quantization"] == "nf4"


@pytest.mark.parametrize("scheme", ["nf4", "fp8", "torchao-int8"])
def test_counts_stay_logical_and_plain_experts_are_named(run, scheme):
    def counts(facts):
        units = [unit["numel"] for unit in facts["units"]]
        return facts["numel"], facts["trainable_numel"], units, facts["estimate"]["compute_seconds"]

    configure(**MIXTRAL)
    flags = ["--tokens", "8", "--tflops", "1", "--bandwidth", "1GB/s"]
    facts = planned(run, *flags, "--quantize", scheme)
    assert counts(facts) == counts(planned(run, *flags))
    # 2 blocks of 4 experts, each with 3 matrices of 256 x 384 in 2 bytes
    note = "need a GPU with FP8" if scheme == "fp8" else "they take 4.50 MiB"
    assert sum(note in each for each in facts["notes"]) == 1


@pytest.mark.parametrize(
    ("saved", "flags", "note"),
    [
        (GPTQ, "", "with gptq, which this command does not support"),
        ({"bits": 4, "group_size": 64}, "", "no quant_method"),
        (torchao("Int4WeightOnlyConfig"), "", "torchao's Int4WeightOnlyConfig"),
        (FP8 | {"dequantize": True}, "", "asks to be dequantised"),
        (NF4, "--rank 0", "only under an adapter"),
    ],
)
def test_a_scheme_that_is_not_counted_is_named(run, saved, flags, note):
    want = planned(run, *flags.split())
    configure(saved)
    facts = planned(run, *flags.split())
    assert note in facts["notes"].pop() and facts == want


@pytest.mark.parametrize(
    ("saved", "flags", "message"),
    [
        (None, "--quantize gptq", "'gptq' is not one of nf4, fp4"),
        (None, "--quantize int8 --rank 0", "--quantize int8 needs an adapter"),
        (None, "--quantize int8 --load-in-4bit", "--load-in-4bit contradicts --quantize int8"),
        (FP8, "--quantize nf4", "nf4 contradicts the checkpoint, which is quantised with fp8"),
        ("nf4", "", 'quantization_config is "nf4"'),
        (BNB, "", "exactly one of load_in_4bit and load_in_8bit"),
        ({"quant_method": ["fp8"]}, "", 'quant_method = ["fp8"]'),
        ({"load_in_4bit": "false"}, "", 'load_in_4bit = "false". Give true or false'),
        (NF4 | {"bnb_4bit_quant_type": "int4"}, "", "Give fp4 or nf4"),
        (NF4 | {"llm_int8_skip_modules": "lm_head"}, "", "Give a list of module names"),
        (FP8 | {"modules_to_not_convert": ["*.gate"]}, "", "'*.gate' in modules_to_not_convert"),
        (FP8 | {"weight_block_size": [128, 0]}, "", "weight_block_size = [128, 0]"),
        ({"quant_method": "torchao"}, "", "quant_type names no config class"),
        (torchao("Int8WeightOnlyConfig", group_size=256), "", "384 columns are not a multiple"),
    ],
)
def test_refusals(run, saved, flags, message):
    configure(saved)
    assert_refused(run("plan", "model", "--world-size", "2", *flags.split()), message)


@extra
def test_plan_needs_neither_library(run):
    want = planned(run, "--quantize", "nf4"), planned(run, "--quantize", "torchao-nf4")
    code = """
import sys
sys.modules.update(bitsandbytes=None, torchao=None)
from fsdpfix.cli import main
for scheme in "nf4", "torchao-nf4":
    assert main(["plan", "model", "--world-size", "4", "--json", "--quantize", scheme]) == 0
    assert main(["check", "model", "--quantize", scheme]) == 2
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "".join(json.dumps(each, indent=2) + "\n" for each in want), done.stderr
    assert "pip install bitsandbytes" in done.stderr and "pip install torchao" in done.stderr


@extra
def test_the_docs_show_the_real_plan_of_a_70b_model(run):
    write("llama-70b/config.json", json.dumps(LLAMA_70B))
    with open(os.path.join(os.path.dirname(__file__), "../../docs/cli.md")) as docs:
        example = docs.read().partition("$ fsdpfix plan llama-70b")[2].partition("```")[0]
    flags, *excerpts = example.replace("\\\n", "").split("...\n")
    out = run("plan", "llama-70b", *flags.split())[1]
    assert excerpts
    for excerpt in excerpts:
        assert excerpt in out


@runs_on_cpu
@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=[extra] * (name != "nf4")) for name in NAMED]
)
def test_check_trains_a_quantised_base(run, scheme, monkeypatch):
    def shard(generation, request, model, real=check._shard):
        layers = [layer for name, layer in model.named_modules() if name.endswith("base_layer")]
        assert len(layers) == 14
        assert all(
            subclasses.nbytes(x.weight) < 1.1 * x.in_features * x.out_features for x in layers
        )
        return real(generation, request, model)

    needs(scheme)
    monkeypatch.setattr(check, "_shard", shard)
    status, out, err = run("check", "model", "--steps", "2", "--quantize", scheme)
    assert status == 0 and f"quantised with {scheme}" in out, out + err
    assert ("No FP8 matrix product runs" in out) == (scheme == "fp8")


@extra
@runs_on_cpu
@pytest.mark.parametrize("scheme", ["nf4", "int8", "fp8", "torchao-nf4", "torchao-int8"])
def test_check_fails_if_a_rank_has_wrong_packed_bytes(run, scheme, monkeypatch):
    def shard(generation, request, model, real=check._shard):
        real(generation, request, model)
        if torch.distributed.get_rank() == 1:
            mine = tensors.local(model.get_parameter(f"base_model.model.{name}")).data
            largest = max(subclasses.leaves(mine), key=torch.numel)
            largest.view(torch.uint8).view(-1)[0] ^= 1
        return model

    needs(scheme)
    name = "model.layers.1.mlp.up_proj.base_layer.weight"
    monkeypatch.setattr(check, "_shard", shard)
    status, out, _ = run("check", "model", "--steps", "1", "--quantize", scheme)
    assert status == 1 and name in out.splitlines()[-1], out


@extra
@runs_on_cpu
@pytest.mark.parametrize(
    ("saved", "changes", "note"),
    [
        (GPTQ, {}, "gptq, which this command does not support. The model is checked unquantised."),
        (FP8, MIXTRAL, "which --targets can name. The model is checked unquantised."),
        (NF4, MIXTRAL, "The fused experts are not quantised."),
    ],
)
def test_check_says_what_it_does_not_quantise(run, saved, changes, note):
    needs("nf4")
    configure(saved, **changes)
    status, out, _ = run("check", "model", "--steps", "1")
    assert status == 0 and note in out

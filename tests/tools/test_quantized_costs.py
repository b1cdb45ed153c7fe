"""What `fsdpfix plan` predicts for a quantised base is what `from_pretrained` gives real ranks."""

import json

import pytest
import torch
import transformers as hf
from harness import count_collectives, device, is_installed, needs_fsdp2, run_alone, run_ranks
from harness.layouts import seeded
from quantization import schemes as q
from scenarios import models as m

import fsdpfix
from fsdpfix.cli import main
from fsdpfix.compat import fsdp2, tensors
from fsdpfix.tools import parser
from fsdpfix.tools.cli_options import read_options

from .test_costs import KINDS, total_bytes

pytestmark = [
    needs_fsdp2,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.__version__ < (2, 11), reason="needs torch 2.11"),
    pytest.mark.skipif(hf.__version__.startswith("4."), reason="needs transformers 5"),
]
BUILDS = {
    "llama": lambda: q.llama(num_hidden_layers=2, attention_bias=True),
    "odd": lambda: m.llama(intermediate_size=77),  # short last blocks
    "mixtral": q.mixtral,
    "llava": m.llava,  # its tower's weights are in the root
    "t5": m.t5,  # transformers leaves its `wo` unquantised
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=128, n_embd=48, n_layer=2)),
}
FLAGS = ["nf4", "fp4", "int8", "torchao-nf4", "torchao-int8", "torchao-float8"]


def four_bit(kind="nf4", **changes):
    settings = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True} | changes
    return hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", **settings)


def torchao_int8(granularity, *sizes):
    from torchao import quantization as ao

    return hf.TorchAoConfig(ao.Int8WeightOnlyConfig(granularity=getattr(ao, granularity)(*sizes)))


CONFIGS = q.CONFIGS | {"nf4": four_bit, "fp4": lambda: four_bit("fp4")}
STORED = {
    "bf16-storage": lambda: four_bit(bnb_4bit_quant_storage=torch.bfloat16),
    "single-quant": lambda: four_bit(bnb_4bit_use_double_quant=False),
    "skips": lambda: four_bit(llm_int8_skip_modules=["model.layers.1.mlp", "k_proj"]),
    "int8-stored": q.CONFIGS["int8"],
    "torchao-groups": lambda: torchao_int8("PerGroup", 32),
    "torchao-tensor": lambda: torchao_int8("PerTensor"),
    "torchao-float8-stored": q.CONFIGS["torchao-float8"],
}


def save(scheme, build, folder):
    model = seeded(BUILDS[build]).to(torch.bfloat16)
    if scheme == "fp8":
        return q.save_as_fp8(model, folder)
    model.save_pretrained(plain := folder / "plain" if scheme in STORED else folder)
    if scheme in STORED:
        given = {"quantization_config": STORED[scheme](), "device_map": {"": device()}}
        type(model).from_pretrained(plain, **given).save_pretrained(folder)


def scale_bytes(model):
    """Of every tensor that hangs on a shard, or on its `quant_state`."""
    holders = [*model.parameters()]
    holders += [state for p in holders if (state := getattr(p, "quant_state", None))]
    holders += [nested for each in holders if (nested := getattr(each, "state2", None))]
    found = {
        value.data_ptr(): value.numel() * value.element_size()
        for each in holders
        for key, value in vars(each).items()
        if torch.is_tensor(value) and not key.startswith("_")
    }
    return sum(found.values())


def case(scheme, build="llama", ranks=3, flags="", extra=True):
    marks = [pytest.mark.slow, *[pytest.mark.extra] * extra]
    return pytest.param(scheme, build, ranks, flags, marks=marks)


@pytest.mark.parametrize(
    ("scheme", "build", "ranks", "flags"),
    [
        *(
            case(scheme, ranks=ranks, extra=(scheme, ranks) not in [("nf4", 3), ("fp8", 2)])
            for scheme in (*FLAGS, "fp8")
            for ranks in (2, 3)
        ),
        *(case(scheme) for scheme in STORED),
        *(case(scheme, "mixtral", flags="--targets q_proj") for scheme in ("torchao-int8", "fp8")),
        case("nf4", "mixtral", flags="--targets q_proj"),
        *(case(scheme, build) for scheme in ("nf4", "int8") for build in ("odd", "gpt2", "llava")),
        case("torchao-int8", "odd"),
        case("nf4", "t5", 2),
        case("nf4", "t5", 2, "--dtype fp16"),
        case("nf4", flags="--replicate-adapters"),
        case("nf4", flags="--config by-size.yaml"),
        case("torchao-nf4", ranks=2, flags="--dtype fp32"),
    ],
)
def test_the_plan_equals_a_real_run(scheme, build, ranks, flags, tmp_path, monkeypatch, capfd):
    if not is_installed(library := "torchao" if "torchao" in scheme else "bitsandbytes"):
        pytest.skip(f"no {library}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    (tmp_path / "by-size.yaml").write_text("min_num_params: 60000")
    run_alone(lambda: save(scheme, build, tmp_path))
    capfd.readouterr()
    flags += f" --rank 2 --world-size {ranks}" + f" --quantize {scheme}" * (scheme in FLAGS)
    plans = {}
    for more in "", "--resident", "--param-dtype bf16", "--resident 150KB --param-dtype bf16":
        argv = ["plan", ".", "--json", *flags.split(), *more.split()]
        assert main(argv) == 0
        facts = json.loads(capfd.readouterr().out)
        plans[more] = read_options(parser.parser().parse_args(argv)), facts

    def measure(request, rank):
        with torch.device("meta"):
            adapter = request.recipe.adapter_for(request.recipe.base())
        dtype = request.param_dtype
        model = fsdpfix.from_pretrained(
            tmp_path,
            adapter=adapter,
            fsdp_kwargs={
                "mp_policy": dtype and fsdp2.api().MixedPrecisionPolicy(dtype, torch.float32)
            },
            config=request.settings.wrap,
            resident=request.budget,
            replicate_adapters=request.replicate_adapters,
            dtype=request.recipe.dtype,
            **({"quantization_config": CONFIGS[scheme]()} if scheme in FLAGS else {}),
        )
        batch = (m.image_on_one_rank if build == "llava" else m.text)(torch.Generator(), 0, rank)
        for _ in range(2):
            model.zero_grad()
            with count_collectives() as counted:
                model(**{name: value.to(device()) for name, value in batch.items()}).loss.backward()
        calls, sizes = counted.calls, counted.bytes
        step = {kind: {"calls": calls[key], "bytes": sizes[key]} for kind, key in KINDS.items()}
        step |= {"collectives": sum(calls.values()), "bytes": sum(sizes.values())}
        assert any(map(tensors.is_packed, model.parameters()))
        return step, {"weights": total_bytes(model.parameters()), "scales": scale_bytes(model)}

    def on_rank(rank):
        return {more: measure(request, rank) for more, (request, _) in plans.items()}

    for more, (step, memory) in run_ranks(on_rank, ranks)[0].items():
        facts = plans[more][1]
        assert facts["step"]["fsdpfix"] == step, more
        assert {key: facts["memory_per_rank"][key] for key in memory} == memory, more

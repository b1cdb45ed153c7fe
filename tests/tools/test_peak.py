"""`fsdpfix plan --tokens` and `--memory`: the simulated peak, and the advice."""

import json
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, run_alone, run_ranks
from harness.memory import track_memory

import fsdpfix
from fsdpfix.compat import fsdp2, tensors
from fsdpfix.planning import planner
from fsdpfix.tools.cli_options import read_options
from fsdpfix.tools.parser import parser
from fsdpfix.tools.plan import command, memory
from fsdpfix.tools.plan.advice import GIB, Advisor
from fsdpfix.tools.plan.peak import Setup, Simulator

from .test_commands import LLAMA_70B, assert_refused, cli, planned, runs_on_cpu, write  # noqa: F401

pytestmark = [runs_on_cpu, pytest.mark.usefixtures("cli")]
slow, extra = pytest.mark.slow, pytest.mark.extra
on_cpu = pytest.mark.skipif(BACKEND != "gloo", reason="the real step is on the CPU")

LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "llama": NARROW,
    "mistral": NARROW | {"sliding_window": 64},
    "gemma2": NARROW,
    "qwen3_moe": NARROW | EXPERTS,
    "gpt2": {"n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": 512, "attn_pdrop": 0},
    "t5": {"d_model": 128, "d_ff": 256, "num_layers": 2, "vocab_size": 512, "dropout_rate": 0}
    | {"decoder_start_token_id": 0},
}
POLICY, RECOMPUTE = "--param-dtype bf16", "--activation-checkpointing"


def configure(kind, **changes):
    write("model/config.json", json.dumps({"model_type": kind, **MODELS.get(kind, {}), **changes}))


def parsed(flags):
    return parser().parse_args(["plan", "model", "--world-size", "2", *flags.split()])


def examined(flags):
    """In a child, since a step leaves threads that a later fork would not survive."""
    return run_alone(lambda: command.examine(parsed(flags))[1], backend="gloo")


@pytest.mark.parametrize(
    ("flags", "real"),
    [
        pytest.param("--tokens 512", 6.9, marks=extra),
        pytest.param("--tokens 4096", 31.6, marks=extra),
        pytest.param(f"--tokens 4096 {RECOMPUTE}", 10.0, marks=extra),
        pytest.param(f"--tokens 32768 {RECOMPUTE}", 58.5),
    ],
)
def test_the_peak_is_that_of_an_h100(flags, real):
    configure("llama", **LLAMA_8B, head_dim=128)
    facts = examined(f"--world-size 8 {POLICY} {flags}")
    assert facts["peak"] == pytest.approx(real * GIB, rel=0.1)
    assert type(facts["peak"]) is int and sum(facts["peak_parts"].values()) == facts["peak"]
    assert [*facts["peak_parts"]] == ["shards", "gathered", "activations", "logits", "optimizer"]


@on_cpu
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        pytest.param("llama", POLICY, marks=slow),
        pytest.param("qwen3_moe", f"{POLICY} {RECOMPUTE}", marks=slow),
        pytest.param("llama", f"--sequences 4 {RECOMPUTE}", marks=extra),
        pytest.param("llama", f"{POLICY} --resident", marks=extra),
        pytest.param("llama", f"{POLICY} --rank 0", marks=extra),
        pytest.param("llama", f"{POLICY} --quantize nf4", marks=extra),
        *(pytest.param(kind, "", marks=extra) for kind in MODELS),
    ],
)
def test_the_peak_is_that_of_a_real_step(kind, flags):
    if "nf4" in flags:
        pytest.importorskip("bitsandbytes")
    configure(kind, **({"resid_pdrop": 0, "embd_pdrop": 0} if kind == "gpt2" else {}))
    args = parsed(flags := f"--tokens 512 {flags}")
    options = read_options(args)
    options.recipe.base().save_pretrained("weights")

    def rank(_):
        import transformers as hf

        policy = fsdp2.api().MixedPrecisionPolicy(options.param_dtype, torch.float32)
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        model = fsdpfix.from_pretrained(
            "weights",
            adapter=options.recipe.adapter,
            fsdp_kwargs={"mp_policy": policy} if options.param_dtype else None,
            resident=args.resident,
            quantization_config=args.quantize and hf.BitsAndBytesConfig(load_in_4bit=True, **nf4),
        ).train()
        if args.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        trained = [param for param in model.parameters() if param.requires_grad]
        ids = torch.randint(512, (512,)).view(args.sequences or 1, -1)
        with track_memory(model.parameters()) as real:
            optimizer = torch.optim.AdamW(trained, foreach=False)
            for _ in range(2):
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return real.peak

    simulated, real = examined(flags)["peak"], max(run_ranks(rank))
    assert simulated == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("llama", {"activation_checkpointing": True}, marks=slow),
        pytest.param("llama", {"tokens": 8, "quantize": "nf4"}, marks=extra),
        pytest.param("llama", {"compile": True, "resident": math.inf}, marks=extra),
        pytest.param("llama", {"world_size": 4, "tp": 2}, marks=extra),
        pytest.param("qwen3_moe", {"ep": 2}, marks=extra),
        *(pytest.param(kind, {}, marks=extra) for kind in ("gemma2", "qwen3_moe")),
    ],
)
def test_fewer_blocks_give_the_peak_of_all(kind, changes, monkeypatch):
    if kind == "qwen3_moe":  # only the shorter models' adapters would fit in the root
        monkeypatch.setattr(planner, "MOST_IN_ROOT", 400_000)
    configure(kind, num_hidden_layers=12 if kind == "gemma2" else 8)

    def both():
        options = read_options(parsed(""))
        simulator = Simulator(options, model := options.on_meta(), options.plan(model))
        setup = replace(Setup(512, 2, 2, torch.bfloat16), **changes)
        extended = simulator.peak(setup)
        assert simulator._stack and not dist.is_initialized()
        return extended, simulator.in_full(setup).total()

    extended, full = run_alone(both, backend="gloo")
    assert extended == pytest.approx(full, rel=0.002)


@extra
def test_each_flag_saves_its_part():
    configure("llama")
    flags = "", "--offload", "--compile", RECOMPUTE, "--quantize nf4", "--tp 2 --world-size 4"
    plain, offload, compiled, recomputed, nf4, tp = (
        examined(f"--tokens 4096 {POLICY} {each}")["peak_parts"] for each in flags
    )
    assert offload["optimizer"] == 0 and offload["shards"] < plain["shards"] / 100
    assert compiled["logits"] < plain["logits"] / 4 and nf4["shards"] < plain["shards"]
    assert max(recomputed["activations"], tp["activations"]) < 0.8 * plain["activations"]


@extra
def test_experts_in_a_loop_are_routed_evenly(monkeypatch):
    import transformers as hf

    configure("qwen3_moe")
    grouped = examined("--tokens 512")
    monkeypatch.setattr(
        hf.PreTrainedModel, "get_correct_experts_implementation", lambda *_: "eager"
    )
    looped = examined("--tokens 512")
    assert 0 < abs(looped["peak"] / grouped["peak"] - 1) < 0.2
    assert any("routed evenly" in note for note in looped["notes"])


@slow
def test_a_model_that_cannot_run_has_no_peak_and_no_verdict(monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x if x.sum() > 0 else -x)
    facts = examined("--tokens 8 --memory 24")
    assert facts["peak"] is facts["fits"] is None
    assert "Cannot tell" in facts["notes"][0] and "values of tensors" in facts["notes"][0]


def test_without_tokens_there_is_no_total(cli):  # noqa: F811
    out = cli("plan", "model", "--world-size", "4")[1]
    assert "total" not in out and "give --tokens" in out and planned(cli)["peak"] is None


@extra
@pytest.mark.parametrize(("size", "fits"), [("100MiB", True), ("16MiB", False)])
def test_advice_can_be_fed_back_and_pasted(size, fits, capfd):
    configure("llama")
    facts = examined(f"--tokens 1024 --memory {size}")
    assert facts["fits"] is fits and facts["advice"]
    memory.show_verdict(facts)
    assert ("It fits" if fits else "It does not fit") in capfd.readouterr().out
    for advice in facts["advice"]:
        again = examined(f"{' '.join(advice['flags'])} --memory {size}")
        assert again["fits"] and again["peak"] == advice["peak"]
    if fits:
        lengths = facts["longest"], int(1.05 * facts["longest"])
        assert [examined(f"--tokens {n} --memory {size}")["fits"] for n in lengths] == [True, False]

    def paste(_):
        names = {
            "torch": torch,
            "fsdpfix": fsdpfix,
            "model": read_options(parsed("")).recipe.build(),
        }
        exec("\n".join(facts["advice"][0]["python"]), names)
        assert any(map(tensors.is_dtensor, names["model"].parameters()))

    if "--offload" not in facts["advice"][0]["flags"]:  # pinned memory needs a GPU
        run_ranks(paste, backend="gloo")


class Formula:
    """Stands in for the simulator, with 32 GiB of weights and 3 MiB for each token."""

    def parts(self, setup):
        weights = 32 * GIB // (4 if setup.quantize else 1)
        return Counter(
            shards=0 if setup.offload else weights // setup.shards,
            gathered=int(min(setup.resident, weights)) + 2 * GIB,
            activations=setup.tokens * 2**21 // (16 if setup.activation_checkpointing else 1),
            logits=0 if setup.compile else setup.tokens * 2**20,
        )


JOB = Setup(4096, 4, 4, torch.bfloat16, torch.bfloat16)  # 22 GiB, so it needs 25.2


@pytest.mark.parametrize(
    ("gib", "changes"),
    [
        (24, {"activation_checkpointing": True}),
        (14, {"activation_checkpointing": True, "compile": True}),
        (8, {"activation_checkpointing": True, "compile": True, "quantize": "nf4"}),
        (4, {"activation_checkpointing": True, "compile": True, "offload": True}),
        (2, None),
    ],
)
def test_the_least_change(gib, changes):
    advisor = Advisor(Formula(), gib * GIB, has_adapter=True)
    assert not advisor.fits(JOB)
    assert advisor.least_change(JOB) == (changes and replace(JOB, **changes))
    wider = advisor.more_ranks(JOB)
    assert (wider and wider.world_size) == {8: 16, 4: 64}.get(gib)


@pytest.mark.parametrize(("gib", "resident"), [(80, math.inf), (32, 10 * GIB)])
def test_the_fastest_settings_respect_the_device(gib, resident):
    advisor = Advisor(Formula(), gib * GIB, has_adapter=True)
    slowed = replace(JOB, offload=True, activation_checkpointing=True)
    assert advisor.fastest(slowed) == replace(JOB, compile=True, resident=resident)
    longest = advisor.longest(JOB)
    assert advisor.fits(replace(JOB, tokens=longest))
    assert not advisor.fits(replace(JOB, tokens=int(1.04 * longest)))


@pytest.mark.parametrize("text", ["24", "24gb", "24 GiB", "24G", "24576MiB", str(24 * GIB)])
def test_sizes(text):
    assert parser().parse_args(["plan", "m", "--world-size=1", "--memory", text]).memory == 24 * GIB


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--memory={bad}", "not a size") for bad in ("0", "-1", "nan", "24564", "99TB", "GiB")),
        ("--memory 24GiB", "--memory needs --tokens"),
        ("--offload", "--offload needs --tokens"),
        ("--tokens 8 --sequences 3", "does not divide into 3"),
        ("--tokens 8 --tp 3", "--world-size is 4"),
        ("--tokens 8 --tp 4", "would split a head"),
        ("--tokens 8 --ep 2", "no ep_plan"),
        ("--tokens 8 --tp 2 --tflops 8 --bandwidth 1GB/s", "does not cover --tp"),
    ],
)
def test_bad_values(cli, flags, message):  # noqa: F811
    assert_refused(cli("plan", "model", "--world-size", "4", *flags.split()), message)

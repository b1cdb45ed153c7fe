"""`fsdpfix plan --tokens --tflops --bandwidth`."""

import json

import pytest

from fsdpfix.tools.plan import memory

from .test_commands import SMALL, assert_refused, cli, planned, write  # noqa: F401

# A block has 4 * 64 * 64 + 3 * 64 * 128 elements in matrices, 128 in norms and 128 in its adapter.
MATRICES, NORMS, ADAPTER = 40_960, 128, 128
LLAMA = {**SMALL, "hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4}
LORA = ["--rank", "1", "--targets", "q_proj"]
RATES = [*LORA, "--tflops", "100", "--bandwidth", "100GB/s"]  # a ratio of 1,000
NODE = ["--node-size", "2", "--node-bandwidth", "1TB/s"]


@pytest.fixture
def run(request, monkeypatch):
    monkeypatch.setattr(memory, "examine", lambda *args: ({}, []))  # test_peak.py has the peak
    command = request.getfixturevalue("cli")
    configure()
    return command


def configure(**changes):
    write("model/config.json", json.dumps({**LLAMA, **changes}))


def estimated(run, *flags, tokens=100):
    return planned(run, *RATES, "--tokens", str(tokens), *flags)["estimate"]


def test_the_estimate_only_adds_to_the_output(run):
    facts = planned(run, *RATES, "--tokens", "750")
    found = facts.pop("estimate")
    assert facts == planned(run, *LORA, "--tokens", "750")
    assert found["gather_seconds"] == pytest.approx(3 * 0.75 * 2 * (MATRICES + NORMS) / 1e11)
    assert found["compute_seconds"] == pytest.approx(3 * 750 * 2 * (MATRICES + ADAPTER) / 1e14)
    assert (found["hidden"], found["hidden_from_tokens"]) == (True, 750)
    assert found["resident"] is found["hybrid"] is None


@pytest.mark.parametrize("flags", ["", "--load-in-4bit", "--param-dtype fp32", "--resident 90KB"])
def test_the_suggestions_can_be_fed_back(run, flags):
    flags = [*NODE, *flags.split()]
    found = estimated(run, *flags)
    assert not found["hidden"] and found["hybrid"]["mesh"] == [2, 2]
    budget = found["resident"]["budget"]
    for key, *more in ("resident", "--resident", budget), ("hybrid", "--fsdp-size", "2"):
        facts = planned(run, *RATES, "--tokens", "100", *flags, *more)
        assert facts["estimate"]["hidden"]
        assert facts["memory_per_rank"]["total"] == found[key]["memory_per_rank"]
    less = f"{float(budget.removesuffix('KiB')) - 0.01}KiB"
    assert not estimated(run, *flags, "--resident", less)["hidden"]


def test_the_text(run):
    out = run("plan", "model", "--world-size", "4", *RATES, "--tokens", "100", *NODE)[1]
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "Estimate: the all-gathers are not hidden" in lines and "(800 Gb/s)" in out
    for start in (
        "as planned no 750",
        "--resident 240.75KiB yes 0",
        "--fsdp-size 2: mesh (2, 2) yes 50",
    ):
        assert any(line.startswith(start) for line in lines), start


def test_when_nothing_hides_them(run):
    write("wrap.yaml", "disable: true")
    for flags in ["--rank", "0"], ["--config", "wrap.yaml"]:
        out = run("plan", "model", "--world-size", "4", *RATES[4:], "--tokens", "1", *flags)[1]
        assert "not hidden" in out and "No --resident budget" in out and "--node-size" in out
    assert "never" in out


def test_four_bits_from_the_flag_or_the_config(run):
    def block_bytes(*flags):
        return estimated(run, *flags)["gather_seconds"] * 1e11 / 3 / 0.75

    assert block_bytes("--load-in-4bit") == pytest.approx(MATRICES / 2 + 2 * NORMS)
    bnb = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    configure(quantization_config={**bnb, "llm_int8_skip_modules": ["model.layers.*.self_attn"]})
    assert block_bytes() == pytest.approx(3 * 64 * 128 / 2 + 2 * 4 * 64 * 64 + 2 * NORMS)


def test_a_real_mixture_of_experts(run):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    configure(model_type="mixtral", architectures=["MixtralForCausalLM"], **experts)
    active = 4 * 64 * 64 + 8 * 64 + 2 * 3 * 64 * 128 + ADAPTER
    assert estimated(run)["compute_seconds"] == pytest.approx(3 * 100 * 2 * active / 1e14)


@pytest.mark.parametrize(
    ("text", "rate"),
    [("100Gb/s", 12.5e9), ("100 Gbps", 12.5e9), ("8Mbit/s", 1e6), ("1.5GiB/s", 1.5 * 2**30)],
)
def test_bits_and_bytes(run, text, rate):
    assert estimated(run, "--bandwidth", text)["bytes_per_second"] == rate


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--tokens={bad}", "not a whole number from 1") for bad in ("0", "-1", "1.5", "inf")),
        *((f"--tflops={bad}", "not a number from 0.001") for bad in ("0", "-1", "nan", "inf")),
        *((f"--bandwidth={bad}GB/s", "not a number from") for bad in ("0", "-1", "nan", "inf", "")),
        *((f"--bandwidth={bad}", "100Gb/s for bits") for bad in ("100", "100gb/s", "100GB")),
        ("--bandwidth -1GB/s", "a rate above 0"),
        ("--tokens 8 --tflops 8", "With --tflops, the estimate also needs --bandwidth."),
        ("--tflops 8 --bandwidth 1GB/s", "also needs --tokens."),
        ("--tokens 8 --tflops 8 --bandwidth 1GB/s --node-size 2", "also needs --node-bandwidth."),
        ("--node-size 2 --node-bandwidth 1GB/s", "also needs --tokens"),
        ("--load-in-4bit --rank 0", "needs an adapter"),
    ],
)
def test_bad_values(run, flags, message):
    assert_refused(run("plan", "model", "--world-size", "4", *flags.split()), message)

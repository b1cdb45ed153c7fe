"""`check --tp` and `--ep`."""

import json

import pytest
import transformers as hf
from harness import parallel

from fsdpfix.errors import PIPELINE
from fsdpfix.fsdp2.model_parallel.mesh_info import MeshInfo
from fsdpfix.tools.check import shrinking
from fsdpfix.tools.config_file import load_settings

from .test_commands import LLAMA_70B, SMALL, assert_refused, cli, write  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.slow
MOE = {**SMALL, "model_type": "qwen3_moe", "architectures": None, "num_hidden_layers": 2}
MOE |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def checked(cli, *flags, model="model"):
    status, out, err = cli("check", model, "--steps", "2", "--json", *flags)
    assert status == 0, out + err
    return json.loads(out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pp 2", PIPELINE),
        ("--tp 0", "from 1 to 64"),
        ("--tp 2 --fsdp 1", "--tp 2 needs FSDP2"),
        ("--tp 2 --ranks 3", "Give a multiple of 2"),
        ("--tp 2 --ep 4 --ranks 2", "Give a multiple of 4"),
        ("--tp 4 --ep 2", "--ep to be a multiple of --tp"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read(cli, flags, message):
    assert_refused(cli("check", "./absent", *flags.split()), message)


@parallel.needs_transformers
@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (SMALL, "--ep 2", "no ep_plan for LlamaForCausalLM"),
        ({"model_type": "bert"}, "--tp 2", "no tp_plan for BertForMaskedLM"),
        (LLAMA_70B, "--tp 16", "num_key_value_heads is 8"),
        (MOE, "--ep 4", "the 6 experts"),
        ({**MOE, "mlp_only_layers": [0, 1]}, "--ep 2", "splits no experts"),
        (SMALL, "--tp 2 --quantize nf4", "quantised (nf4)"),
        ({**MOE, "quantization_config": {"quant_method": "fp8"}}, "--ep 2", "quantised (fp8)"),
        ({**SMALL, "distributed_config": {"pp_size": 2}}, "", PIPELINE),
    ],
)
def test_a_model_that_cannot_be_cut(cli, config, flags, message):
    write("model/config.json", json.dumps(config))
    assert_refused(cli("check", "model", *flags.split()), message)


def test_an_old_transformers(cli, monkeypatch):
    for cls in hf.PreTrainedModel.__mro__:
        if "is_distributed_loading_by_transformers" in vars(cls):
            monkeypatch.delattr(cls, "is_distributed_loading_by_transformers")
    assert_refused(cli("check", "model", "--tp", "2"), "is too old")


@pytest.mark.parametrize(
    "text",
    [
        "actor_rollout_ref: {actor: {megatron: {pipeline_model_parallel_size: 2}}}",
        "{fsdp_config: {}, parallelism_config: {parallelism_config_pp_size: 2}}",
        "megatron_lm_config: {megatron_lm_pp_degree: 2}",
    ],
)
def test_a_wrap_config_with_a_pipeline(cli, text):
    write("wrap.yaml", text)
    assert_refused(cli("check", "model", "--config", "wrap.yaml"), PIPELINE)


def test_the_rollout_may_have_a_pipeline(tmp_path):
    actor, rollout = ({"pipeline_model_parallel_size": size} for size in (1, 2))
    config = {"actor_rollout_ref": {"actor": {"megatron": actor}, "rollout": rollout}}
    (tmp_path / "wrap.json").write_text(json.dumps(config))
    assert load_settings(tmp_path / "wrap.json").reshard


@parallel.needs_transformers
@pytest.mark.parametrize(("tp", "ep"), [(2, 2), (3, 3), (4, 16), (5, 5), (8, 8)])
def test_shrinking_keeps_what_is_cut_divisible(tp, ep):
    sizes = {"num_attention_heads": 240, "num_key_value_heads": 120, "hidden_size": 3840}
    sizes |= {"num_experts": 240, "intermediate_size": 6000, "vocab_size": 120_000}
    small = next(shrinking.candidates(hf.Qwen3MoeConfig(**sizes), tp, ep))
    assert (small.num_attention_heads, small.num_key_value_heads) == (2 * tp, tp)
    assert small.intermediate_size % tp == small.vocab_size % tp == small.num_experts % ep == 0
    assert small.num_experts <= 16 and small.hidden_size <= 32 * tp


@parallel.needs_transformers
def test_both_together(cli):
    write("model/config.json", json.dumps({**MOE, "attention_dropout": 0.1}))
    status, out, err = cli("check", "model", "--tp", "2", "--ep", "2", "--steps", "2")
    assert status == 0 and "PASS: 4 " in out, out + err
    assert "all-linear, and on mlp.experts.down_proj, mlp.experts.gate_up_proj" in out
    assert "tensor parallel over 2 ranks, expert parallel over 2 ranks" in out
    assert "Dropout is off" in out and "\nadapter " in out


@pytest.mark.extra
@parallel.needs_transformers
def test_it_catches_experts_whose_gradients_have_the_wrong_scale(cli, monkeypatch):
    monkeypatch.setattr(MeshInfo, "scale", lambda self, split: 1.0)
    write("model/config.json", json.dumps(MOE))
    status, out, _ = cli("check", "model", "--ep", "2", "--steps", "1")
    assert status == 1 and "experts" in out.splitlines()[-1]


@pytest.mark.extra
@parallel.needs_transformers
@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --ranks 2",
        "--tp 2 --rank 0",
        "--ep 3 --ranks 3 --targets q_proj",
        "--ep 2 --replicate-adapters",
        "--tp 2 --ep 2 --dtype bf16 --param-dtype bf16 --targets q_proj,o_proj",
    ],
)
def test_with_other_flags(cli, flags):
    write("model/config.json", json.dumps(MOE if "--ep" in flags else SMALL))
    checked(cli, *flags.split())


@pytest.mark.extra
@parallel.needs_transformers
@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *((kind, "tp") for kind in ("llama", "qwen3", "phi3")),
        *((kind, "ep") for kind in ("mixtral", "gpt_oss", "deepseek_v3")),
    ],
)
def test_each_family(cli, kind, key):
    hf.AutoConfig.for_model(kind).save_pretrained(kind)
    facts = checked(cli, f"--{key}", "2", model=kind)
    assert (facts["ranks"], facts[key]) == (4, 2)
    assert len(facts["target_parameters"]) == 2 * (key == "ep")


@pytest.mark.extra
@parallel.needs_transformers
def test_lora_on_latent_attention(cli):
    hf.AutoConfig.for_model("deepseek_v3").save_pretrained("mla")
    checked(cli, "--tp", "2", "--ranks", "2", "--targets", "kv_a_proj_with_mqa", model="mla")


@pytest.mark.extra
@parallel.needs_transformers
def test_a_resident_router_with_no_row_for_one_rank(cli):
    write("model/config.json", json.dumps(MOE))
    checked(cli, "--ep", "2", "--resident")

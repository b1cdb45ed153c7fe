"""The command line: its manners, and `check`."""

import json
import os
import subprocess
import sys

import pytest
import transformers as hf
from accelerate.utils.constants import FSDP_SHARDING_STRATEGY
from scenarios import models as m

import fsdpfix
from fsdpfix.cli import main
from fsdpfix.compat import versions
from fsdpfix.tools.config_file import load_settings

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "eos_token_id": 128001,
    "torch_dtype": "bfloat16",
}
SMALL = {**LLAMA_70B, **m.SIZES, "num_key_value_heads": 2, "eos_token_id": 1}
runs_on_cpu = pytest.mark.skipif(bool(versions.first_torch_for_cpu(2)), reason="needs torch 2.7")


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Run a command in a folder that holds a small model, `model`. Return (status, out, err)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    write("model/config.json", json.dumps(SMALL))

    def run(*argv):
        return (main(argv), *capfd.readouterr())

    return run


def write(path, content):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def planned(cli, *flags, model="model"):
    status, out, err = cli("plan", model, "--world-size", "4", "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def assert_refused(result, message):
    status, out, err = result
    assert (status, out) == (2, "")
    assert err.startswith("fsdpfix: error: ") and err.count("\n") == 1
    assert message in err


def test_plan_warns_of_a_unit_that_dominates(cli):
    def warnings(*flags, **changes):
        write("model/config.json", json.dumps({**LLAMA_70B, "num_hidden_layers": 2, **changes}))
        return [note for note in planned(cli, *flags)["notes"] if "at once" in note]

    assert not warnings() and not warnings(tie_word_embeddings=True, vocab_size=10**6)
    write("wrap.yaml", "transformer_layer_cls_to_wrap: LlamaRMSNorm")
    (note,) = warnings("--config", "wrap.yaml", vocab_size=1000, eos_token_id=1)
    assert "The root holds 99%" in note and "such as LlamaDecoderLayer" in note
    assert not warnings("--config", "wrap.yaml", **SMALL)


# Manners


@pytest.mark.slow
def test_version_as_a_module():
    done = subprocess.run([sys.executable, "-m", "fsdpfix", "--version"], capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"fsdpfix", fsdpfix.__version__.encode()])


WITHOUT_THE_EXTRA = """
import os, sys
sys.modules.update(dict.fromkeys(["omegaconf", "rapidjson", "rich", "yaml"]))
import fsdpfix
from fsdpfix.cli import main

os.execvpe = lambda *unused: print("started")
main(["run", "--", "true"])
for unneeded in "hosts.patching", "tools.verify", "tools.plan", "tools.check":
    assert f"fsdpfix.{unneeded}" not in sys.modules, unneeded
for flags in ["--version"], ["--help"], ["plan", "--help"]:
    try:
        main(flags)
    except SystemExit as stop:
        assert stop.code == 0
assert main(["plan", "model", "--world-size", "2"]) == main(["check", "model"]) == 2
assert all(getattr(fsdpfix, name) for name in fsdpfix.__all__) and fsdpfix.hosts.verl
assert not fsdpfix.patch().failed
"""


@pytest.mark.slow
def test_only_plan_and_check_need_the_cli_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("started"), done.stderr
    plan, check = done.stderr.splitlines()[-2:]
    needs = 'needs omegaconf, rapidjson, rich, yaml. Run: pip install "fsdpfix[cli]"'
    assert (plan, check) == (f"fsdpfix: error: plan {needs}", f"fsdpfix: error: check {needs}")


@pytest.mark.parametrize("command", [[], ["plan"], ["check"]])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert capsys.readouterr().out.startswith("usage: fsdpfix")


def test_piped_output_is_plain_and_folded(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    status, out, _ = cli("plan", "model", "--world-size", "4")
    assert status == 0 and out.isascii() and "\x1b" not in out
    (row,) = (line for line in out.splitlines() if "layers" in line)
    assert row.split()[:2] == ["base_model.model.model.layers.*", "3"]
    assert "Activations are left out" in out


def test_names_print_as_text(cli):
    name = "[bold]a[/red] :smile: \x1b[31m"
    write(f"{name}/config.json", json.dumps(SMALL))
    out = cli("plan", name, "--world-size", "2")[1]
    assert out.startswith("[bold]a[/red] :smile: \\x1b[31m: Llama")
    assert_refused(cli("plan", "[/nothing]", "--world-size", "2"), "[/nothing]")


def test_a_terminal_gets_styles_and_names_stay_text(monkeypatch, capsys):
    from fsdpfix.tools import output

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    output.table(["Unit"], [["blocks[/bold].[red]"]], ())
    out = capsys.readouterr().out
    assert "\x1b[1m" in out and "blocks[/bold].[red]" in out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "COMMAND"),
        ("plan model", "--world-size"),
        ("plan model --world-size 0", "not a whole number"),
        ("plan model --world-size 2.5", "not a whole number"),
        ("plan model --world-size 4 --fsdp-size 3", "does not divide"),
        ("plan model --world-size 2 --rank -1", "not a whole number"),
        ("plan model --world-size 2 --dtype int3", "not one of"),
        ("plan model --world-size 2 --resident lots", "8GiB"),
        ("plan model --world-size 2 --rank 0 --replicate-adapters", "no adapter"),
        ("plan model --world-size 2 --targets nothing", "nothing"),
        ("plan model --world-size 2 --rank 0 --targets q_proj", "no adapter"),
        ("plan model --world-size 2 --adapter model", "has no adapter_config.json"),
        ("plan model --world-size 2 --adapter model --rank 4", "its own rank"),
        ("plan model --world-size 2 --config absent.yaml", "Cannot read absent.yaml"),
        ("plan model --world-size 2 --config model", "Cannot read model"),
        ("plan ./absent --world-size 2", "neither a folder"),
        ("plan . --world-size 2", "has no config.json"),
        ("check model --ranks 1000", "from 1 to 64"),
        ("check model --tolerance nan", "not a number"),
    ],
)
def test_bad_arguments(cli, argv, message):
    assert_refused(cli(*argv.split()), message)


@pytest.mark.slow
def test_an_unknown_hub_name(tmp_path):
    command = [sys.executable, "-m", "fsdpfix", "plan", "nobody/nothing", "--world-size", "2"]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert_refused((done.returncode, done.stdout, done.stderr), "nobody/nothing is not a folder")


def small(**changes):
    return json.dumps({**SMALL, **changes})


BROKEN_MODELS = {
    "not valid JSON at line 2": '{"model_type":\n llama}',
    "Start a comment with //": "{ # ours\n}",
    "line 1, where it has '```json": "```json\n{}\n```",
    "Invalid escape": r'{"pattern": "\d+"}',
    "holds a list": "[]",
    "not a text file": b"\x89PNG\x00\x01",
    "not valid JSON": "[" * 100_000,
    "no model_type": "{}",
    "did you mean 'llama'": small(model_type="lllama"),
    "over the limit of 2,048": small(num_hidden_layers=10**9),
    "depths = 5,000": small(vision_config={"depths": [2, 5000]}),
    "num_labels": small(num_labels=10**10),
    "at least one layer": small(num_hidden_layers=0),
    "over the limit of 16,384 KiB": lambda: small(note="x" * 2**24),
    "config": small(hidden_size="wide"),
}


@pytest.mark.parametrize("message", BROKEN_MODELS)
def test_broken_model_configs(cli, message):
    content = BROKEN_MODELS[message]
    write("model/config.json", content() if callable(content) else content)
    assert_refused(cli("plan", "model", "--world-size", "2"), message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_model_and_adapter_configs_as_windows_saves_them(cli, encoding):
    adapter = {"peft_type": "LORA", "r": 3, "target_modules": ["q_proj"]}
    write("model/adapter_config.json", json.dumps(adapter))
    expected = planned(cli, "--adapter", "model")
    for name, values in ("", {**SMALL, "url": "http://a/*b*/#c,}"}), ("adapter_", adapter):
        body = json.dumps(values, indent="\t")[1:-2]
        text = f"{{ // é\n{body}, /* end */\n}}".replace("\n", "\r\n")
        write(f"model/{name}config.json", text.encode(encoding))
    assert planned(cli, "--adapter", "model") == expected


REMOTE_CODE = """
import pathlib, transformers as hf
pathlib.Path("ran").touch()
class OwnConfig(hf.LlamaConfig):
    model_type = "own"
class OwnModel(hf.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    write("model/own.py", REMOTE_CODE)
    write("model/config.json", small(auto_map=classes, attn_implementation="some/kernel"))
    assert planned(cli)["architecture"] == "LlamaForCausalLM"
    write("model/config.json", small(auto_map=classes, model_type="own"))
    assert_refused(cli("plan", "model", "--world-size", "2"), "--trust-remote-code")
    assert not os.path.exists("ran")
    assert planned(cli, "--trust-remote-code")["architecture"] == "OwnModel"


# Wrap configs

POLICY = "wrap_policy:\n  transformer_layer_cls_to_wrap: [LlamaMLP]  # é\n  min_num_params: 0\n"
WHOLE = """
mlp: LlamaMLP
critic: {model: {fsdp_config: {wrap_policy: {disable: true}}}}
actor_rollout_ref:
  ref: {fsdp_config: {wrap_policy: {min_num_params: 1e3}}}
  model: {path: "${oc.env:MODEL}", lora_rank: 2, target_modules: [q_proj]}
  actor:
    fsdp_config:
      fsdp_size: 2
      wrap_policy:
        transformer_layer_cls_to_wrap: ${mlp}
"""
WRAP_CONFIGS = {
    "fsdp part": POLICY,
    "policy alone": "transformer_layer_cls_to_wrap: LlamaMLP, Absent",
    "under its key": "fsdp_config:\n" + "".join(f"  {line}\n" for line in POLICY.splitlines()),
    "whole": WHOLE,
    "accelerate": "fsdp_config:\n  fsdp_transformer_layer_cls_to_wrap: LlamaMLP",
    "mark and crlf": "\ufeff---\r\n" + POLICY.replace("\n", "\r\n"),
    "flow style": "{wrap_policy: {transformer_layer_cls_to_wrap: [LlamaMLP]}}",
    "no-break space in a comment": "# note\xa0: ours\n" + POLICY,
    "unrelated interpolations": POLICY + "a: ${missing}\nb: '${'\nmodel: ${oc.env:ABSENT}",
    "interpolated item": "day: 2024-01-02\nk: MLP\ntransformer_layer_cls_to_wrap: ['Llama${k}']",
    "interpolated section": "fsdp_config: ${ours}\nours:\n  k: LlamaMLP\n  a: ${missing}\n"
    "  wrap_policy: {transformer_layer_cls_to_wrap: '${..k}'}",
    "utf-16": POLICY.encode("utf-16"),
    "cp1252": POLICY.encode("cp1252"),
    "json": '// ours\n{\n\t"wrap_policy": {"transformer_layer_cls_to_wrap": ["LlamaMLP",]}}',
}


@pytest.mark.parametrize("form", WRAP_CONFIGS)
def test_wrap_configs(cli, form):
    write("wrap.yaml", WRAP_CONFIGS[form])
    blocks = [u["name"] for u in planned(cli, "--config", "wrap.yaml")["units"][2:-1]]
    assert blocks == [f"base_model.model.model.layers.{index}.mlp" for index in range(3)]


def test_a_whole_config_gives_the_adapter_and_the_mesh_unless_flags_do(cli):
    write("wrap.yaml", WHOLE)
    facts = planned(cli, "--config", "wrap.yaml")
    assert (facts["adapter"], facts["fsdp_size"]) == ("LoRA r=2 on q_proj", 2)
    facts = planned(cli, "--config", "wrap.yaml", "--rank", "5", "--fsdp-size", "4")
    assert (facts["adapter"], facts["fsdp_size"]) == ("LoRA r=5 on q_proj", 4)


def test_a_verl_config_that_leaves_fsdp_at_its_defaults(cli):
    write("wrap.yaml", "actor_rollout_ref: {model: {lora_rank: 16}}")
    assert planned(cli, "--config", "wrap.yaml") == planned(cli)


ACCELERATE = "distributed_type: FSDP\nnum_machines: 2\nnum_processes: 4\nfsdp_config:\n"


@pytest.mark.parametrize("key", ["fsdp_reshard_after_forward", "fsdp_sharding_strategy"])
@pytest.mark.parametrize(
    ("number", "name", "reshard", "fsdp_size"),
    [
        (1, "FULL_SHARD", True, None),
        (2, "SHARD_GRAD_OP", False, None),
        (3, "NO_SHARD", True, 1),
        (4, "HYBRID_SHARD", True, 2),
        (5, "HYBRID_SHARD_ZERO2", False, 2),
    ],
)
def test_each_spelling_of_each_fsdp1_strategy(tmp_path, key, number, name, reshard, fsdp_size):
    assert FSDP_SHARDING_STRATEGY[number - 1] == name
    for spelling in name, name.lower(), number, f"'{number}'":
        write(tmp_path / "a.yaml", f"{ACCELERATE}  {key}: {spelling}")
        settings = load_settings(tmp_path / "a.yaml")
        assert (settings.reshard, settings.fsdp_size) == (reshard, fsdp_size)


@pytest.mark.parametrize(("version", "reshard"), [(1, False), (2, True)])
def test_the_older_key_wins_under_fsdp1_alone(tmp_path, version, reshard):
    both = "  fsdp_sharding_strategy: SHARD_GRAD_OP\n  fsdp_reshard_after_forward: true\n"
    write(tmp_path / "a.yaml", f"{ACCELERATE}{both}  fsdp_version: {version}")
    assert load_settings(tmp_path / "a.yaml").reshard is reshard


@pytest.mark.parametrize(
    ("name", "size"), [("FULL_SHARD", 4), ("HYBRID_SHARD", 2), ("NO_SHARD", 1)]
)
def test_an_fsdp1_strategy_is_planned_as_its_fsdp_size(cli, name, size):
    write("wrap.yaml", f"{ACCELERATE}  fsdp_reshard_after_forward: {name}\n  fsdp_version: 1")
    assert planned(cli, "--config", "wrap.yaml") == planned(cli, "--fsdp-size", str(size))


ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * 9)}]\n" for at in range(12)
)
REFERENCES = "min_num_params: ${a12}\na0: x\n" + "".join(
    f"a{at + 1}: {f'${{a{at}}}' * 9}\n" for at in range(12)
)
BROKEN_WRAPS = {
    "line 1: found character '`'": f"```yaml\n{POLICY}```\n",
    "no-break space at line 2": "actor_rollout_ref:\n\xa0\xa0model: {lora_rank: 2}",
    "not UTF-8 at line 2": "actor_rollout_ref:\n\xa0\xa0model: {lora_rank: 2}".encode("cp1252"),
    "distributed_type is DEEPSPEED": "distributed_type: DEEPSPEED",
    "Give true or false, or one of FULL_SHARD": "fsdp_reshard_after_forward: FULL",
    "sharding_strategy is 6": "fsdp_sharding_strategy: 6",
    "reshard_after_forward is 2": "reshard_after_forward: 2",
    "as --fsdp-size": "fsdp_sharding_strategy: HYBRID_SHARD",
    "min_num_params is ${min_num_params}": "min_num_params: ${min_num_params}",
    "fsdp_config is ${absent}": "fsdp_config: ${absent}",
    "20,000 values": REFERENCES,
    "not tabs": "wrap_policy:\n\tdisable: true",
    "is empty": "# nothing",
    "no FSDP settings": "trainer: {epochs: 1}",
    "Did you mean min_num_params": "wrap_policy: {min_num_param: 5}",
    "Give a number": "min_num_params: many",
    "not in the file": "min_num_params: ${size}",
    "nearest are LlamaMLP": "transformer_layer_cls_to_wrap: LlamaMPL",
    "constructor": "min_num_params: !!python/name:os.getcwd",
    "1,000,000 values": ALIASES + "min_num_params: ${a12}",
    "256 KiB": "#" * 2**19,
}


@pytest.mark.parametrize("message", BROKEN_WRAPS)
def test_broken_wrap_configs(cli, message):
    write("wrap.yaml", BROKEN_WRAPS[message])
    assert_refused(cli("plan", "model", "--world-size", "2", "--config", "wrap.yaml"), message)


# plan


def test_a_saved_adapter_is_planned_as_it_trains(cli):
    m.lora_config(modules_to_save=["lm_head"], inference_mode=True).save_pretrained("adapter")
    facts = planned(cli, "--adapter", "adapter")
    assert facts["units"][0]["trainable_numel"] == 3 * 3 * (32 + 32 + 32 + 16)
    assert facts["units"][-1]["trainable_numel"] >= m.VOCAB * m.WIDTH


@pytest.mark.slow
def test_a_70b_model_on_512_ranks(cli):
    write("large/config.json", json.dumps(LLAMA_70B))
    facts = planned(cli, "--world-size", "512", model="large")
    assert len(facts["units"]) == 83
    assert facts["numel"] - facts["trainable_numel"] == 70_553_706_496
    assert [layout["collectives"] for layout in facts["step"].values()] == [165, 241, 3521]


# check


@runs_on_cpu
def test_check_shrinks_a_70b_model_and_passes(cli):
    write("model/config.json", json.dumps(LLAMA_70B))
    status, out, _ = cli("check", "model", "--steps", "2", "--targets", "q_proj")
    lines = out.splitlines()
    assert status == 0 and lines[-1].startswith("PASS") and "lora_" in lines[-1]
    assert "torch" in lines[0] and "peft" in lines[0]
    assert [line.split()[0] for line in lines[-6:-2]] == ["loss", "gradients", "weights", "adapter"]


@pytest.mark.slow
@runs_on_cpu
def test_check_fails_on_a_layout_that_ranks_with_no_image_cannot_follow(cli):
    if not hasattr(hf.LlavaForConditionalGeneration, "get_image_features"):
        pytest.skip("needs a newer transformers")
    m.llava().config.save_pretrained("llava")
    write("wrap.yaml", "transformer_layer_cls_to_wrap: [LlamaDecoderLayer, CLIPEncoderLayer]")
    status, out, _ = cli("check", "llava", "--config", "wrap.yaml", "--json")
    facts = json.loads(out)
    assert (status, facts["ok"], facts["batches"]) == (1, False, ["image", "text"])
    assert "vision_tower" in facts["verdict"]


@pytest.mark.slow
@runs_on_cpu
@pytest.mark.parametrize(
    "flags",
    [
        "--fsdp 1",
        "--rank 0 --ranks 3",
        "--dtype bf16 --param-dtype bf16 --resident",
        "--ranks 1",
        "--replicate-adapters --param-dtype bf16",
    ],
)
def test_check_with_flags(cli, flags):
    status, out, err = cli("check", "model", "--steps", "2", *flags.split())
    assert status == 0, out + err


@pytest.mark.slow
@runs_on_cpu
@pytest.mark.parametrize("kind", ["deepseek_v3", "jamba", "whisper", "mllama"])
def test_check_shrinks_each_family(cli, kind):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    hf.AutoConfig.for_model(kind).save_pretrained(kind)
    status, out, err = cli("check", kind, "--json", "--steps", "2")
    assert status == 0, out + err
    assert json.loads(out)["blocks"] >= 2

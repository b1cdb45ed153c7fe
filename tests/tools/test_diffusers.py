"""`plan` and `check` on diffusers models."""

# ruff: noqa: F811

import json
import subprocess
import sys

import pytest
import torch

import fsdpfix
from fsdpfix.tools.check import diffusion_samples, shrunken
from fsdpfix.tools.models import diffusion
from fsdpfix.tools.models.building import Recipe

from .test_commands import assert_refused, cli, planned, runs_on_cpu, write  # noqa: F401

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow  # importing diffusers takes seconds

FLUX = {"_class_name": "FluxTransformer2DModel", "num_layers": 2, "num_single_layers": 2}
SDXL = {
    "_class_name": "UNet2DConditionModel",
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SANA = {"_class_name": "SanaTransformer2DModel", "num_layers": 2}
WAN = {"_class_name": "WanTransformer3DModel"}
HIDREAM = {
    "_class_name": "HiDreamImageTransformer2DModel",
    "patch_size": 2,
    "in_channels": 16,
    "caption_channels": [4096, 4096],
    "axes_dims_rope": [64, 32, 32],
    "llama_layers": [*range(32), *[31] * 16],
}
INDEX = {
    "_class_name": "SanaPipeline",
    "transformer": ["diffusers", "SanaTransformer2DModel"],
    "transformer_2": [None, None],
    "vae": ["diffusers", "AutoencoderKL"],
}
RATES = "--tokens", "4096", "--tflops", "100", "--bandwidth", "10GB/s"


def configure(entries):
    write("model/config.json", json.dumps(entries))


@pytest.fixture
def pipeline(cli):
    write("pipe/model_index.json", json.dumps(INDEX))
    write("pipe/transformer/config.json", json.dumps(SANA))
    write("pipe/vae/config.json", json.dumps({"_class_name": "AutoencoderKL"}))


def test_each_way_to_name_a_model(cli, pipeline, monkeypatch, tmp_path):
    def download(name, filename):
        assert name == "owner/pipe"
        return (tmp_path / "pipe" / filename).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    local = "pipe", "pipe/model_index.json", "pipe/transformer", "pipe/transformer/config.json"
    for source in *local, "owner/pipe", "owner/pipe/transformer":
        assert planned(cli, "-r", "0", model=source)["architecture"] == SANA["_class_name"]
    for source in "pipe", "owner/pipe":
        assert planned(cli, "--subfolder", "vae", model=source)["architecture"] == "AutoencoderKL"
    write("pipe/config.json", "{}")
    assert planned(cli, "-r", "0", model="pipe")["architecture"] == SANA["_class_name"]
    write("pipe/model_index.json", json.dumps({**INDEX, "transformer_2": INDEX["transformer"]}))
    assert_refused(cli("plan", "pipe", "--world-size", "2"), "transformer, transformer_2")


def test_a_config_as_people_save_it(cli):
    configure(SANA)
    clean = planned(cli)
    text = json.dumps({**SANA, "num_layers": 2.0}, indent=1).replace("\n}", ", // two\n}")
    write("model/config.json", text.replace("\n", "\r\n").encode("utf-16"))
    assert planned(cli) == clean
    configure({**SANA, "num_cross_attention_head": 1})
    assert "Did you mean num_cross_attention_heads?" in " ".join(planned(cli)["notes"])


@pytest.mark.parametrize(
    ("entries", "command", "message"),
    [
        ({**FLUX, "guidance_embeds": "false"}, "plan", 'guidance_embeds = "false"'),
        ({**FLUX, "num_layers": None}, "plan", "null: num_layers"),
        ({**FLUX, "num_layers": 10**6}, "plan", "over the limit"),
        ({"_class_name": "DDIMScheduler"}, "plan", "no model in diffusers"),
        (FLUX, "plan --quantize fp8", "--quantize fp8 is not supported"),
        (FLUX, "plan --adapter lora", "--rank and --targets"),
        (FLUX, "check --tp 2", "--tp 2"),
        (
            {"_class_name": "T5FilmDecoder", "num_layers": 1, "d_model": 8},
            "check",
            "fsdpfix.verify",
        ),
    ],
)
def test_refusals(cli, entries, command, message):
    configure(entries)
    write("lora/pytorch_lora_weights.safetensors", b"\0")
    name, *flags = command.split()
    assert_refused(cli(name, "model", *flags, *["--world-size", "2"] * (name == "plan")), message)


def test_without_diffusers(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    configure(FLUX)
    assert_refused(cli("check", "model"), 'pip install "fsdpfix[diffusers]"')


@pytest.mark.extra
def test_a_transformers_model_does_not_import_diffusers(cli):
    code = "import sys, fsdpfix.cli as c; assert not c.main('plan model --world-size 2'.split())\n"
    subprocess.run(
        [sys.executable, "-c", f"{code}assert 'diffusers' not in sys.modules"], check=True
    )


@pytest.mark.extra
def test_quantised_weights_are_counted_packed(cli):
    configure(FLUX)
    plain, packed = (planned(cli, "--dtype", "bf16", *each) for each in ([], ["--quantize", "nf4"]))
    assert packed["numel"] == plain["numel"]
    assert packed["memory_per_rank"]["weights"] < 0.3 * plain["memory_per_rank"]["weights"]


@pytest.mark.extra
def test_plan_warns_of_sdxl_in_its_outermost_blocks(cli):
    configure(SDXL)
    assert "at once" not in " ".join(planned(cli, "-r", "0")["notes"])
    write("wrap.yaml", "transformer_layer_cls_to_wrap: [CrossAttnUpBlock2D, CrossAttnDownBlock2D]")
    note = planned(cli, "-r", "0", "--config", "wrap.yaml")["notes"][-1]
    assert note.startswith("up_blocks.0 holds 47%") and "such as Transformer2DModel" in note


def test_the_estimate_counts_only_the_layers_that_a_token_meets(cli):
    configure(FLUX)
    seconds = planned(cli, "-r", "0", *RATES)["estimate"]["compute_seconds"]
    # In either kind of block a token meets 12 squares of the width, of 36 or 15.
    assert seconds == pytest.approx(4096 * 4 * 2 * 12 * 3072**2 / 1e14, rel=0.05)


@pytest.mark.parametrize(
    ("entries", "inputs"),
    [
        pytest.param(SDXL, {"added_cond_kwargs"}, marks=pytest.mark.extra),
        pytest.param(HIDREAM, {"encoder_hidden_states_llama3"}, marks=pytest.mark.extra),
        ({**FLUX, "guidance_embeds": True}, {"guidance", "img_ids"}),
        pytest.param(
            {**WAN, "image_dim": 1280, "added_kv_proj_dim": 5120},
            {"encoder_hidden_states_image"},
            marks=pytest.mark.extra,
        ),
    ],
)
def test_made_up_inputs_reach_every_layer(entries, inputs):
    _, batches = shrunken.smallest(Recipe(diffusion.read_config(entries, ""), torch.float32))
    assert inputs <= batches(0, 0).keys() and not batches.notes
    assert not torch.equal(*(next(iter(batches(0, rank).values())) for rank in range(2)))


def test_a_layer_that_nothing_reaches_is_named():
    recipe, _ = shrunken.smallest(Recipe(diffusion.read_config(SANA, ""), torch.float32))
    model = recipe.base()
    model.spare = torch.nn.Linear(2, 2)
    assert "reaches spare." in diffusion_samples.make_batches(model).notes[0]


@runs_on_cpu
@pytest.mark.parametrize(
    ("entries", "flags"),
    [
        (SANA, ""),
        *(
            pytest.param(*each, marks=pytest.mark.extra)
            for each in [
                (SDXL, "--targets to_q,to_v --resident"),
                (WAN, "--dtype bfloat16"),
                (SANA, "--param-dtype bfloat16 --replicate-adapters"),
                (SANA, "--fsdp 1"),
                (SANA, "--rank 0"),
                (SANA, "--quantize nf4"),
                (SANA, "--quantize int8"),
            ]
        ),
    ],
)
def test_check(cli, entries, flags):
    if "quantize" in flags:
        pytest.importorskip("bitsandbytes")
    configure(entries)
    status, out, err = cli("check", "model", "--json", *flags.split())
    assert status == 0, out + err
    assert json.loads(out)["blocks"] >= 2


@runs_on_cpu
@pytest.mark.extra
def test_verify_saves_an_adapter_that_diffusers_added():
    recipe, batches = shrunken.smallest(Recipe(diffusion.read_config(SANA, ""), torch.float32))
    model = recipe.base()
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"]), "style")
    report = fsdpfix.verify(model, batches, loss=batches.loss)
    assert report and "adapter" in [gap.stage for gap in report.gaps]

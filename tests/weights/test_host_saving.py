"""transformers', PEFT's and diffusers' own saving and loading on a sharded model."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
from harness import device, needs_fsdp2, run_alone, run_ranks, stock
from harness.layouts import (
    LAYOUTS,
    assert_same,
    batch,
    giving_up_after,
    logits,
    lora_llama,
    refusal,
    seeded,
)
from harness.oracle import sgd
from safetensors.torch import load_file, save_file
from scenarios import models

import fsdpfix

pytestmark = needs_fsdp2
extra = pytest.mark.extra


def injected():
    pytest.importorskip("transformers", "4.45")
    (model := models.llama()).add_adapter(models.lora_config())
    return models.shake(model)


def with_a_prompt():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8
    )
    return models.adapt(models.llama(), config)


def unet():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    )


def lora_unet():
    (model := unet()).add_adapter(models.lora_config(["to_q"]))
    return models.shake(model)


def save_pretrained(model, folder):
    model.save_pretrained(folder)


SAVES = {
    "add_adapter": (injected, save_pretrained),
    "PeftModel": (lambda: models.lora(models.llama(), modules_to_save=["norm"]), save_pretrained),
    "prompt": (with_a_prompt, save_pretrained),
    "no adapter": (lambda: models.llama(tied=True), save_pretrained),
    "inside a PeftModel": (lora_llama, lambda m, at: m.get_base_model().save_pretrained(at)),
    "backbone": (models.llama, lambda m, at: m.model.save_pretrained(at, max_shard_size="20KB")),
    "unet": (unet, save_pretrained),
    "unet, pickled": (lora_unet, lambda m, at: m.save_pretrained(at, safe_serialization=False)),
    "unet's adapter": (lora_unet, lambda m, at: m.save_lora_adapter(at)),
}
ADAPTERS = ("add_adapter", "PeftModel", "unet's adapter")


def read_config(file):
    """PEFT writes its targets from a set."""
    config = json.loads(file.read_text())
    return config | {"target_modules": sorted(config.get("target_modules") or ())}


def assert_same_folder(got, want):
    assert {file.name for file in got.iterdir()} == {file.name for file in want.iterdir()}
    for file in want.iterdir():
        if read := {".safetensors": load_file, ".bin": torch.load}.get(file.suffix):
            assert_same(read(got / file.name), read(file), atol=1e-6)
        elif file.suffix == ".json":
            assert read_config(got / file.name) == read_config(file)


def check(kind, layout, folder, job):
    """`job` gets the rank, the sharded model, and a function that saves it."""
    build, save = SAVES[kind]
    model = seeded(build)

    def run(rank):
        job(rank, LAYOUTS[layout](model), lambda: save(model, folder / "got"))

    run_ranks(run, timeout=20)
    run_alone(lambda: save(model, folder / "want"))
    assert_same_folder(folder / "got", folder / "want")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["add_adapter", "no adapter"])
def test_rank_0_alone_is_told_and_every_rank_together_saves(kind, tmp_path):
    def job(rank, model, save):
        if rank == 0:
            with giving_up_after(0.2):
                assert "Rank 0 called save_pretrained()" in refusal(save)
            assert not (tmp_path / "got").exists()
        dist.barrier()
        save()
        assert any((tmp_path / "got").glob("*.safetensors"))

    check(kind, "fsdp2", tmp_path, job)


@extra
@pytest.mark.parametrize("layout", ["fsdp2-resident", "fsdp2-replicated", "fsdp1"])
@pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])
@pytest.mark.parametrize("kind", SAVES)
def test_it_writes_what_one_process_would(kind, patched, layout, tmp_path):
    def job(rank, model, save):
        if patched:
            fsdpfix.patch("peft", "transformers")
        if "unet" not in kind:
            logits(model)
        if rank == 0 and layout == "fsdp2-replicated" and kind in (*ADAPTERS, "prompt"):
            save()
            (tmp_path / "got").rename(tmp_path / "alone")
        elif rank == 0:
            with giving_up_after(0.1):
                assert "every rank must" in refusal(save)
        with fsdpfix.gathered(model):
            if rank == 0:
                save()
                (tmp_path / "got").rename(tmp_path / "gathered")
        dist.barrier()
        save()

    check(kind, layout, tmp_path, job)
    for other in {*tmp_path.iterdir()} - {tmp_path / "got", tmp_path / "want"}:
        assert_same_folder(other, tmp_path / "want")


@extra
def test_plain_fsdp2_cannot(tmp_path):
    def run(rank):
        model = stock.per_block(seeded(models.llama))
        with pytest.raises(RuntimeError, match="storage"):
            save_file(model.state_dict(), tmp_path / "file")

    run_ranks(run)


@extra
@pytest.mark.parametrize("kind", ["add_adapter", "no adapter"])
def test_a_state_dict_of_shards_is_gathered(kind, tmp_path):
    def job(rank, model, save):
        model.save_pretrained(tmp_path / "got", rank == 0, model.state_dict())

    check(kind, "fsdp2", tmp_path, job)


@extra
def test_fsdp1_summoned_on_rank_0_only(tmp_path):
    def job(rank, model, save):
        with model.summon_full_params(model, rank0_only=True, writeback=False):
            save()

    check("no adapter", "fsdp1", tmp_path, job)


@extra
def test_a_quantised_base_is_refused(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")

    def run(rank):
        model = seeded(models.llama)
        model.model.layers[0].mlp.up_proj = bnb.nn.Linear4bit(32, 48, False).to("cpu")
        assert "save_merged" in refusal(fsdpfix.apply_fsdp2(model).save_pretrained, tmp_path)

    run_ranks(run)


@extra
def test_casts_inside_gathered_are_announced(tmp_path):
    def run(rank):
        policy = fsdpfix.compat.fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), {"mp_policy": policy})
        with fsdpfix.gathered(model), pytest.warns(UserWarning, match="torch.bfloat16"):
            model.save_pretrained(tmp_path / str(rank))

    run_ranks(run)


@extra
def test_the_adapters_state_dict(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    pytest.importorskip("peft", "0.22")
    model = seeded(lora_unet)

    def save(folder, state):
        diffusers.StableDiffusionPipeline.save_lora_weights(tmp_path / folder, state)

    def run(rank):
        fsdpfix.apply_fsdp2(model)
        shards = {k: v for k, v in model.state_dict().items() if "lora" in k}
        assert "fsdpfix.adapter_state_dict" in refusal(save, "shards", shards)
        save(f"got{rank}", peft.get_peft_model_state_dict(model))
        text = fsdpfix.apply_fsdp2(seeded(injected))
        assert_same(text.get_adapter_state_dict(), seeded(injected).get_adapter_state_dict())
        if rank == 0:
            message = refusal(peft.get_peft_model_state_dict, model)
            assert "Rank 0 called get_peft_model_state_dict()" in message

    run_ranks(run, timeout=8)
    save("want", peft.get_peft_model_state_dict(model))
    assert_same_folder(tmp_path / "got0", tmp_path / "want")


@extra
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2-resident", "fsdp2-replicated", "fsdp1"])
@pytest.mark.parametrize("how", ["first", "second", "hotswap", "dora", "kept"])
def test_transformers_load_adapter(how, layout, tmp_path):
    pytest.importorskip("transformers", "5.0")
    options = {"dora": {"use_dora": True}, "kept": {"modules_to_save": ["norm"]}}.get(how, {})
    given = {"adapter_name": "default" if how == "hotswap" else "new", "hotswap": how == "hotswap"}

    def run(rank, shard=LAYOUTS[layout]):
        inner = seeded(models.llama if how == "first" else injected)
        logits(model := shard(inner))
        inner.load_adapter(str(tmp_path), is_trainable=True, **given)
        inner.set_adapter(given["adapter_name"])
        before, optimizer = logits(model), sgd(list(model.parameters()))
        model(**batch(0)).loss.backward()
        optimizer.step()
        return before, logits(model)

    seeded(lambda: models.lora(models.llama(), **options), 1).save_pretrained(tmp_path)
    want = run_alone(lambda: run(0, LAYOUTS["unwrapped"]))
    for got in run_ranks(run, timeout=20):
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@extra
def test_a_pipeline_around_a_sharded_model(tmp_path):
    diffusers, model = pytest.importorskip("diffusers"), seeded(unet)

    def save(model, folder):
        diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(tmp_path / folder)

    run_ranks(lambda rank: save(fsdpfix.apply_fsdp2(model), "got"))
    save(model, "want")
    for part in "", "unet":
        assert_same_folder(tmp_path / "got" / part, tmp_path / "want" / part)


@extra
def test_diffusers_load_lora_adapter(tmp_path):
    (want := seeded(unet)).add_adapter(models.lora_config(["to_q"], use_dora=True))
    models.shake(want).save_lora_adapter(tmp_path)

    @torch.no_grad()
    def output(model):
        latents, text = seeded(lambda: (torch.randn(1, 4, 8, 8), torch.randn(1, 2, 8)))
        return model(latents.to(device()), 1, text.to(device())).sample

    def run(rank):
        model = fsdpfix.apply_fsdp2(seeded(unet))
        name = "pytorch_lora_weights.safetensors"
        model.load_lora_adapter(tmp_path, prefix=None, weight_name=name)
        torch.testing.assert_close(output(model), output(want.to(device())), atol=1e-4, rtol=0)

    run_ranks(run)
